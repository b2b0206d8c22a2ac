"""The launcher's side of a rehearsal: its scratch folder, its sandbox, and the changed files."""

import os
import re
import shutil
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from detsan.errors import DetsanError
from detsan.files import replacing
from detsan.findings import Report
from detsan.sanitizer.rehearsal.layers import (
    mirrored,
    remove_empty_folders,
    upper_folder,
    written_folders,
)
from detsan.sanitizer.rehearsal.paths import (
    SYSTEM_FOLDERS,
    cache_folders,
    download_patterns,
    shared_memory_folders,
)
from detsan.sanitizer.rehearsal.sandbox import UNAVAILABLE, Sandbox
from detsan.sanitizer.runtime.shared_folder import SharedFolder

_REFUSAL = re.compile(rb"Permission denied|Read-only file system|readonly database", re.I)
_MAX_SECONDS = 2.0
_MAX_REPORT_BYTES = 1 << 22
_SKIPPED = {".cache", ".detsan", ".git", "__pycache__", "site-packages", "node_modules"}

Listing = dict[str, os.stat_result]  # the files of one folder, by path


class RehearsalFiles:
    """Where a rehearsal writes, how its sandbox is entered, and what it has changed."""

    def __init__(
        self, command: Sequence[str], scratch: str, folder: SharedFolder, is_sandboxed: bool
    ) -> None:
        self.scratch = scratch
        self.sandbox = Sandbox(scratch, str(folder.path)) if is_sandboxed else None
        self.watch = FileWatch(command, scratch, folder)
        likely = [os.getcwd(), os.path.expanduser("~"), "/tmp", *_named_folders(command)]
        likely += [*cache_folders(), *shared_memory_folders()]
        to_overlay = list(set(map(os.path.realpath, likely)))
        self.enter_sandbox = partial(self.sandbox.enter, to_overlay) if self.sandbox else None

    def not_seen(self, stderr: bytes) -> list[str]:
        refused = (
            "what follows from a refused write, if the sandbox refused it: shell commands and "
            "native libraries cannot write everywhere in a rehearsal, unless you add --no-sandbox"
        )
        return self.watch.not_seen() + [refused] * bool(self.sandbox and _REFUSAL.search(stderr))

    def keep_downloads(self) -> None:
        """Add newly downloaded weights to the real caches. No file there is replaced."""
        for upper in [upper_folder(self.scratch), *([self.sandbox.upper] if self.sandbox else [])]:
            for cache, pattern in download_patterns():
                copy = Path(mirrored(cache, upper))
                for file in copy.glob(pattern):
                    _add(file, Path(cache, file.relative_to(copy)))


def _add(file: Path, real: Path) -> None:
    if (file.is_file() or file.is_symlink()) and not os.path.lexists(real):
        with suppress(OSError), replacing(real) as new:  # it can be downloaded again
            shutil.move(file, new)


@contextmanager
def rehearsal_files(
    command: Sequence[str], folder: SharedFolder, is_sandboxed: bool
) -> Iterator[RehearsalFiles]:
    if is_sandboxed and sys.platform != "linux":
        raise DetsanError(UNAVAILABLE)
    with tempfile.TemporaryDirectory(prefix="detsan-", ignore_cleanup_errors=True) as home:
        scratch = os.path.join(os.path.realpath(home), "scratch")
        os.makedirs(os.path.join(scratch, "tmp"))
        files = RehearsalFiles(command, scratch, folder, is_sandboxed)
        try:
            yield files
            files.keep_downloads()
        finally:
            remove_empty_folders(scratch)


class FileWatch:
    """Finds the real files that changed, as they can outside the sandbox.

    It lists the working folder and the folders that the command names, nearest files first.
    """

    def __init__(self, command: Iterable[str], scratch: str, shared: SharedFolder) -> None:
        self._scratch, self._start_ns = scratch, time.time_ns()
        self._seen = {
            os.path.dirname(scratch),
            os.path.realpath(shared.path.parent),
            *SYSTEM_FOLDERS,
        }
        self._before: dict[str, Listing] = {}
        queue = deque([os.getcwd(), *_named_folders(command)])
        deadline = time.monotonic() + _MAX_SECONDS
        while queue and time.monotonic() < deadline:
            if (folder := os.path.realpath(queue.popleft())) not in self._seen:
                self._seen.add(folder)
                self._before[folder], subfolders = _list(folder)
                queue += subfolders
        self._unlisted = {os.path.realpath(folder) for folder in queue} - self._seen

    def not_seen(self) -> list[str]:
        if not self._unlisted:
            return []
        return [
            f"whether real files changed in large folders, such as {_short(min(self._unlisted))}"
        ]

    def changed(self, page: Path | None = None) -> list[str]:
        """Return the files that were created, changed or deleted. Our own output is left out."""
        changed: list[str] = []
        new_folders: list[str] = []
        for folder, before in self._before.items():
            now, subfolders = _list(folder)
            changed += [p for p in before | now if _version(before.get(p)) != _version(now.get(p))]
            new_folders += subfolders
        # A native writer often puts its files next to those that the overlay has caught.
        for folder in written_folders(self._scratch):
            changed += self._recent(folder)[0]
        while new_folders:
            if os.path.realpath(folder := new_folders.pop()) not in self._unlisted:
                files, subfolders = self._recent(folder)
                changed += files
                new_folders += subfolders
        others = (path for path in changed if not (page and Path(path).resolve() == page.resolve()))
        return sorted({_short(path) for path in others if not _is_our_output(path)})

    def _recent(self, folder: str) -> tuple[list[str], list[str]]:
        """Return the new or changed files and the subfolders of a folder not listed before."""
        real = os.path.realpath(folder)
        if real in self._seen:
            return [], []
        files, subfolders = _list(real)
        recent = [path for path, stat in files.items() if stat.st_ctime_ns >= self._start_ns]
        return recent, [path for path in subfolders if not os.path.islink(path)]


def _named_folders(command: Iterable[str]) -> list[str]:
    return list(filter(os.path.isdir, (word.rpartition("=")[2] for word in command)))


def _list(folder: str) -> tuple[Listing, list[str]]:
    files, subfolders = {}, []
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(OSError):
                if entry.is_file():
                    files[entry.path] = entry.stat()
                elif entry.is_dir() and entry.name not in _SKIPPED:
                    subfolders.append(entry.path)
    return files, subfolders


def _version(stat: os.stat_result | None) -> tuple[int, int, int] | None:
    return None if stat is None else (stat.st_ino, stat.st_size, stat.st_mtime_ns)


def _is_our_output(path: str) -> bool:
    """Whether this is the file of `--report`, or the one that stdout or stderr goes to."""
    with suppress(OSError, DetsanError):
        stat = os.stat(path)
        if any(os.path.samestat(stat, os.fstat(stream)) for stream in (1, 2)):
            return True
        if stat.st_size <= _MAX_REPORT_BYTES:
            return "processes" in Report.read(path).summary
    return False


def _short(path: str) -> str:
    return path.removeprefix(os.path.join(os.path.realpath(os.getcwd()), ""))
