"""Describes a fix as data: the edits it would make. Nothing here applies them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from detsan.findings import Location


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
