"""A rehearsal's view of the disk: its own changes lie in a scratch folder, over the real files.

The script sees what it wrote, renamed and deleted, in all its processes, and the real files are
never touched. New folders are made for real, so that native code can write into them; the
launcher removes those that stay empty.
"""

import builtins
import errno
import io
import os
import pathlib
import shutil
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from hashlib import sha256
from types import ModuleType, SimpleNamespace
from typing import Any

from detsan.launcher.import_hooks import when_imported
from detsan.launcher.patches import Function, Patches

_READING = ("stat", "lstat", "access", "readlink", "listxattr", "getxattr")
_CHANGING = ("chmod", "chown", "utime", "truncate", "setxattr")
_REPLACED = """open stat lstat access listdir scandir mkdir rmdir remove unlink rename replace
    symlink link readlink chmod utime truncate""".split()
_os = SimpleNamespace(**{name: getattr(os, name) for name in _REPLACED})
_open, _rmtree = io.open, shutil.rmtree
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_MADE = "folders-made"

# Native code that takes a path: the module, the function, the argument, and whether it writes.
_NATIVE = (
    ("torch", "save", 1, True),
    ("torch", "load", 0, False),
    ("torch.jit", "save", 1, True),
    ("torch.jit", "load", 0, False),
    ("safetensors.torch", "save_file", 1, True),
    ("safetensors.torch", "load_file", 0, False),
    ("cv2", "imwrite", 0, True),
    ("cv2", "imread", 0, False),
)


