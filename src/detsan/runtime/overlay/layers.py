"""Mapping each path to its real file, or to its copy in the scratch folder (the upper layer)."""

import errno
import io
import os
import pathlib
import shutil
from contextlib import suppress
from hashlib import sha256
from types import SimpleNamespace
from typing import Any

REPLACED = """open stat lstat access listdir scandir mkdir rmdir remove unlink rename replace
    symlink link readlink chmod utime truncate""".split()
# As they were before the overlay replaced them.
real_os = SimpleNamespace(
    **{name: getattr(os, name) for name in REPLACED}, open_file=io.open, rmtree=shutil.rmtree
)
_CREATED_FOLDERS = "folders-made"
_MAX_LINKS = 16
_SYSTEM = ("/dev/", "/proc/", "/sys/")


class Layers:
    def __init__(self, scratch: str, untouched: list[str]) -> None:
        self._scratch = scratch
        folders = [*_SYSTEM, scratch, *untouched, *cache_folders()]
        self._untouched = tuple(os.path.join(os.path.realpath(path), "") for path in folders)

    def to_read(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> Any:
        """The path to read from. With `follow`, a final symbolic link is resolved."""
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
        """The path to write to. With `keep`, the scratch copy starts with the real content."""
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
        """The absolute path, or None for a path that the overlay does not cover."""
        real = self._absolute(path, dir_fd, follow)
        return None if real is None or self._is_untouched(real) else real

    def upper(self, real: str) -> str:
        return os.path.join(self._scratch, "files", real.lstrip(os.sep))

    def _deletion_marker(self, real: str) -> str:
        return os.path.join(self._scratch, "deleted", sha256(os.fsencode(real)).hexdigest())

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

    def record_link(self) -> None:
        """Record that the overlay has a link, so that we must resolve paths ourselves."""
        make_folders(os.path.join(self._scratch, "linked"))

    def _has_links(self) -> bool:
        return exists(os.path.join(self._scratch, "linked"))

    def _is_untouched(self, real: str) -> bool:
        return os.path.join(real, "").startswith(self._untouched)

    def _untouched_path(self, path: Any, dir_fd: int | None, follow: bool) -> Any:
        return (self._has_links() and self._absolute(path, dir_fd, follow)) or path

    def _absolute(self, path: Any, dir_fd: int | None, follow: bool) -> str | None:
        if not isinstance(path, str | bytes | os.PathLike) or not (name := os.fsdecode(path)):
            return None
        if dir_fd is not None:
            name = os.path.join(real_os.readlink(f"/proc/self/fd/{dir_fd}"), name)
        return self._resolved(os.path.join(os.getcwd(), name), follow, _MAX_LINKS)

    def _resolved(self, path: str, follow: bool, hops: int) -> str:
        """Resolve links, so that each file has one name and no write reaches a real file."""
        parent, name = os.path.split(path)
        if parent == path:
            return path
        path = os.path.normpath(os.path.join(self._resolved(parent, True, hops), name))
        # The links of /proc and /dev lead to pipes and to deleted files, which have no path.
        if follow and hops and not path.startswith(_SYSTEM) and (target := self._link_at(path)):
            return self._resolved(os.path.join(os.path.dirname(path), target), True, hops - 1)
        return path

    def _link_at(self, real: str) -> str | None:
        is_ours = not self._is_untouched(real) and exists(self.upper(real))
        with suppress(OSError):
            target = str(real_os.readlink(self.upper(real) if is_ours else real))
            return target if is_ours or not self.is_deleted(real) else None
        return None


def cache_folders() -> list[str]:
    """Folders that the overlay does not cover: downloads are worth keeping."""
    homes = filter(None, map(os.environ.get, ("XDG_CACHE_HOME", "HF_HOME", "TORCH_HOME")))
    return [os.path.realpath(path) for path in (os.path.expanduser("~/.cache"), *homes)]


def written_folders(scratch: str) -> list[str]:
    """The real folders that the script created, or in which it wrote a file."""
    upper = os.path.join(scratch, "files")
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
