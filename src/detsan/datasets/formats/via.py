"""Reads VGG Image Annotator 1 and 2: a project, or its export as JSON or CSV."""

import json
import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from detsan.datasets import text
from detsan.datasets.folders import Listing
from detsan.datasets.formats.reading import shapes, spreadsheets
from detsan.datasets.formats.reading.builder import Builder, Rank, Reader, ReadRequest
from detsan.datasets.formats.reading.pairing import find_by_head
from detsan.datasets.formats.reading.parsed_images import (
    UNNAMED_CLASS,
    ParsedImage,
    Place,
    build_dataset,
    fields_of,
    items_of,
)
from detsan.datasets.table import Dataset, Traits
from detsan.datasets.text import InvalidRecordError, quoted
from detsan.findings import counted

_COLUMNS = ("filename", "regionshapeattributes", "regionattributes")
_NO_OBJECT = ("point", "polyline")
_PLACEHOLDERS = {"unknown", "not_defined"}  # the defaults in VIA's own example project
_TICKS = ("1", "true", "yes", "y", "x")
_TRAITS = Traits(record="{image}, regions[{position}]")
_KEY = re.compile(r'"(_via_settings|_via_img_metadata|shape_attributes|file_attributes)"\s*:')
_CLASS_ATTRIBUTES = (  # best first
    "class classes classname label labels category type species object objects name names"
).split()


@dataclass(frozen=True)
class _Region:
    place: Place
    shape: dict[str, Any]
    attributes: dict[str, list[str]]  # the values that were filled in; a checkbox may have several


@dataclass
class _Entry:
    parsed: ParsedImage  # still without objects, since the class's attribute is not yet known
    regions: list[_Region] = field(default_factory=list)

    def add(self, place: Place, shape: Any, attributes: Any) -> None:
        written = fields_of(attributes or {}, "region_attributes")
        values = {name: found for name, value in written.items() if (found := _values(value))}
        self.regions.append(_Region(place, fields_of(shape, "shape_attributes"), values))


def _is_header(cells: list[str]) -> bool:
    return set(_COLUMNS) <= set(map(spreadsheets.column_key, cells))


def _read_entries(builder: Builder, file: str) -> list[_Entry]:
    path = builder.root / file
    if path.suffix.lower() in spreadsheets.SUFFIXES:
        return _read_table(path, builder.read_text(file))
    content = builder.read_json(file)
    if isinstance(content, dict):
        content = content.get("_via_img_metadata", content)
    images = content.values() if isinstance(content, dict) else content
    if not isinstance(content, dict | list):
        raise text.UnreadableFileError(path, "is not a VIA file: it lists no images")
    return list(map(_read_image, images))


def _read_image(image: Any) -> _Entry:
    entry = _Entry(parsed := ParsedImage(""))
    with parsed.reading(None):
        if not isinstance(name := fields_of(image, "an image").get("filename"), str) or not name:
            raise InvalidRecordError("missing-file_name", "an image has no filename")
        parsed.image, regions = name, image.get("regions") or []
        regions = list(regions.values()) if isinstance(regions, dict) else regions  # VIA 1
        for position, region in enumerate(items_of(regions, '"regions"')):
            with parsed.reading(place := Place(position)):
                shape = fields_of(region, "a region").get("shape_attributes")
                entry.add(place, shape, region.get("region_attributes"))
    return entry


def _read_table(path: Path, content: str) -> list[_Entry]:
    if not (start := spreadsheets.find_start(content, _is_header)):
        raise text.UnreadableFileError(path, "is not a VIA file: it has no region_shape_attributes")
    (_, header), *rows = (
        row for row in spreadsheets.read_rows(path, content, start[0]) if row[0] >= start[1]
    )
    keys, entries = list(map(spreadsheets.column_key, header)), dict[str, _Entry]()
    for position, (line, cells) in enumerate(rows):
        row = dict(zip(keys, cells, strict=False))
        name, shape, attributes = (row.get(column, "") for column in _COLUMNS)
        entry = entries.setdefault(name, _Entry(ParsedImage(name)))
        with entry.parsed.reading(place := Place(position, line)):
            if not (name and shape):
                raise InvalidRecordError("value-count", "a row has no filename or no shape")
            if fields := _parse_cell(shape):  # an image with no regions has {}
                entry.add(place, fields, _parse_cell(attributes or "{}"))
    return list(entries.values())