class Overlay:
    def __init__(self, scratch: str, untouched: list[str]) -> None:
        self._scratch = scratch
        # Downloads are worth keeping, and no script resumes from them.
        homes = ("XDG_CACHE_HOME", "HF_HOME", "TORCH_HOME")
        caches = [os.path.expanduser("~/.cache"), *filter(None, map(os.environ.get, homes))]
        folders = ["/dev", "/proc", "/sys", scratch, *untouched, *caches]
        self._untouched = tuple(os.path.join(os.path.realpath(path), "") for path in folders)

    def install(self, patches: Patches) -> None:
        for owner in (builtins, io):
            patches.set(owner, "open", self._open)
        for name in filter(vars(os).get, _READING):
            patches.wrap(os, name, partial(self._redirected, self.to_read))
        for name in filter(vars(os).get, _CHANGING):
            patches.wrap(os, name, partial(self._redirected, partial(self.to_write, keep=True)))
        own: dict[str, Function] = {
            "open": self._os_open,
            "mkdir": self._mkdir,
            "rmdir": self._rmdir,
        }
        own |= dict.fromkeys(("remove", "unlink"), self._remove)
        own |= dict.fromkeys(("rename", "replace"), self._rename)
        own |= {"listdir": self._listdir, "scandir": self._scandir}
        own |= {"symlink": self._symlink, "link": self._link}
        for name, function in own.items():
            patches.set(os, name, function)
        patches.set(shutil, "rmtree", self._rmtree)
        for known in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            known.update(getattr(os, name) for name in _REPLACED if getattr(_os, name) in known)
        if accessor := getattr(pathlib, "_NormalAccessor", None):  # Python 3.10 binds them early
            for name in set(_REPLACED) & set(vars(accessor)):
                patches.set(
                    accessor, name, staticmethod(io.open if name == "open" else getattr(os, name))
                )
        for module, name, position, writes in _NATIVE:
            when_imported(module, partial(self._redirect_native, patches, name, position, writes))

    def to_read(self, path: Any, dir_fd: int | None = None) -> Any:
        real = self._real(path, dir_fd)
        if real is None:
            return path
        upper = self._upper(real)
        if self._is_deleted(real) or (_exists(upper) and not (_is_dir(upper) and _is_dir(real))):
            return upper
        return path

    def to_write(self, path: Any, dir_fd: int | None = None, keep: bool = False) -> Any:
        """With `keep`, the scratch copy starts with the real file's content."""
        real = self._real(path, dir_fd)
        if real is None:
            return path
        if not _is_dir(self.to_read(os.path.dirname(real))):
            raise _error(errno.ENOENT, path)
        upper = self._upper(real)
        _make_folders(os.path.dirname(upper))
        if not _exists(upper) and _exists(real) and not self._is_deleted(real):
            if _is_dir(real):
                _make_folders(upper)
            elif keep:
                with _open(real, "rb") as source, _open(upper, "wb") as copy:
                    shutil.copyfileobj(source, copy)
        return upper

    # The replacements

    def _redirected(self, redirect: Function, original: Function) -> Function:
        def call(path: Any, *args: Any, **kwargs: Any) -> Any:
            return original(redirect(path, kwargs.get("dir_fd")), *args, **kwargs)

        return call

    def _redirect_native(
        self, patches: Patches, name: str, position: int, writes: bool, module: ModuleType
    ) -> None:
        redirect = self.to_write if writes else self.to_read

        def redirected(original: Function) -> Function:
            def call(*args: Any, **kwargs: Any) -> Any:
                moved = [redirect(arg) if n == position else arg for n, arg in enumerate(args)]
                named = {k: redirect(v) if k in ("f", "filename") else v for k, v in kwargs.items()}
                return original(*moved, **named)

            return call

        if hasattr(module, name):
            patches.wrap(module, name, redirected)

    def _open(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        # Through an opener, the file object keeps the name that the script gave.
        if len(args) < 6 and not isinstance(file, int) and kwargs.get("opener") is None:
            kwargs["opener"] = lambda path, flags: self._os_open(path, flags, 0o666)
        return _open(file, mode, *args, **kwargs)

    def _os_open(
        self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None
    ) -> int:
        keep = not flags & os.O_TRUNC or bool(flags & os.O_EXCL)
        moved = self.to_write(path, dir_fd, keep) if flags & _WRITES else self.to_read(path, dir_fd)
        return int(_os.open(moved, flags, mode, dir_fd=dir_fd))

    def _mkdir(self, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        real = self._real(path, dir_fd)
        if real and _exists(self.to_read(real)):
            raise _error(errno.EEXIST, path)
        if real and (self._is_deleted(real) or not _is_dir(os.path.dirname(real))):
            _os.mkdir(self.to_write(real), mode)
            return
        _os.mkdir(path, mode, dir_fd=dir_fd)
        if real:
            with _open(os.path.join(self._scratch, _MADE), "ab") as made:
                made.write(os.fsencode(real) + b"\0")

    def _remove(self, path: Any, *, dir_fd: int | None = None) -> None:
        real = self._real(path, dir_fd)
        if real is None:
            _os.remove(path, dir_fd=dir_fd)
        elif _is_dir(self.to_read(real)) and not os.path.islink(real):
            raise _error(errno.EISDIR, path)
        else:
            self._delete(real, path)

    def _rmdir(self, path: Any, *, dir_fd: int | None = None) -> None:
        real = self._real(path, dir_fd)
        if real is None:
            _os.rmdir(path, dir_fd=dir_fd)
        elif self._listdir(real):
            raise _error(errno.ENOTEMPTY, path)
        else:
            self._delete(real, path)

    def _rmtree(self, path: Any, ignore_errors: bool = False, *args: Any, **kwargs: Any) -> None:
        real = self._real(path, kwargs.get("dir_fd"))
        if real is None:
            _rmtree(path, ignore_errors, *args, **kwargs)
        elif _exists(self.to_read(real)) or not ignore_errors:
            self._delete(real, path)

    def _rename(
        self, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None
    ) -> None:
        source, target = self._real(src, src_dir_fd), self._real(dst, dst_dir_fd)
        if source is None and target is None:
            _os.replace(src, dst, src_dir_fd=src_dir_fd, dst_dir_fd=dst_dir_fd)
            return
        if source == target:
            return
        if not _exists(self.to_read(source or src)):
            raise _error(errno.ENOENT, src)
        destination = self.to_write(target or dst)
        if _is_dir(self.to_read(source or src)):
            shutil.copytree(source or src, destination, symlinks=True, dirs_exist_ok=True)
        else:
            shutil.move(self.to_write(source or src, keep=True), destination)
        if source:
            self._delete(source, src, must_exist=False)
        elif _exists(src):
            _rmtree(src)

    def _symlink(self, src: Any, dst: Any, *args: Any, dir_fd: int | None = None, **_: Any) -> None:
        real = self._real(dst, dir_fd)
        if real is None:
            _os.symlink(src, dst, dir_fd=dir_fd)
        elif _exists(self.to_read(real)):
            raise _error(errno.EEXIST, dst)
        else:
            target = self.to_read(os.path.join(os.path.dirname(real), src))
            _os.symlink(target, self.to_write(real))

    def _link(self, src: Any, dst: Any, **kwargs: Any) -> None:
        """A hard link would let a write reach the real file."""
        if self._real(src) is None and self._real(dst) is None:
            _os.link(src, dst, **kwargs)
        else:
            shutil.copyfile(src, dst)

    def _listdir(self, path: Any = ".") -> list[Any]:
        if not self._has_changed(path):
            return list(_os.listdir(self.to_read(path)))
        real = self._real(os.path.join(path, ""))
        assert real is not None
        below = _os.listdir(real) if _is_dir(real) and not self._is_deleted(real) else []
        kept = [name for name in below if not self._is_deleted(os.path.join(real, name))]
        return list(dict.fromkeys([*kept, *_os.listdir(self._upper(real))]))

    def _scandir(self, path: Any = ".") -> Any:
        if not self._has_changed(path):
            return _os.scandir(self.to_read(path))
        return _Listing(_Entry(os.path.join(path, name)) for name in self._listdir(path))

    # The scratch folder

    def _real(self, path: Any, dir_fd: int | None = None) -> str | None:
        """The absolute path, or None for whatever the overlay leaves alone."""
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        name = os.fsdecode(path)
        if dir_fd is not None:
            name = os.path.join(_os.readlink(f"/proc/self/fd/{dir_fd}"), name)
        if not name:
            return None
        name = os.path.join(os.getcwd(), name)
        parent, last = os.path.split(name)
        real = os.path.normpath(os.path.join(_resolved(parent), last))
        return None if os.path.join(real, "").startswith(self._untouched) else real

    def _upper(self, real: str) -> str:
        return os.path.join(self._scratch, "files", real.lstrip(os.sep))

    def _tombstone(self, real: str) -> str:
        return os.path.join(self._scratch, "deleted", sha256(os.fsencode(real)).hexdigest())

    def _is_deleted(self, real: str) -> bool:
        if not _exists(os.path.join(self._scratch, "deleted")):
            return False
        paths = (real, *map(str, pathlib.PurePath(real).parents))
        return any(_exists(self._tombstone(path)) for path in paths)

    def _has_changed(self, folder: Any) -> bool:
        real = (
            None if isinstance(folder, int | bytes) else self._real(os.path.join(folder or ".", ""))
        )
        return real is not None and _is_dir(self._upper(real))

    def _delete(self, real: str, given: Any, must_exist: bool = True) -> None:
        if must_exist and not _exists(self.to_read(real)):
            raise _error(errno.ENOENT, given)
        upper = self._upper(real)
        if _exists(upper):
            (_rmtree if _is_dir(upper) and not os.path.islink(upper) else _os.remove)(upper)
        _make_folders(os.path.dirname(upper))  # which marks the parent as changed
        _make_folders(self._tombstone(real))


def remove_empty_folders(scratch: str) -> None:
    with suppress(OSError):
        for path in reversed(pathlib.Path(scratch, _MADE).read_bytes().split(b"\0")):
            with suppress(OSError):
                os.rmdir(path)


class _Entry:
    """What `os.scandir` yields, for a folder whose files lie in two places."""

    def __init__(self, path: str) -> None:
        self.path, self.name = path, os.path.basename(path)

    def __fspath__(self) -> str:
        return self.path

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self) and (follow_symlinks or not self.is_symlink())

    def is_symlink(self) -> bool:
        return os.path.islink(self)

    def is_junction(self) -> bool:
        return False

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino


class _Listing:
    def __init__(self, entries: Iterator[_Entry]) -> None:
        self._entries = iter(list(entries))

    def __iter__(self) -> "_Listing":
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> "_Listing":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


def _resolved(folder: str, hops: int = 16) -> str:
    """Without the real symbolic links, so that one file has one name in the scratch folder."""
    parent, name = os.path.split(folder)
    if parent == folder:
        return folder
    path = os.path.normpath(os.path.join(_resolved(parent, hops), name))
    try:
        target = _os.readlink(path)
    except OSError:
        return path
    return _resolved(os.path.join(os.path.dirname(path), target), hops - 1) if hops else path


def _exists(path: Any) -> bool:
    try:
        _os.lstat(path)
    except OSError:
        return False
    return True


def _is_dir(path: Any) -> bool:
    return _exists(os.path.join(path, ""))


def _make_folders(path: str) -> None:
    if not _is_dir(path):
        _make_folders(os.path.dirname(path))
        with suppress(FileExistsError):
            _os.mkdir(path)


def _error(number: int, path: Any) -> OSError:
    return OSError(number, os.strerror(number), os.fspath(path))
