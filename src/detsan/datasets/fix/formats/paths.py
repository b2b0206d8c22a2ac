"""Checks the paths in annotation files the way an ordinary loader resolves them."""

import posixpath
from collections.abc import Iterable

from detsan.datasets.fix.edits import Fix, Splice
from detsan.datasets.text import quoted
from detsan.findings import Location


def leads_to(written: str, file: str, folders: Iterable[str]) -> bool:
    """Return whether the path, taken literally, reaches `file` from one of the folders."""
    return any(posixpath.normpath(posixpath.join(folder, written)) == file for folder in folders)


def relative_to(file: str, folder: str) -> str:
    return posixpath.relpath(f"/{file}", f"/{folder}")


def path_fix(place: Location, written: str, splice: Splice, image: int | None = None) -> Fix:
    """Build the fix for a wrong path.

    It is required if the path leaves the copy, because the path may then point to the source.
    """
    path = written.strip('"').replace("\\", "/")
    leaves_copy = path.startswith(("/", "~")) or ":" in path or ".." in path.split("/")
    cause = "has backslashes" if "\\" in written else "may not lead a loader to the copy's file"
    reason = f"{quoted(written)} {cause}"
    return Fix(
        "path-not-portable", "correct a path", reason, place, [splice], image, required=leaves_copy
    )