def _parse_cell(cell: str) -> Any:
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        raise InvalidRecordError("not-json", f"{text.quoted(cell)} is not valid JSON") from None


def _values(value: Any) -> list[str]:
    if isinstance(value, dict):
        return [option for option, is_ticked in value.items() if is_ticked]
    return [str(value).strip()] if isinstance(value, str | int) and str(value).strip() else []


def find_annotations(listing: Listing) -> list[str]:
    return find_by_head(listing, (".json",), _KEY.search) + find_by_head(
        listing, spreadsheets.SUFFIXES, lambda head: spreadsheets.find_start(head, _is_header)
    )


def read_via(request: ReadRequest) -> Dataset:
    builder = Builder(request.listing.root, request.every_version)
    files = builder.parse_files("via", request.files, lambda f: _read_entries(builder, f))
    entries = [entry for of_file in files.values() for entry in of_file]
    regions = [region for entry in entries for region in entry.regions]
    _simplify_attributes(regions)
    attribute = _class_attribute(builder, next(iter(files), ""), regions)
    if attribute is not None:
        _fill_in_only_class(builder, files, attribute)
    for entry in entries:
        for region in entry.regions:
            with entry.parsed.reading(region.place):
                _add_region(entry.parsed, region, attribute)
    parsed_images = {file: [entry.parsed for entry in of_file] for file, of_file in files.items()}
    return build_dataset(builder, request.listing, "via", _TRAITS, parsed_images)


def _simplify_attributes(regions: list[_Region]) -> None:
    """Drop attributes that nobody has filled in. If each class is an attribute, join those."""
    values = defaultdict[str, set[str]](set)
    for region in regions:
        for name, written in region.attributes.items():
            values[name].update(written)
    unused = [name for name, written in values.items() if written <= _PLACEHOLDERS]
    for name in unused if len(unused) < len(values) else ():
        del values[name]
        for region in regions:
            region.attributes.pop(name, None)
    are_ticks = all(
        len(written) == 1 and min(written).lower() in (*_TICKS, name.lower())
        for name, written in values.items()
    )
    if len(values) > 1 and are_ticks and all(len(r.attributes) <= 1 for r in regions):
        for region in regions:
            if region.attributes:
                region.attributes["class"] = [region.attributes.popitem()[0]]


def _class_attribute(builder: Builder, file: str, regions: list[_Region]) -> str | None:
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


def _fill_in_only_class(builder: Builder, files: dict[str, list[_Entry]], attribute: str) -> None:
    """If there is one class, give it to the regions without one. People then rarely type it."""
    regions = {
        file: [r for entry in of_file for r in entry.regions] for file, of_file in files.items()
    }
    names = {n for rs in regions.values() for r in rs for n in r.attributes.get(attribute, ())}
    if len(names) != 1:
        return
    for file, of_file in regions.items():
        shaped = (region for region in of_file if region.shape.get("name") not in _NO_OBJECT)
        if unnamed := [region for region in shaped if attribute not in region.attributes]:
            for region in unnamed:
                region.attributes[attribute] = list(names)
            builder.report(
                "annotation-missing",
                f"{attribute!r} is missing from {counted(len(unnamed), 'region')}, so the only "
                f"class, {quoted(min(names))}, is used",
                file,
                why="If such a region shows something else, the model learns the wrong class.",
                help=f"Fill in {attribute!r} for every region.",
            )


def _add_region(parsed: ParsedImage, region: _Region, attribute: str | None) -> None:
    if not (shape := _read_shape(region.shape)):
        parsed.skip(str(region.shape.get("name")), region.place)
        return
    names = [UNNAMED_CLASS] if attribute is None else region.attributes.get(attribute, [])
    if len(names) != 1:
        message = f"a region has {len(names) or 'no'} values for its class, {attribute!r}"
        raise InvalidRecordError("missing-name", message)
    parsed.add(names[0], shape, region.place)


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
    if kind in _NO_OBJECT:
        return None
    if not kind:
        raise InvalidRecordError("missing-shape", "a region does not name its shape")
    raise InvalidRecordError("unknown-shape", f"VIA has no shape called {quoted(kind)}")


READER = Reader("VIA JSON or CSV", Rank.ORIGINAL, find_annotations, read_via, (".json", ".csv"))
