"""The editor for Pascal VOC datasets. It edits the text, so comments and spacing are kept."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from xml.sax.saxutils import escape

from detsan.datasets.folders import folder_of, name_of, stem_of
from detsan.datasets.formats.editing.editor import Editor
from detsan.datasets.formats.editing.edits import (
    Edit,
    Fix,
    Removal,
    Splice,
    drop_unreadable,
    fix_for,
    image_of,
    path_fix,
    rounded,
)
from detsan.datasets.formats.reading.xml_tree import InvalidXmlError, XmlElement, parse_xml
from detsan.datasets.formats.voc.reader import CORNERS
from detsan.detection.arrays import Floats, Integers
from detsan.findings import Finding, Location

# "1,024" may use a thousands separator, but "0,125" and "1024,500" cannot.
_DECIMAL_COMMA = re.compile(r"(?!-?[1-9]\d{0,2},\d{3}$)-?\d+,\d+")


class _XmlText:
    """An XML file's text and its elements. `root` has no children if the XML is invalid."""

    def __init__(self, file: str, text: str) -> None:
        self.file, self._text, self._data = file, text, text.encode(errors="replace")
        try:
            self.root = parse_xml(text)
        except InvalidXmlError:
            self.root = XmlElement("")

    def set(self, element: XmlElement, value: object) -> Splice:
        """Replace an element's value, keeping the whitespace around it."""
        start, inner_start, inner_end, end = self._offsets(element)
        inner, written = self._text[inner_start:inner_end], escape(str(value))
        if inner.strip():
            written = inner.replace(inner.strip(), written, 1)
        opening = f"<{element.tag}>" if end == inner_start else self._text[start:inner_start]
        return Splice(self.file, start, end, f"{opening}{written}</{element.tag}>")

    def delete(self, element: XmlElement) -> Splice:
        """Remove an element, and its lines too if nothing else is on them."""
        start, _, _, end = self._offsets(element)
        line_start, line_end = self._text.rfind("\n", 0, start) + 1, self._text.find("\n", end) + 1
        around = self._text[line_start:start] + self._text[end:line_end]
        if line_end and not around.strip():
            return Splice(self.file, line_start, line_end)
        return Splice(self.file, start, end)

    def _offsets(self, element: XmlElement) -> list[int]:
        """Return an element's four offsets in characters."""
        in_bytes = element.start, element.inner_start, element.inner_end, element.end
        return [len(self._data[:offset].decode()) for offset in in_bytes]


class VocEditor(Editor):
    """Edits one XML file per image, and the lists in ImageSets."""

    def fix_paths(self) -> Iterator[Fix]:
        yield from super().fix_paths()
        for image, image_file in enumerate(self.dataset.images.file):
            if (file := self.annotation_file(image)) and image_file in self.copy.files:
                yield from self._fix_filename(self._xml(file), image)

    def fix_record(self, finding: Finding, place: Location) -> Iterator[Fix]:
        yield from super().fix_record(finding, place)
        if finding.rule != "annotation-syntax" or (image := image_of(finding)) is None:
            return
        xml, read = self._xml(place.file), self.positions_read(image)
        for position, entry in enumerate(xml.root.walk("object")):
            if position not in read and entry.line == place.line:
                edits = _with_decimal_points(xml, entry)
                yield fix_for(finding, place, "correct decimal commas", edits)
                yield drop_unreadable(finding, place, xml.delete(entry))

    def leave_out(self, image: int) -> list[Edit]:
        file = self.dataset.images.file[image]
        masks = self._segmentations.get((folder_of(folder_of(file)), stem_of(file)), [])
        return [*super().leave_out(image), *map(Removal, masks)]

    def count_records(self, image: int) -> int:
        return len(list(self._xml(self.annotation_file(image) or "").root.walk("object")))

    def drop(self, row: int) -> list[Edit]:
        xml, entry = self._object(row)
        return [xml.delete(entry)] if entry else []

    def set_box(self, row: int, box: Floats) -> list[Edit]:
        xml, entry = self._object(row)
        values = zip(CORNERS, box, self.dataset.objects.boxes[row], strict=True)
        return [
            xml.set(corner, rounded(new))
            for tag, new, old in values
            if new != old and entry and (corner := entry.find("bndbox", tag))
        ]

    def scale(self, row: int, factor_xy: Floats) -> list[Edit]:
        # Most VOC loaders call int() on each coordinate.
        return self.set_box(
            row, (self.dataset.objects.boxes[row] * [*factor_xy, *factor_xy]).round()
        )

    def set_class(self, row: int, label: int) -> list[Edit]:
        xml, entry = self._object(row)
        name = entry and entry.find("name")
        return [xml.set(name, self.dataset.class_names[label])] if name else []

    def set_size(self, image: int, size_hw: Sequence[int] | Integers) -> list[Edit]:
        xml = self._xml(self.annotation_file(image) or "")
        sides = (xml.root.find("size", "height"), xml.root.find("size", "width"))
        return [xml.set(side, size) for side, size in zip(sides, size_hw, strict=True) if side]

    def _xml(self, file: str) -> _XmlText:
        return _XmlText(file, self.copy.text(file))

    def _object(self, row: int) -> tuple[_XmlText, XmlElement | None]:
        xml = self._xml(self.file_of(row))
        entries = dict(enumerate(xml.root.walk("object")))
        return xml, entries.get(int(self.dataset.objects.position[row]))

    def _fix_filename(self, xml: _XmlText, image: int) -> Iterator[Fix]:
        """Fix <filename>. It is outdated after images are renamed, and some loaders rely on it."""
        file, element = self.dataset.images.file[image], xml.root.find("filename")
        written = xml.root.value("filename")
        fits = any(f"/{path}".endswith(f"/{written}") for path in (file, stem_of(file)))
        if element and not fits and not self.shares_annotations(image):
            yield path_fix(Location(xml.file), written, xml.set(element, name_of(file)), image)

    @cached_property
    def _segmentations(self) -> dict[tuple[str, str], list[str]]:
        masks = defaultdict(list)
        for file in sorted(self.copy.files):
            if name_of(folder_of(file)).startswith("Segmentation"):
                masks[folder_of(folder_of(file)), stem_of(file)].append(file)
        return masks


def _with_decimal_points(xml: _XmlText, entry: XmlElement) -> list[Edit]:
    return [
        xml.set(corner, corner.value().replace(",", "."))
        for tag in CORNERS
        if (corner := entry.find("bndbox", tag)) and _DECIMAL_COMMA.fullmatch(corner.value())
    ]
