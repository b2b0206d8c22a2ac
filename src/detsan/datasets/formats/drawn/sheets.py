"""What one annotation file says about one image."""

import math
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from unicodedata import normalize

from detsan.datasets.formats.drawn.shapes import Shape, Size, number, union
from detsan.datasets.table import NO_ID
from detsan.datasets.text import InvalidRecordError
from detsan.findings import Finding

UNNAMED_CLASS = "object"  # in files that give no object a class


class Place(NamedTuple):
    """Where a shape is in its file. The fields are those of `ObjectTable`."""

    position: int
    line: int = 0
    id: int = NO_ID


@dataclass(frozen=True, slots=True)
class DrawnObject:
    name: str
    shape: Shape
    place: Place = field(compare=False)


@dataclass
class Sheet:
    """Two sheets are equal if they have the same objects."""

    image: str = field(compare=False)  # the path as written
    size_hw: Size = field(default=(math.nan, math.nan), compare=False)
    subset: str = field(default="", compare=False)  # it may name a split, and a folder of images
    objects: list[DrawnObject] = field(default_factory=list)
    findings: list[tuple[Place | None, Finding]] = field(default_factory=list, compare=False)
    lost_objects: bool = field(default=False, compare=False)  # so it is not background if empty
    _groups: dict[Hashable, tuple[int, list[Shape]]] = field(default_factory=dict, compare=False)

    def declare_size(self, height: Any, width: Any) -> None:
        with suppress(InvalidRecordError):
            self.size_hw = number(height, "height"), number(width, "width")

    def add(self, name: Any, shape: Shape, place: Place, group: Hashable = None) -> None:
        """Add an object, or a part of the one with the same name and `group`."""
        if not isinstance(name, str | int) or not (name := normalize("NFC", str(name).strip())):
            raise InvalidRecordError("missing-name", "a shape has no class")
        if group is not None:
            _, parts = self._groups.setdefault((name, group), (len(self.objects), []))
            parts.append(shape)
            if len(parts) > 1:
                return
        self.objects.append(DrawnObject(name, shape, place))

    def join_groups(self) -> None:
        """Give each object the union of its parts. Call it after the last `add` with a group."""
        for row, parts in reversed(self._groups.values()):
            if len(parts) > 1:
                first = self.objects.pop(row)
                with self.reading(first.place):
                    self.objects.insert(row, replace(first, shape=union(parts, self.size_hw)))
        self._groups.clear()

    def skip(self, kind: str, place: Place) -> None:
        """Note a valid shape that is no object, such as a line."""
        note = Finding(
            "annotation-unread",
            f"a shape of the kind {kind[:40]!r} is not read as an object",
            why="Only shapes that enclose an object are used. What it covers counts as background.",
            help="If it marks an object, draw a box or a polygon instead.",
            evidence={"cause": kind[:40]},
        )
        self.findings.append((place, note))

    def lose(self, finding: Finding, place: Place | None = None) -> None:
        """Report something that costs the image one of its objects, or all."""
        self.findings.append((place, finding))
        self.lost_objects = True

    @contextmanager
    def reading(self, place: Place | None) -> Iterator[None]:
        """Report an `InvalidRecordError` in the block, and go on."""
        try:
            yield
        except InvalidRecordError as error:
            evidence = {"cause": error.cause}
            self.lose(Finding("annotation-syntax", error.message, evidence=evidence), place)


def fields_of(value: Any, what: str) -> dict[str, Any]:
    """Return a JSON object. Raises `InvalidRecordError` for any other value."""
    if not isinstance(value, dict):
        raise InvalidRecordError("not-an-object", f"{what} is not a JSON object")
    return value


def items_of(value: Any, what: str) -> list[Any]:
    """Return a JSON list. Raises `InvalidRecordError` for any other value."""
    if not isinstance(value, list):
        raise InvalidRecordError("not-a-list", f"{what} is not a list")
    return value
