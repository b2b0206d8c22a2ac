"""Fixes as data: the edits that they would make, and the record of those that were applied."""

import posixpath
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from detsan.datasets.text import quoted
from detsan.findings import Finding, Location

CHANGE_LIST = "detsan-changes.json"
# These stand in place of a rule, for a change that no finding asked for.
CONVERSION = "conversion"
OUTSIDE_DATASET = "outside-dataset"


@dataclass(frozen=True, slots=True)
class Splice:
    """Replace a range of a text file with `text`. The rest of the file is unchanged."""

    file: str
    start: int
    end: int
    text: str = ""
    item: bool = False  # an item of a JSON list, whose comma must be removed too


@dataclass(frozen=True, slots=True)
class Removal:
    file: str


@dataclass(frozen=True, slots=True)
class Rewrite:
    """New bytes for an image file. They are computed only if the fix is applied."""

    file: str
    content: Callable[[], bytes]


@dataclass(frozen=True, slots=True)
class Move:
    """Give a file another path, which must be free, and perhaps new bytes."""

    file: str
    target: str
    content: Callable[[], bytes] | None = None


Edit = Splice | Removal | Rewrite | Move


@dataclass(frozen=True, slots=True)
class Fix:
    """Edits that are applied together or not at all. Empty `edits` means no fix is possible."""

    rule: str
    action: str  # the same text for all fixes of one kind, so that they can be grouped
    reason: str
    location: Location
    edits: Sequence[Edit]
    image: int | None = None  # a row of the image table
    row: int | None = None  # a row of the object table; an object gets one fix per round
    drops: bool = False  # whether it removes a record from its image
    leaves_out: bool = False  # whether it removes the image
    safe: bool = True
    required: bool = False  # applied even if not selected, or the copy would depend on the source


def fix_for(
    finding: Finding, place: Location, action: str, edits: Sequence[Edit], **fields: bool
) -> Fix:
    """Build a fix for a finding about a record that is not in the table."""
    return Fix(finding.rule, action, finding.message, place, edits, image_of(finding), **fields)


def drop_unreadable(finding: Finding, place: Location, removal: Splice) -> Fix:
    action = "drop a record that cannot be read"
    return fix_for(finding, place, action, [removal], drops=True, safe=False)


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


@dataclass(frozen=True, slots=True)
class Difference:
    """Text that changed. There is no text if a whole file was removed, moved or rewritten."""

    file: str
    line: int | None = None
    before: str | None = None
    after: str | None = None
    removed: bool = False
    moved_to: str | None = None


@dataclass(frozen=True, slots=True)
class Change:
    """One applied fix. Paths are relative to the copy; line numbers refer to the source."""

    rule: str
    action: str
    reason: str
    safe: bool
    location: Location
    image: str | None
    differences: tuple[Difference, ...]


def image_of(finding: Finding) -> int | None:
    return finding.samples[0].index if finding.samples else None


def rounded(value: float) -> int | float:
    """Round away floating-point noise, and return an int for a whole number."""
    number = round(float(value), 4)
    return int(number) if number.is_integer() else number
