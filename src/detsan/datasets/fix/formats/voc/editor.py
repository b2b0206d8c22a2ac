"""The editor for Pascal VOC datasets."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

from detsan.datasets.fix.edits import Edit, Fix, Removal
from detsan.datasets.fix.formats.editor import Editor, image_of, rounded
from detsan.datasets.fix.formats.paths import path_fix
from detsan.datasets.fix.formats.voc.xml_text import XmlText
from detsan.datasets.folders import folder_of, name_of, stem_of
from detsan.datasets.formats.voc.document import CORNERS
from detsan.datasets.xml_tree import Element
from detsan.detection.targets.objects import Floats, Integers
from detsan.findings import Finding, Location

# "1,024" may use a thousands separator, but "0,125" and "1024,500" cannot.
_DECIMAL_COMMA = re.compile(r"(?!-?[1-9]\d{0,2},\d{3}$)-?\d+,\d+")


class VocEditor(Editor):
    def fix_paths(self) -> Iterator[Fix]:
        yield from super().fix_paths()
        for image, image_file in enumerate(self.dataset.images.file):
            if (file := self.annotation_file(image)) and image_file in self.copy.files:
                yield from self._fix_filename(self._xml(file), image)

    def fix_record(self, finding: Finding) -> Iterator[Fix]:
        yield from super().fix_record(finding)
        image = image_of(finding)
        if finding.rule != "annotation-syntax" or image is None or not finding.location:
            return
        place = self.copy.relative(finding.location)
        xml, rows = self._xml(place.file), self.dataset.objects_of(image)
        if not (place.line and xml.root.children):
            return
        read = set(self.dataset.objects.position[rows].tolist())
        for position, entry in enumerate(xml.root.walk("object")):
            if position not in read and entry.line == place.line:
                about = (finding.message, place)
                points = _with_decimal_points(xml, entry)
                yield Fix(finding.rule, "correct decimal commas", *about, points, image)
                action, edits = "drop a record that cannot be read", [xml.delete(entry)]
                yield Fix(finding.rule, action, *about, edits, image, drops=True, safe=False)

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

    def _xml(self, file: str) -> XmlText:
        return XmlText(file, self.copy.text(file))

    def _object(self, row: int) -> tuple[XmlText, Element | None]:
        xml = self._xml(self.file_of(row))
        entries = dict(enumerate(xml.root.walk("object")))
        return xml, entries.get(int(self.dataset.objects.position[row]))

    def _fix_filename(self, xml: XmlText, image: int) -> Iterator[Fix]:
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


def _with_decimal_points(xml: XmlText, entry: Element) -> list[Edit]:
    return [
        xml.set(corner, corner.value().replace(",", "."))
        for tag in CORNERS
        if (corner := entry.find("bndbox", tag)) and _DECIMAL_COMMA.fullmatch(corner.value())
    ]
