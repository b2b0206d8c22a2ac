"""Monkey patches that can be undone."""

import copyreg
import functools
import inspect
import pkgutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

Function = Callable[..., Any]


class Patches(ExitStack):
    """Replaces attributes, and restores them when it is closed."""

    def set(self, owner: object, name: str, value: object) -> None:
        original = getattr(owner, name)
        inherited = name not in vars(owner)
        setattr(owner, name, value)
        self.callback(_restore, owner, name, None if inherited else original, value)

    def wrap(self, owner: object, name: str, make_wrapper: Callable[[Function], Function]) -> None:
        original = getattr(owner, name)
        wrapper: Any = functools.wraps(original)(make_wrapper(original))
        # Registries that build objects from a config use `getfullargspec`, which does not unwrap.
        if inspect.isfunction(original) and not hasattr(original, "__wrapped__"):
            with suppress(NameError):  # from annotations, since Python 3.14
                wrapper.__signature__ = inspect.signature(original)
        self.set(owner, name, wrapper)

    def wrap_public(
        self, module: ModuleType, name: str, make_wrapper: Callable[[Function], Function]
    ) -> None:
        """Wrap a module's function that the script may already hold, and may pickle.

        Pickle refuses a function that its module no longer has. So a Python function keeps its
        identity and gets other code, and a native one is pickled by its name.
        """
        function = getattr(module, name)
        if isinstance(function, FunctionType) and not function.__closure__:
            self._wrap_in_place(function, make_wrapper)
            return
        self.wrap(module, name, make_wrapper)
        if isinstance(function, BuiltinFunctionType):
            self._pickle_by_name(function, f"{module.__name__}:{name}")

    def _wrap_in_place(self, function: Any, make_wrapper: Callable[[Function], Function]) -> None:
        code, keywords, attributes = function.__code__, function.__kwdefaults__, vars(function)
        original = FunctionType(code, function.__globals__, None, function.__defaults__)
        original.__kwdefaults__, original.__dict__ = keywords, attributes
        signature = inspect.signature(function)
        function.__dict__ = {**attributes, "__wrapped__": original, "__signature__": signature}
        # In this order, and back in the reverse order, another thread may call it at any moment.
        function.__kwdefaults__ = {**(keywords or {}), "_detsan_wrapper": make_wrapper(original)}
        function.__code__ = _call_wrapper.__code__
        self.callback(setattr, function, "__dict__", attributes)
        self.callback(setattr, function, "__kwdefaults__", keywords)
        self.callback(setattr, function, "__code__", code)

    def _pickle_by_name(self, function: Function, name: str) -> None:
        table: dict[type, Any] = copyreg.dispatch_table
        earlier = table.get(BuiltinFunctionType, BuiltinFunctionType.__reduce__)
        table[BuiltinFunctionType] = lambda each: (
            (pkgutil.resolve_name, (name,)) if each is function else earlier(each)
        )
        self.callback(table.__setitem__, BuiltinFunctionType, earlier)


def _call_wrapper(*args: Any, _detsan_wrapper: Function, **kwargs: Any) -> Any:
    return _detsan_wrapper(*args, **kwargs)


def _restore(owner: object, name: str, original: object, ours: object) -> None:
    # Keep a later patch by other code. It calls our wrapper, which does nothing after its session.
    if getattr(owner, name) is not ours:
        return
    if original is None:
        delattr(owner, name)
    else:
        setattr(owner, name, original)
