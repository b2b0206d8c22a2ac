"""Python's file overlay in a rehearsal: the script's changes go to a scratch folder.

It serves the folders where the sandbox has no overlay mount, and so only refuses writes. The script
sees what it wrote, renamed and deleted, in all its Python processes. New folders are really created
where that is allowed, so that the script can enter them; the launcher removes them again.
"""

import builtins
import errno
import glob
import io
import os
import pathlib
import shutil
from collections.abc import Iterator
from functools import partial
from typing import Any

from detsan.sanitizer.rehearsal.layers import (
    REPLACED,
    Layers,
    exists,
    is_dir,
    os_error,
    real_os,
)
from detsan.sanitizer.rehearsal.native import redirect_imports, redirect_native_code
from detsan.sanitizer.runtime.patches import Function, Patches

_READING = ("stat", "lstat", "access", "readlink", "listxattr", "getxattr", "chdir")
_CHANGING = ("chmod", "chown", "utime", "truncate", "setxattr")
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


class Overlay:
    """Replaces Python's file functions with ones that go through the layers."""

    def __init__(self, scratch: str, untouched: list[str]) -> None:
        self._layers = Layers(scratch, untouched)

    def install(self, patches: Patches) -> None:
        for owner in (builtins, io):
            patches.set(owner, "open", self._open)
        patches.set(io, "FileIO", _file_io_with(self._opener))
        for name in filter(vars(os).get, _READING):
            patches.wrap(os, name, partial(self._redirected, self._layers.to_read))
        for name in filter(vars(os).get, _CHANGING):
            patches.wrap(
                os, name, partial(self._redirected, partial(self._layers.to_write, keep=True))
            )
        replacements: dict[str, Function] = {
            "open": self._os_open,
            "mkdir": self._mkdir,
            "rmdir": self._rmdir,
        }
        replacements |= dict.fromkeys(("remove", "unlink"), self._remove)
        replacements |= dict.fromkeys(("rename", "replace"), self._rename)
        replacements |= {"listdir": self._listdir, "scandir": self._scandir}
        replacements |= {"symlink": self._symlink, "link": self._link}
        for name, function in replacements.items():
            patches.set(os, name, function)
        patches.set(shutil, "rmtree", self._rmtree)
        for known in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            known.update(getattr(os, name) for name in REPLACED if getattr(real_os, name) in known)
        if accessor := getattr(pathlib, "_NormalAccessor", None):  # Python 3.10 binds them early
            for name in set(REPLACED) & set(vars(accessor)):
                patches.set(
                    accessor, name, staticmethod(io.open if name == "open" else getattr(os, name))
                )
        if globber := getattr(glob, "_StringGlobber", None):  # and so does 3.13, for `Path.glob`
            for name in {"lstat", "scandir"} & set(vars(globber)):
                if getattr(globber, name) is getattr(real_os, name):
                    patches.set(globber, name, staticmethod(getattr(os, name)))
        redirect_imports(self._layers, patches)
        redirect_native_code(self._layers, patches)

    def _redirected(self, redirect: Function, original: Function) -> Function:
        def call(path: Any, *args: Any, **kwargs: Any) -> Any:
            follow = kwargs.get("follow_symlinks", original.__name__ not in ("lstat", "readlink"))
            return original(redirect(path, kwargs.get("dir_fd"), follow=follow), *args, **kwargs)

        return call

    def _open(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        # Through an opener, the file object keeps the name that the script gave.
        if len(args) < 6 and not isinstance(file, int) and kwargs.get("opener") is None:
            kwargs["opener"] = self._opener
        return real_os.open_file(file, mode, *args, **kwargs)

    def _opener(self, path: Any, flags: int) -> int:
        return self._os_open(path, flags, 0o666)

    def _os_open(
        self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None
    ) -> int:
        keep = not flags & os.O_TRUNC or bool(flags & os.O_EXCL)
        moved = (
            self._layers.to_write(path, dir_fd, keep)
            if flags & _WRITES
            else self._layers.to_read(path, dir_fd)
        )
        descriptor: int = real_os.open(moved, flags, mode, dir_fd=dir_fd)
        self._layers.record_descriptor(descriptor, path, dir_fd)
        return descriptor

    def _mkdir(self, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        real = self._layers.real(path, dir_fd)
        if real is None:
            real_os.mkdir(path, mode, dir_fd=dir_fd)
        elif self._exists(real):
            raise os_error(errno.EEXIST, path)
        elif (
            is_dir(os.path.dirname(real))
            and not self._layers.is_deleted(real)
            and _unless(errno.EROFS, real_os.mkdir, real, mode)
        ):
            self._layers.record_folder(real)
        else:
            real_os.mkdir(self._layers.to_write(real), mode)

    def _remove(self, path: Any, *, dir_fd: int | None = None) -> None:
        real = self._layers.real(path, dir_fd)
        if real is None:
            real_os.remove(path, dir_fd=dir_fd)
        elif is_dir(self._layers.to_read(real)) and not os.path.islink(real):
            raise os_error(errno.EISDIR, path)
        else:
            self._layers.delete(real, path)

    def _rmdir(self, path: Any, *, dir_fd: int | None = None) -> None:
        real = self._layers.real(path, dir_fd)
        if real is None:
            real_os.rmdir(path, dir_fd=dir_fd)
        elif self._listdir(real):
            raise os_error(errno.ENOTEMPTY, path)
        else:
            self._layers.delete(real, path)

    def _rmtree(self, path: Any, ignore_errors: bool = False, *args: Any, **kwargs: Any) -> None:
        real = self._layers.real(path, kwargs.get("dir_fd"))
        if real is None:
            real_os.rmtree(path, ignore_errors, *args, **kwargs)
        elif self._exists(real) or not ignore_errors:
            self._layers.delete(real, path)

    def _rename(
        self, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None
    ) -> None:
        source, target = self._layers.real(src, src_dir_fd), self._layers.real(dst, dst_dir_fd)
        if source is None and target is None:
            if _renamed(src, dst, src_dir_fd=src_dir_fd, dst_dir_fd=dst_dir_fd):
                return
        elif source == target:
            return
        if not self._exists(source or src):
            raise os_error(errno.ENOENT, src)
        destination = self._layers.to_write(target or dst, follow=False)
        if os.path.islink(destination):
            real_os.remove(destination)
        if os.path.islink(source or src):
            self._layers.record_link()
            real_os.symlink(os.readlink(source or src), destination)
        elif is_dir(self._layers.to_read(source or src)):
            self._layers.record_link()  # the folder may contain links
            shutil.copytree(source or src, destination, symlinks=True, dirs_exist_ok=True)
        elif not _renamed(file := self._layers.to_write(source or src, keep=True), destination):
            shutil.copy2(file, destination)
        if source:
            self._layers.delete(source, src, must_exist=False)
        elif exists(src):
            (real_os.rmtree if is_dir(src) and not os.path.islink(src) else real_os.remove)(src)

    def _symlink(self, src: Any, dst: Any, *args: Any, dir_fd: int | None = None, **_: Any) -> None:
        real = self._layers.real(dst, dir_fd)
        if real is None:
            real_os.symlink(src, dst, dir_fd=dir_fd)
        elif self._exists(real):
            raise os_error(errno.EEXIST, dst)
        else:
            self._layers.record_link()
            real_os.symlink(src, self._layers.to_write(real, follow=False))

    def _link(self, src: Any, dst: Any, **kwargs: Any) -> None:
        """Copy the file: a write through a hard link would change the real one."""
        is_untouched = not (self._layers.real(src, follow=True) or self._layers.real(dst))
        if not (is_untouched and _unless(errno.EXDEV, real_os.link, src, dst, **kwargs)):
            shutil.copyfile(src, dst)

    def _listdir(self, path: Any = ".") -> list[Any]:
        if not self._layers.has_changed(path):
            return list(real_os.listdir(self._layers.to_read(path)))
        real = self._layers.real(path, follow=True)
        assert real is not None
        below = real_os.listdir(real) if is_dir(real) and not self._layers.is_deleted(real) else []
        kept = [name for name in below if not self._layers.is_deleted(os.path.join(real, name))]
        return list(dict.fromkeys([*kept, *real_os.listdir(self._layers.upper(real))]))

    def _scandir(self, path: Any = ".") -> Any:
        # Entries must have the path as the script wrote it.
        if not self._layers.has_changed(path) and self._layers.to_read(path) is path:
            return real_os.scandir(path)
        return _ScandirIterator(_DirEntry(os.path.join(path, name)) for name in self._listdir(path))

    def _exists(self, path: Any) -> bool:
        return exists(self._layers.to_read(path, follow=False))


def _unless(number: int, function: Function, *args: Any, **kwargs: Any) -> bool:
    """Call the function, and return False if it fails with this error number."""
    try:
        function(*args, **kwargs)
    except OSError as error:
        if error.errno != number:
            raise
        return False
    return True


# The sandbox's mounts divide a file system, and an overlay mount cannot rename a real folder.
_renamed = partial(_unless, errno.EXDEV, real_os.replace)


def _file_io_with(opener: Function) -> type:
    """Return a replacement for `io.FileIO`, of which the files from `open` are instances too."""
    original = io.FileIO

    class StandIn(type(original)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: object) -> bool:
            return issubclass(type(instance), original if cls is FileIO else cls)

    class FileIO(io.FileIO, metaclass=StandIn):
        def __init__(self, file: Any, *args: Any, **kwargs: Any) -> None:
            if len(args) < 3 and kwargs.get("opener") is None:
                kwargs["opener"] = opener
            super().__init__(file, *args, **kwargs)

    return FileIO


class _DirEntry:
    """An `os.DirEntry`, for a folder that has files in both layers."""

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


class _ScandirIterator:
    def __init__(self, entries: Iterator[_DirEntry]) -> None:
        self._entries = iter(list(entries))

    def __iter__(self) -> "_ScandirIterator":
        return self

    def __next__(self) -> _DirEntry:
        return next(self._entries)

    def __enter__(self) -> "_ScandirIterator":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
