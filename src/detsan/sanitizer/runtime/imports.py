"""Acts when the watched program imports a module, and imports ours past the program's own files."""

import sys
import sysconfig
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any


def when_imported(name: str, action: Callable[[ModuleType], None]) -> Callable[[], None]:
    """Call `action` now if the module is loaded, else when it is. Returns a cancel function."""
    if name in sys.modules:
        action(sys.modules[name])
        return lambda: None
    finder = _Finder(name, action)
    sys.meta_path.insert(0, finder)
    return finder.cancel


class _Finder:
    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name, self._action = name, action
        self._searching = False

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None, /
    ) -> ModuleSpec | None:
        if fullname != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = find_spec(fullname)
        finally:
            self._searching = False
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self._loaded)  # type: ignore[assignment]
        return spec

    def cancel(self) -> None:
        with suppress(ValueError):
            sys.meta_path.remove(self)

    def _loaded(self, module: ModuleType) -> None:
        if self in sys.meta_path:
            self.cancel()
            self._action(module)


class _Loader:
    def __init__(self, real: Any, loaded: Callable[[ModuleType], None]) -> None:
        self._real, self._loaded = real, loaded

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__spec__.loader = module.__loader__ = self._real
        self._real.exec_module(module)
        self._loaded(module)


_STANDARD_NAMES = sys.stdlib_module_names - set(sys.builtin_module_names)


@contextmanager
def own_imports() -> Iterator[None]:
    """Make a standard module's name mean that module, whatever the script's folder has.

    Afterwards the name means the script's file again, whether or not it has imported that yet.
    """
    finder = _StandardFirst()
    scripts = _take_modules([name for name in _STANDARD_NAMES if finder.is_displaced(name)])
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        _take_modules({*finder.shadowed, *scripts})
        sys.modules.update(scripts)


class _StandardFirst:
    def __init__(self) -> None:
        self.shadowed: set[str] = set()  # the names for which the script has a file too
        self._thread = threading.get_ident()
        self._folder = sysconfig.get_path("stdlib")
        self._path = [self._folder, str(Path(self._folder, "lib-dynload"))]

    def is_displaced(self, name: str) -> bool:
        """Whether the script has already imported a file of its own under this standard name."""
        file = getattr(sys.modules.get(name), "__file__", None)
        return bool(file and not file.startswith(self._folder) and self._shadowed_spec(name))

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None, /
    ) -> ModuleSpec | None:
        if fullname not in _STANDARD_NAMES or threading.get_ident() != self._thread:
            return None
        if spec := self._shadowed_spec(fullname):
            self.shadowed.add(fullname)
        return spec

    def _shadowed_spec(self, name: str) -> ModuleSpec | None:
        """Return the standard module, if the script's search path would find another file first."""
        standard, usual = PathFinder.find_spec(name, self._path), PathFinder.find_spec(name)
        if not (standard and standard.origin and usual and usual.origin):
            return None
        return None if Path(usual.origin).resolve() == Path(standard.origin).resolve() else standard


def _take_modules(packages: Collection[str]) -> dict[str, ModuleType]:
    """Remove these modules and their submodules from `sys.modules`, and return them."""
    if not packages:
        return {}
    names = [name for name in list(sys.modules) if name.partition(".")[0] in packages]
    return {name: sys.modules.pop(name) for name in names}
