"""Replacements for Python's file functions, which go through the overlay."""

import builtins
import errno
import glob
import io
import os
import pathlib
import shutil
from functools import partial
from typing import Any

from detsan.runtime.overlay.layers import REPLACED, Layers, exists, is_dir, os_error, real_os
from detsan.runtime.overlay.native import redirect_native_code
from detsan.runtime.overlay.scandir import DirEntry, ScandirIterator
from detsan.runtime.patches import Function, Patches

_READING = ("stat", "lstat", "access", "readlink", "listxattr", "getxattr")
_CHANGING = ("chmod", "chown", "utime", "truncate", "setxattr")
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


class Overlay:
    def __init__(self, scratch: str, untouched: list[str]) -> None:
        self._layers = Layers(scratch, untouched)

    def install(self, patches: Patches) -> None:
        for owner in (builtins, io):
            patches.set(owner, "open", self._open)
        for name in filter(vars(os).get, _READING):
            patches.wrap(os, name, partial(self._redirected, self._layers.to_read))
        for name in filter(vars(os).get, _CHANGING):
            patches.wrap(
                os, name, partial(self._redirected, partial(self._layers.to_write, keep=True))
            )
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
            known.update(getattr(os, name) for name in REPLACED if getattr(real_os, name) in known)
        if accessor := getattr(pathlib, "_NormalAccessor", None):  # Python 3.10 binds them early
            for name in set(REPLACED) & set(vars(accessor)):
                patches.set(
                    accessor, name, staticmethod(io.open if name == "open" else getattr(os, name))
                )
        if globber := getattr(glob, "_StringGlobber", None):  # and so does 3.13, for `Path.glob`
            for name in {"lstat", "scandir"} & set(vars(globber)):
                patches.set(globber, name, staticmethod(getattr(os, name)))
        redirect_native_code(self._layers, patches)

    def _redirected(self, redirect: Function, original: Function) -> Function:
        def call(path: Any, *args: Any, **kwargs: Any) -> Any:
            follow = kwargs.get("follow_symlinks", original.__name__ not in ("lstat", "readlink"))
            return original(redirect(path, kwargs.get("dir_fd"), follow=follow), *args, **kwargs)

        return call

    def _open(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        # Through an opener, the file object keeps the name that the script gave.
        if len(args) < 6 and not isinstance(file, int) and kwargs.get("opener") is None:
            kwargs["opener"] = lambda path, flags: self._os_open(path, flags, 0o666)
        return real_os.open_file(file, mode, *args, **kwargs)

    def _os_open(
        self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None
    ) -> int:
        keep = not flags & os.O_TRUNC or bool(flags & os.O_EXCL)
        moved = (
            self._layers.to_write(path, dir_fd, keep)
            if flags & _WRITES
            else self._layers.to_read(path, dir_fd)
        )
        return int(real_os.open(moved, flags, mode, dir_fd=dir_fd))

    def _mkdir(self, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        real = self._layers.real(path, dir_fd)
        if real and self._exists(real):
            raise os_error(errno.EEXIST, path)
        if real and (self._layers.is_deleted(real) or not is_dir(os.path.dirname(real))):
            real_os.mkdir(self._layers.to_write(real), mode)
            return
        real_os.mkdir(real or path, mode, dir_fd=dir_fd)
        if real:
            self._layers.record_folder(real)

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
            real_os.replace(src, dst, src_dir_fd=src_dir_fd, dst_dir_fd=dst_dir_fd)
            return
        if source == target:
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
        else:
            shutil.move(self._layers.to_write(source or src, keep=True), destination)
        if source:
            self._layers.delete(source, src, must_exist=False)
        elif exists(src):
            (real_os.remove if os.path.islink(src) else real_os.rmtree)(src)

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
        if self._layers.real(src, follow=True) is None and self._layers.real(dst) is None:
            real_os.link(src, dst, **kwargs)
        else:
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
        return ScandirIterator(DirEntry(os.path.join(path, name)) for name in self._listdir(path))

    def _exists(self, path: Any) -> bool:
        return exists(self._layers.to_read(path, follow=False))
