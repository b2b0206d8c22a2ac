"""The launcher's side of a rehearsal: its scratch folder, its sandbox, and what is kept."""

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from detsan.errors import DetsanError
from detsan.files import replacing
from detsan.sanitizer.rehearsal.changed_files import FileWatch, named_folders
from detsan.sanitizer.rehearsal.overlay import mirrored, remove_empty_folders, upper_folder
from detsan.sanitizer.rehearsal.overlay.caches import cache_folders, download_patterns
from detsan.sanitizer.rehearsal.paths import shared_memory_folders
from detsan.sanitizer.rehearsal.sandbox import UNAVAILABLE, Sandbox
from detsan.sanitizer.runtime.shared_folder import SharedFolder

_REFUSAL = re.compile(rb"Permission denied|Read-only file system|readonly database", re.I)


class RehearsalFiles:
    def __init__(
        self, command: Sequence[str], scratch: str, folder: SharedFolder, is_sandboxed: bool
    ) -> None:
        self.scratch = scratch
        self.sandbox = Sandbox(scratch, str(folder.path)) if is_sandboxed else None
        self.watch = FileWatch(command, scratch)
        likely = [os.getcwd(), os.path.expanduser("~"), "/tmp", *named_folders(command)]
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
