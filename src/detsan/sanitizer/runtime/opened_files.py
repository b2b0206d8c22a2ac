"""Noting the files that the script reads, so that the launcher can check their annotations."""

import os
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

from detsan.sanitizer.runtime.journal import Journal, read_opened
from detsan.sanitizer.runtime.ownership import INSTALL_FOLDERS
from detsan.sanitizer.runtime.signals import is_from_signal_handler

# A few label files are enough to find their folder, and the launcher then reads all of it.
_MAX_PER_FOLDER = {".json": 32, ".yaml": 32, ".yml": 32, ".data": 8, ".txt": 8}
_MAX_PER_FOLDER |= {".xml": 8, ".csv": 8}  # only the trace reads these
_MAX_PER_SUFFIX = 256
_SUFFIXES = tuple(_MAX_PER_FOLDER)
_PHOTOS = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp")
_WRITING = os.O_WRONLY | os.O_RDWR


class ImageOpens:
    """Counts the image files that Python opens in this process, whatever decodes them."""

    count = 0


class Candidates:
    """A set of files, with a limit per folder and a limit per suffix."""

    def __init__(self) -> None:
        self._paths: set[str] = set()
        self._counts: Counter[str | tuple[str, str]] = Counter()

    def add(self, path: str) -> bool:
        """Add an absolute path. Returns False if it is known already, or is over a limit."""
        folder, suffix = os.path.dirname(path), os.path.splitext(path)[1]
        if (
            path in self._paths
            or self._counts[suffix] >= _MAX_PER_SUFFIX
            or self._counts[folder, suffix] >= _MAX_PER_FOLDER.get(suffix, 0)
            or not INSTALL_FOLDERS.isdisjoint(folder.split(os.sep))
        ):
            return False
        self._paths.add(path)
        self._counts.update([suffix, (folder, suffix)])
        return True


def note_opened_files(
    journal: Journal, is_paused: Callable[[], bool] = lambda: False
) -> Callable[[], None]:
    """Note the files in the journal, until the returned function is called. Forks do so too."""
    candidates, pid = Candidates(), os.getpid()

    def note(file: Any, _mode: str | None, flags: int) -> None:
        nonlocal pid
        if flags & _WRITING or isinstance(file, int) or is_paused():
            return
        path = os.fsdecode(file)
        if not path.endswith(_SUFFIXES):
            ImageOpens.count += path.lower().endswith(_PHOTOS)
            return
        if pid != os.getpid():  # the workers of earlier epochs count towards the limits
            pid = os.getpid()
            for known in read_opened(journal.opened_file):
                candidates.add(known)
        if candidates.add(path := os.path.abspath(path)):
            journal.opened(path)

    _open_listeners().append(note)
    return partial(_open_listeners().remove, note)


@cache
def _open_listeners() -> list[Callable[..., None]]:
    """Return the functions that each open() calls. Python cannot remove an audit hook again."""
    listeners: list[Callable[..., None]] = []
    is_finalizing = sys.is_finalizing  # at shutdown, the module's globals may be gone

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        # This runs for every audit event, even each id(), so it must return at once.
        if event == "open":
            try:
                for listener in listeners:
                    listener(*arguments)
            except Exception as error:  # it would be raised from the script's own open()
                if not is_finalizing() and is_from_signal_handler(error):
                    raise

    with suppress(Exception):  # an earlier hook may forbid new ones
        sys.addaudithook(hook)
    return listeners
