"""Brings VIA's kinds of file into one form: a list of regions for each image."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from detsan.datasets import spreadsheets, text
from detsan.datasets.builder import Builder
from detsan.datasets.formats.drawn import Place, Sheet
from detsan.datasets.formats.drawn.sheets import fields_of, items_of
from detsan.datasets.text import InvalidRecordError

_COLUMNS = ("filename", "regionshapeattributes", "regionattributes")


@dataclass(frozen=True)
class Region:
    place: Place
    shape: dict[str, Any]
    attributes: dict[str, list[str]]  # the values that were filled in; a checkbox may have several


@dataclass
class Entry:
    sheet: Sheet  # still without objects, since the attribute with the class is not yet known
    regions: list[Region] = field(default_factory=list)

    def add(self, place: Place, shape: Any, attributes: Any) -> None:
        written = fields_of(attributes or {}, "region_attributes")
        values = {name: found for name, value in written.items() if (found := _values(value))}
        self.regions.append(Region(place, fields_of(shape, "shape_attributes"), values))


def is_header(cells: list[str]) -> bool:
    return set(_COLUMNS) <= set(map(spreadsheets.column_key, cells))


def read_entries(builder: Builder, file: str) -> list[Entry]:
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


def _read_image(image: Any) -> Entry:
    entry = Entry(sheet := Sheet(""))
    with sheet.reading(None):
        if not isinstance(name := fields_of(image, "an image").get("filename"), str) or not name:
            raise InvalidRecordError("missing-file_name", "an image has no filename")
        sheet.image, regions = name, image.get("regions") or []
        regions = list(regions.values()) if isinstance(regions, dict) else regions  # VIA 1
        for position, region in enumerate(items_of(regions, '"regions"')):
            with sheet.reading(place := Place(position)):
                shape = fields_of(region, "a region").get("shape_attributes")
                entry.add(place, shape, region.get("region_attributes"))
    return entry


def _read_table(path: Path, content: str) -> list[Entry]:
    if not (start := spreadsheets.find_start(content, is_header)):
        raise text.UnreadableFileError(path, "is not a VIA file: it has no region_shape_attributes")
    (_, header), *rows = (
        row for row in spreadsheets.read_rows(path, content, start[0]) if row[0] >= start[1]
    )
    keys, entries = list(map(spreadsheets.column_key, header)), dict[str, Entry]()
    for position, (line, cells) in enumerate(rows):
        row = dict(zip(keys, cells, strict=False))
        name, shape, attributes = (row.get(column, "") for column in _COLUMNS)
        entry = entries.setdefault(name, Entry(Sheet(name)))
        with entry.sheet.reading(place := Place(position, line)):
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
