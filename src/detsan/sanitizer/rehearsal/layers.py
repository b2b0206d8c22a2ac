"""Mapping each path to its real file, or to its copy in the scratch folder (the upper layer)."""

import errno
import io
import os
import pathlib
import shutil
from contextlib import suppress
from functools import lru_cache
from hashlib import sha256
from stat import S_ISDIR
from types import SimpleNamespace
from typing import Any

from detsan.sanitizer.rehearsal.paths import SHARED_MEMORY, SYSTEM_FOLDERS, is_inside

REPLACED = """open stat lstat access listdir scandir mkdir rmdir remove unlink rename replace
    symlink link readlink chmod utime truncate""".split()
# As they were before the overlay replaced them.
real_os = SimpleNamespace(
    **{name: getattr(os, name) for name in REPLACED}, open_file=io.open, rmtree=shutil.rmtree
)
_CREATED_FOLDERS = "folders-made"
_MAX_LINKS = 16
# Each os.stat asks about every folder of its path, and one import may make 20,000 such calls.
_for_recent_paths = lru_cache(maxsize=1024)
_is_inside, _split = _for_recent_paths(is_inside), _for_recent_paths(os.path.split)


class Layers:
    """Decides where a path is read and written. Its state is in files, shared by all processes."""

    def __init__(self, scratch: str, untouched: list[str]) -> None:
        self._scratch, self._upper = scratch, upper_folder(scratch)
        self._untouched = tuple(os.path.realpath(path) for path in (scratch, *untouched))
        self._opened_folders: dict[tuple[int, int], str] = {}  # by device and inode

    def to_read(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> Any:
        """Return the path to read from. With `follow`, a final symbolic link is resolved."""
        if not exists(self._upper):  # nothing has been written or deleted
            return path
        real = self.real(path, dir_fd, follow)
        if real is None:
            return self._untouched_path(path, dir_fd, follow)
        upper = self.upper(real)
        if self.is_deleted(real) or (exists(upper) and not (is_dir(upper) and is_dir(real))):
            return upper
        return real if self._has_links() else path

    def to_write(
        self, path: Any, dir_fd: int | None = None, keep: bool = False, follow: bool = True
    ) -> Any:
        """Return the path to write to. With `keep`, the copy starts with the real content."""
        real = self.real(path, dir_fd, follow)
        if real is None:
            return self._untouched_path(path, dir_fd, follow)
        if not is_dir(self.to_read(os.path.dirname(real))):
            raise os_error(errno.ENOENT, path)
        upper = self.upper(real)
        make_folders(os.path.dirname(upper))
        if not exists(upper) and exists(real) and not self.is_deleted(real):
            if keep and (target := self._link_at(real)):
                real_os.symlink(target, upper)
            elif is_dir(real) and not self._link_at(real):
                make_folders(upper)
            elif keep:
                with (
                    real_os.open_file(real, "rb") as source,
                    real_os.open_file(upper, "wb") as copy,
                ):
                    shutil.copyfileobj(source, copy)
        return upper

    def real(self, path: Any, dir_fd: int | None = None, follow: bool = False) -> str | None:
        """Return the absolute path, or None for a path that the overlay does not cover."""
        real = self._absolute(path, dir_fd, follow)
        return None if real is None or self._is_untouched(real) else real

    def upper(self, real: str) -> str:
        return mirrored(real, self._upper)

    def _deletion_marker(self, real: str) -> str:
        name = sha256(os.fsencode(os.path.normcase(real))).hexdigest()
        return os.path.join(self._scratch, "deleted", name)

    def is_deleted(self, real: str) -> bool:
        if not exists(os.path.join(self._scratch, "deleted")):
            return False
        paths = (real, *map(str, pathlib.PurePath(real).parents))
        return any(exists(self._deletion_marker(path)) for path in paths)

    def has_changed(self, folder: Any) -> bool:
        real = None if isinstance(folder, int | bytes) else self.real(folder or ".", follow=True)
        return real is not None and is_dir(self.upper(real))

    def delete(self, real: str, given: Any, must_exist: bool = True) -> None:
        if must_exist and not exists(self.to_read(real, follow=False)):
            raise os_error(errno.ENOENT, given)
        upper = self.upper(real)
        if exists(upper):
            (real_os.rmtree if is_dir(upper) and not self._link_at(upper) else real_os.remove)(
                upper
            )
        make_folders(os.path.dirname(upper))  # which marks the parent as changed
        make_folders(self._deletion_marker(real))

    def record_folder(self, real: str) -> None:
        with real_os.open_file(os.path.join(self._scratch, _CREATED_FOLDERS), "ab") as created:
            created.write(os.fsencode(real) + b"\0")

    def record_descriptor(self, descriptor: int, path: Any, dir_fd: int | None) -> None:
        """Remember an open folder's path, for calls with `dir_fd`. Only Linux can look it up."""
        status = os.fstat(descriptor)
        if S_ISDIR(status.st_mode) and (folder := self._absolute(path, dir_fd, follow=True)):
            self._opened_folders[status.st_dev, status.st_ino] = folder

    def record_link(self) -> None:
        """Record that the overlay has a link, so that we must resolve paths ourselves."""
        make_folders(os.path.join(self._scratch, "linked"))

    def _has_links(self) -> bool:
        return exists(os.path.join(self._scratch, "linked"))

    def _is_untouched(self, real: str) -> bool:
        return self._is_system(real) or _is_inside(real, self._untouched)

    def _is_system(self, real: str) -> bool:
        return _is_inside(real, SYSTEM_FOLDERS) and not _is_inside(real, (SHARED_MEMORY,))

    def _untouched_path(self, path: Any, dir_fd: int | None, follow: bool) -> Any:
        return (self._has_links() and self._absolute(path, dir_fd, follow)) or path

    def _absolute(self, path: Any, dir_fd: int | None, follow: bool) -> str | None:
        if not isinstance(path, str | bytes | os.PathLike) or not (name := os.fsdecode(path)):
            return None
        if dir_fd is not None:
            status = os.fstat(dir_fd)
            folder = self._opened_folders.get((status.st_dev, status.st_ino))
            name = os.path.join(folder or real_os.readlink(f"/proc/self/fd/{dir_fd}"), name)
        return self._resolved(os.path.join(os.getcwd(), name), follow, _MAX_LINKS)

    def _resolved(self, path: str, follow: bool, hops: int) -> str:
        """Resolve links, so that each file has one name and no write reaches a real file."""
        parent, name = _split(path)
        if parent == path:
            return path
        path = _joined(self._resolved(parent, True, hops), name)
        # The links of /proc and /dev lead to pipes and to deleted files, which have no path.
        if follow and hops and not self._is_system(path) and (target := self._link_at(path)):
            return self._resolved(os.path.join(os.path.dirname(path), target), True, hops - 1)
        return path

    def _link_at(self, real: str) -> str | None:
        is_ours = not self._is_untouched(real) and exists(self.upper(real))
        with suppress(OSError):
            target = str(real_os.readlink(self.upper(real) if is_ours else real))
            return target if is_ours or not self.is_deleted(real) else None
        return None


@_for_recent_paths
def _joined(folder: str, name: str) -> str:
    return os.path.normpath(os.path.join(folder, name))


def upper_folder(scratch: str) -> str:
    return os.path.join(scratch, "files")


@_for_recent_paths
def mirrored(real: str, upper: str) -> str:
    """Return the place of an absolute path under `upper`. A drive, such as C:, becomes a folder."""
    drive, path = os.path.splitdrive(real)
    return os.path.join(upper, "".join(filter(str.isalnum, drive)), path.lstrip(os.sep))


def written_folders(scratch: str) -> list[str]:
    """Return the real folders that the script created, or in which it wrote a file."""
    upper = upper_folder(scratch)
    written = [folder.removeprefix(upper) or os.sep for folder, _, files in os.walk(upper) if files]
    return [*_created_folders(scratch), *written]


def remove_empty_folders(scratch: str) -> None:
    for path in reversed(_created_folders(scratch)):
        with suppress(OSError):
            os.rmdir(path)


def _created_folders(scratch: str) -> list[str]:
    with suppress(OSError):
        return os.fsdecode(pathlib.Path(scratch, _CREATED_FOLDERS).read_bytes()).split("\0")[:-1]
    return []


def exists(path: Any) -> bool:
    try:
        real_os.lstat(path)
    except OSError:
        return False
    return True


def is_dir(path: Any) -> bool:
    return exists(os.path.join(path, ""))


def make_folders(path: str) -> None:
    if not is_dir(path):
        make_folders(os.path.dirname(path))
        with suppress(FileExistsError):
            real_os.mkdir(path)


def os_error(number: int, path: Any) -> OSError:
    return OSError(number, os.strerror(number), os.fspath(path))
