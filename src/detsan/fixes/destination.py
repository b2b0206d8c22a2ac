"""The folder that the copy goes to: refusing a wrong one, and leaving no half-written one."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from detsan.errors import DetsanError


def check_destination(out: Path, source_folders: Iterable[Path]) -> None:
    """Links are resolved on both sides, so no other spelling of a folder gets through."""
    real = Path(os.path.realpath(out))
    for folder in source_folders:
        source = Path(os.path.realpath(folder))
        if real.is_relative_to(source):
            place = "is" if real == source else "lies inside"
            raise DetsanError(
                f"{out} {place} the dataset's folder {folder}, which is never written. "
                "Choose a folder outside it."
            )
        if source.is_relative_to(real):
            raise DetsanError(f"{out} holds the dataset. Choose a new or empty folder.")
    if os.path.lexists(real) and not os.path.isdir(real):
        raise DetsanError(f"{out} is not a folder. Choose a new or empty one.")
    if os.path.isdir(real) and os.listdir(real):
        raise DetsanError(f"{out} is not empty. Choose a new or empty folder.")


@contextmanager
def filling(out: Path) -> Iterator[Path]:
    """Yield the folder, new or empty. Unless the block succeeds, all is put back as it was."""
    real = Path(os.path.realpath(out))
    made = [folder for folder in (real, *real.parents) if not os.path.lexists(folder)]
    try:
        real.mkdir(parents=True, exist_ok=True)
        # The readers tidy paths by their spelling, which a ".." after a link would mislead.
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
