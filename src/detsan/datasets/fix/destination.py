"""Validates the output folder, and cleans it up if the copy fails."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from detsan.errors import DetsanError
from detsan.overwriting import Output, require_replaceable

# Not even an earlier copy is replaced, since users go on to edit it.
_COPY = Output("the copy", lambda _: False, is_folder=True)


def check_destination(out: Path, source_folders: Iterable[Path]) -> None:
    """Raise unless `out` is new or empty, and separate from the source. Links are resolved."""
    real = Path(os.path.realpath(out))
    for folder in source_folders:
        source = Path(os.path.realpath(folder))
        if real.is_relative_to(source):
            place = "is" if real == source else "is inside"
            raise DetsanError(
                f"{out} {place} the dataset's folder {folder}, which is never written. "
                "Choose a folder outside it."
            )
        if source.is_relative_to(real):
            raise DetsanError(f"{out} contains the dataset. Choose a new or empty folder.")
    require_replaceable(out, _COPY)


@contextmanager
def output_folder(out: Path) -> Iterator[Path]:
    """Create and yield the output folder. If the block fails, remove all that was written."""
    real = Path(os.path.realpath(out))
    made = [folder for folder in (real, *real.parents) if not os.path.lexists(folder)]
    try:
        real.mkdir(parents=True, exist_ok=True)
        # The readers normalise paths as text, which is wrong for ".." after a link.
        yield real if ".." in out.parts else out
    except BaseException:
        _empty(real)
        for folder in made:
            with suppress(OSError):
                folder.rmdir()
        raise


def _empty(folder: Path) -> None:
    with suppress(OSError):
        for entry in folder.iterdir():
            if entry.is_dir():
                shutil.rmtree(entry, ignore_errors=True)
            else:
                entry.unlink()
