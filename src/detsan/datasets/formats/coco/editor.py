"""The editor for COCO datasets."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any
from unicodedata import normalize

import msgspec
import numpy as np

from detsan.datasets.formats.coco.file_editor import (
    CocoFile,
    Item,
    convert_string_ids,
    drop_dangling,
    location_of,
    renumber_annotations,
)
from detsan.datasets.formats.editing.editor import Editor
from detsan.datasets.formats.editing.edits import (
    CONVERSION,
    Edit,
    Fix,
    Removal,
    drop_unreadable,
    fix_for,
    image_of,
    rounded,
)
from detsan.datasets.keypoints import Skeleton, with_visibility
from detsan.datasets.segmentation import Rle, area_of, extent_of, is_drawable, parse
from detsan.datasets.table import Field
from detsan.detection.arrays import Flags, Floats, Integers
from detsan.detection.boxes import from_xyxy, points_exceed_relative
from detsan.findings import Finding, Location

_COMPUTABLE = {"bbox": Field.BBOX, "area": Field.AREA, "iscrowd": Field.ISCROWD}


class CocoEditor(Editor):
    """Edits COCO files, each of which holds many images."""

    def fix_paths(self) -> Iterator[Fix]:
        for file in self.dataset.sources:
            yield from self._document(file).fix_paths()

    def complete(self) -> Iterator[Fix]:
        reason = "pycocotools 2.0.9 and 2.0.10 cannot load results for a file without it"
        for file in self.dataset.sources:
            edits = self._document(file).add_section("info", {})
            yield Fix(CONVERSION, "add an empty info section", reason, Location(file), edits)

    def fix_record(self, finding: Finding, place: Location) -> Iterator[Fix]:
        if finding.rule != "annotation-syntax" or (image := image_of(finding)) is None:
            return
        document, read = self._document(place.file), self.positions_read(image)
        for annotation in document.annotations_of(self.dataset.images.file[image]):
            if annotation.position in read or location_of(document, annotation) != place:
                continue
            if box := _box_of_mask(document.fields(annotation)):
                edits = document.update(annotation, {"bbox": box})
                yield fix_for(finding, place, "take a box from its mask", edits, safe=False)
            yield drop_unreadable(finding, place, document.delete(annotation))

    def fix_file(self, rule: str, file: str) -> Iterator[Fix]:
        if file not in self.dataset.sources:
            return
        document = self._document(file)
        if rule == "id-dangling":
            yield from drop_dangling(document)
        if rule == "annotation-missing":
            yield from self._fill_in(document)
        if rule == "id-unsafe":
            yield from convert_string_ids(document, "images", "image_id")
            yield from convert_string_ids(document, "categories", "category_id")
        yield from renumber_annotations(document, rule)

    def leave_out(self, image: int) -> list[Edit]:
        file = self.dataset.images.file[image]
        documents = self._documents_of(image)
        if any(document.shares_id(file) for document in documents):
            return []
        records: list[Edit] = [
            document.delete(item)
            for document in documents
            for item in (*document.entries_of(file), *document.annotations_of(file))
        ]
        return [*records, Removal(file)] if records and not self._has_versions[image] else records

    def count_records(self, image: int) -> int:
        document = self._document(self.annotation_file(image) or "")
        return len(document.annotations_of(self.dataset.images.file[image]))

    def drop(self, row: int) -> list[Edit]:
        document, annotation = self._annotation(row)
        return [document.delete(annotation)]

    def drop_bad_polygons(self, row: int) -> list[Edit]:
        polygons = self._fields(row).get("segmentation")
        if not (isinstance(polygons, list) and all(isinstance(p, list) for p in polygons)):
            return []
        kept = list(filter(is_drawable, polygons))
        return self._update(row, {"segmentation": kept}) if kept else []

    def set_box(self, row: int, box: Floats) -> list[Edit]:
        fields, old = self._fields(row), self.dataset.objects.boxes[row]
        written = fields.get("bbox") or [None] * 4
        numbers = zip(written, old, box, strict=True)
        values: dict[str, Any] = {
            "bbox": [w if n == o and isinstance(w, float) else rounded(n) for w, o, n in numbers]
        }
        # Update the area only if it was the box's area. Keep a mask's area, or an unknown one.
        area = fields.get("area")
        of_box = isinstance(area, int | float) and math.isclose(area, old[2] * old[3], rel_tol=0.01)
        if of_box and not self.dataset.objects.has_mask[row]:
            values["area"] = rounded(box[2] * box[3])
        return self._update(row, values)

    def scale(self, row: int, factor_xy: Floats) -> list[Edit]:
        fields, box = self._fields(row), self.dataset.objects.boxes[row]
        polygons = _shape(fields)
        if (
            fields.get("keypoints")
            or isinstance(polygons, Rle)
            or not all(map(is_drawable, polygons))
        ):
            return []
        values = fields | {"bbox": list(map(rounded, box * np.tile(factor_xy, 2)))}
        # A relative box may go with a polygon that is in pixels already.
        in_pixels = any(points_exceed_relative(polygon).any() for polygon in polygons)
        if polygons and (points_exceed_relative(box).any() or not in_pixels):
            scaled = (np.reshape(polygon, (-1, 2)) * factor_xy for polygon in polygons)
            values["segmentation"] = [list(map(rounded, points.ravel())) for points in scaled]
        values["area"] = _area(values, np.array(values["bbox"]))
        changed = ("bbox", "segmentation", "area")
        return self._update(row, {key: values[key] for key in changed if key in fields})

    def set_class(self, row: int, label: int) -> list[Edit]:
        """Set the class by name and then by id, since files may number classes differently."""
        document, name = self._document(self.file_of(row)), self.dataset.class_names[label]
        categories = document.items("categories")
        ids = [c.id for c in categories if str(document.fields(c).get("name", c.id)) == name]
        ids.sort(key=lambda id: id != self.dataset.category_ids[label])
        return self._update(row, {"category_id": ids[0]}) if ids else []

    def set_size(self, image: int, size_hw: Sequence[int] | Integers) -> list[Edit]:
        size = dict(zip(("height", "width"), map(int, size_hw), strict=True))
        # Only in this row's file. Another one then differs, and is fixed in the next round.
        document = self._document(self.annotation_file(image) or "")
        entries = document.entries_of(self.dataset.images.file[image])
        return [edit for entry in entries for edit in document.update(entry, size)]

    def skeletons(self) -> dict[int, Skeleton]:
        counts: dict[int, Counter[int]] = defaultdict(Counter)
        for source, file in enumerate(self.dataset.sources):
            if '"keypoints"' not in self.copy.text(file):
                continue
            for row in np.flatnonzero(self.dataset.objects.source == source).tolist():
                label = int(self.dataset.objects.label[row])
                try:
                    if (points := self.keypoints(row))[:, 2].any():
                        counts[label][len(points)] += 1
                except ValueError:
                    counts[label].setdefault(0, 0)
        return {
            label: self._skeleton(label, of_label.most_common(1)[0][0])
            for label, of_label in sorted(counts.items())
            if label >= 0
        }

    def keypoints(self, row: int) -> Floats:
        try:
            points = np.array(self._fields(row).get("keypoints") or [], float).reshape(-1, 3)
        except (TypeError, ValueError, OverflowError):
            raise ValueError("they are not a list of x, y and visibility") from None
        return with_visibility(points)

    def _skeleton(self, label: int, usual_count: int) -> Skeleton:
        """Return what the first category with this label's name and keypoints declares, if any."""
        for document in map(self._document, self.dataset.sources):
            for item in document.items("categories"):
                fields = document.fields(item)
                name = normalize("NFC", str(fields.get("name", item.id)))
                if name == self.dataset.class_names[label] and (names := fields.get("keypoints")):
                    names = tuple(map(str, names)) if isinstance(names, list) else ()
                    return Skeleton(len(names) or usual_count, names, fields.get("skeleton"))
        return Skeleton(usual_count)

    def _fill_in(self, document: CocoFile) -> Iterator[Fix]:
        objects = self.dataset.objects
        source = list(self.dataset.sources).index(document.file)
        for row in np.flatnonzero((objects.source == source) & (objects.lacks > 0)).tolist():
            annotation, box = self._annotation(row)[1], objects.boxes[row]
            fields = document.fields(annotation)
            missing = [
                key for key, field in _COMPUTABLE.items() if objects.lacks[row] & field.value
            ]
            if missing and np.isfinite(box).all():
                known = {"bbox": list(map(rounded, box)), "area": _area(fields, box), "iscrowd": 0}
                edits = document.update(annotation, {key: known[key] for key in missing})
                reason, image = f"it has no {' and no '.join(missing)}", int(objects.image[row])
                place = location_of(document, annotation)
                yield Fix("annotation-missing", "fill in a field", reason, place, edits, image, row)

    def _document(self, file: str) -> CocoFile:
        if file not in self._documents:
            self._documents[file] = CocoFile(file, self.copy, self.dataset)
        return self._documents[file]

    def _documents_of(self, image: int) -> list[CocoFile]:
        """Return the files whose records of an image, if they have any, this row stands for."""
        if self._has_versions[image]:
            return [self._document(self.annotation_file(image) or "")]
        return list(map(self._document, self.dataset.sources))

    @cached_property
    def _has_versions(self) -> Flags:
        first = self.dataset.images.first
        return np.bincount(first)[first] > 1

    @cached_property
    def _documents(self) -> dict[str, CocoFile]:
        return {}

    def _annotation(self, row: int) -> tuple[CocoFile, Item]:
        document = self._document(self.file_of(row))
        return document, document.items("annotations")[self.dataset.objects.position[row]]

    def _fields(self, row: int) -> dict[str, Any]:
        document, annotation = self._annotation(row)
        return document.fields(annotation)

    def _update(self, row: int, values: dict[str, Any]) -> list[Edit]:
        document, annotation = self._annotation(row)
        return document.update(annotation, values)


def _shape(fields: dict[str, Any]) -> list[list[float]] | Rle:
    """Return an annotation's mask, or an empty list if it has no readable one."""
    try:
        shape = parse(msgspec.json.encode(fields.get("segmentation") or []))
        if isinstance(shape, Rle):
            shape.runs()
            return shape
    except ValueError:
        return []
    return list(filter(None, shape))


def _area(fields: dict[str, Any], box: Floats) -> float:
    area = area_of(shape := _shape(fields))
    return rounded(area if area or isinstance(shape, Rle) else box[2] * box[3])


def _box_of_mask(fields: dict[str, Any]) -> list[float] | None:
    box = from_xyxy(np.array(extent_of(_shape(fields))), "xywh")
    return list(map(rounded, box)) if min(box[2:]) > 0 else None
