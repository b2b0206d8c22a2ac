"""Chooses the region attribute that holds the class, and reads VIA's shapes."""

import math
import re
from collections import Counter
from typing import Any

from detsan.datasets import spreadsheets
from detsan.datasets.builder import Builder
from detsan.datasets.folders import Listing
from detsan.datasets.formats.drawn import Sheet, build_dataset, parse_files, shapes
from detsan.datasets.formats.drawn.sheets import UNNAMED_CLASS, items_of
from detsan.datasets.formats.via.files import Region, is_header, read_entries
from detsan.datasets.registry import Rank, Reader, Source
from detsan.datasets.sniffing import find_by_head
from detsan.datasets.table import Dataset, Traits
from detsan.datasets.text import InvalidRecordError, quoted

_TRAITS = Traits(record="{image}, regions[{position}]")
_KEY = re.compile(r'"(_via_settings|_via_img_metadata|shape_attributes|file_attributes)"\s*:')
_CLASS_ATTRIBUTES = (  # best first
    "class classes classname label labels category type species object objects name names"
).split()


def find_annotations(listing: Listing) -> list[str]:
    return find_by_head(listing, (".json",), _KEY.search) + find_by_head(
        listing, spreadsheets.SUFFIXES, lambda head: spreadsheets.find_start(head, is_header)
    )


def read_via(source: Source) -> Dataset:
    builder = Builder(source.listing.root, source.every_version)
    parsed = parse_files(builder, "via", source.files, lambda f: read_entries(builder, f))
    entries = [entry for of_file in parsed.values() for entry in of_file]
    regions = [region for entry in entries for region in entry.regions]
    attribute = _class_attribute(builder, next(iter(parsed), ""), regions)
    for entry in entries:
        for region in entry.regions:
            with entry.sheet.reading(region.place):
                _add_region(entry.sheet, region, attribute)
    sheets = {file: [entry.sheet for entry in of_file] for file, of_file in parsed.items()}
    return build_dataset(builder, source.listing, "via", _TRAITS, sheets)


def _class_attribute(builder: Builder, file: str, regions: list[Region]) -> str | None:
    """Choose by name, or else the attribute that most regions have. Say so if there are several."""
    counts = Counter(name for region in regions for name in region.attributes)
    if len(counts) < 2:
        return next(iter(counts), None)
    by_key = {spreadsheets.column_key(name): name for name in counts}
    named = [by_key[key] for key in _CLASS_ATTRIBUTES if key in by_key]
    chosen = named[0] if named else counts.most_common(1)[0][0]
    others = ", ".join(repr(name) for name in counts if name != chosen)
    builder.report(
        "annotation-unread",
        f"the class is taken from the region attribute {chosen!r}, and not from {others}",
        file,
        severity="note" if named else "warning",
        why="VIA does not say which attribute is the class.",
        help='If it is another, rename that attribute to "class" in VIA.',
    )
    return chosen


def _add_region(sheet: Sheet, region: Region, attribute: str | None) -> None:
    if not (shape := _read_shape(region.shape)):
        sheet.skip(str(region.shape.get("name")), region.place)
        return
    names = [UNNAMED_CLASS] if attribute is None else region.attributes.get(attribute, [])
    if len(names) != 1:
        message = f"a region has {len(names) or 'no'} values for its class, {attribute!r}"
        raise InvalidRecordError("missing-name", message)
    sheet.add(names[0], shape, region.place)


def _read_shape(fields: dict[str, Any]) -> shapes.Shape | None:
    def numbers(*names: str) -> list[float]:
        return [shapes.number(fields.get(name), name) for name in names]

    kind = str(fields.get("name") or "").strip().lower()
    if kind == "rect":
        x, y, width, height = numbers("x", "y", "width", "height")
        return shapes.Shape((x, y, x + width, y + height))
    if kind == "circle":
        return shapes.ellipse(*numbers("cx", "cy", "r", "r"))
    if kind == "ellipse":
        degrees = math.degrees(shapes.number(fields.get("theta") or 0, "theta"))
        return shapes.ellipse(*[*numbers("cx", "cy", "rx", "ry"), degrees])
    if kind == "polygon":
        xs, ys = (items_of(fields.get(name), name) for name in ("all_points_x", "all_points_y"))
        if len(xs) != len(ys):
            message = f"a polygon has {len(xs)} values of x, but {len(ys)} of y"
            raise InvalidRecordError("value-count", message)
        return shapes.polygon(shapes.points_of([[x, y] for x, y in zip(xs, ys, strict=True)]))
    if kind in ("point", "polyline"):
        return None
    if not kind:
        raise InvalidRecordError("missing-shape", "a region does not name its shape")
    raise InvalidRecordError("unknown-shape", f"VIA has no shape called {quoted(kind)}")


READER = Reader("VIA JSON or CSV", Rank.ORIGINAL, find_annotations, read_via, (".json", ".csv"))
