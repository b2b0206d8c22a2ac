"""The editor for YOLO datasets. It corrects malformed rows whose meaning is clear."""

import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count

import numpy as np

from detsan.datasets.formats.editing.editor import Editor
from detsan.datasets.formats.editing.edits import (
    Edit,
    Fix,
    Move,
    Splice,
    drop_unreadable,
    fix_for,
    image_of,
)
from detsan.datasets.formats.yolo.config_editor import correct_setting, fix_config_paths
from detsan.datasets.formats.yolo.rows import (
    DIGITS,
    KeypointShape,
    are_in_pixels,
    are_refused,
    clip_polygon,
    format_number,
    read_numbers,
    unlabeled,
)
from detsan.datasets.formats.yolo.ultralytics import label_path
from detsan.datasets.keypoints import Skeleton, with_visibility
from detsan.datasets.pixels import DEFAULT_CONVERSION, UnreadableImageError
from detsan.datasets.segmentation import box_outline
from detsan.datasets.text import numbered_lines
from detsan.detection.arrays import Floats
from detsan.detection.boxes import to_xyxy
from detsan.findings import Finding, Location

_WORDS_WITH_A_SCORE = 6
_COMMENT = re.compile(r"^[ \t]*#.*\n?|(?<![ \t])[ \t]*#[^\r\n]*", re.MULTILINE)
_WORD = re.compile(r"\S+")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_THOUSANDS = re.compile(r"(?<![\d,])[1-9]\d{0,2},\d{3}(?!\d)")
_FIRST_WORD = 5  # after the class and the box


class YoloEditor(Editor):
    """Edits one label file per image, the lists of images, and the config."""

    def text_files(self) -> list[str]:
        config = filter(None, [self.inventory.config_file])
        return [*config, *self.inventory.class_files, *super().text_files()]

    def fix_paths(self) -> Iterator[Fix]:
        yield from fix_config_paths(self.copy, self.dataset, self.inventory)
        yield from super().fix_paths()

    def fix_record(self, finding: Finding, place: Location) -> Iterator[Fix]:
        yield from super().fix_record(finding, place)
        if place.file not in self.copy.files:
            return
        image = image_of(finding)
        if finding.rule == "annotation-syntax" and place.line and image is not None:
            yield from self._fix_row(finding, place, self._row_at(place.file, place.line))
            yield drop_unreadable(finding, place, self.copy.line_removal(place.file, place.line))
        for action, edits in self._for_ultralytics(finding, place.file, image):
            fix = fix_for(finding, place, action, edits, safe=finding.certainty == "proven")
            yield fix if len(finding.samples) == 1 else replace(fix, image=None)

    def _fix_row(self, finding: Finding, place: Location, row: Splice) -> Iterator[Fix]:
        classes = dict(zip(self.dataset.class_names, self.dataset.category_ids, strict=True))
        if correction := corrected_row(row.text, classes):
            yield fix_for(finding, place, correction[0], [replace(row, text=correction[1])])
        if len(words := _words_of(row.text)) == _WORDS_WITH_A_SCORE:
            edits = [replace(row, text=_with_numbers(row.text, words[1:-1]))]
            yield fix_for(finding, place, "drop a confidence score", edits, safe=False)

    def _for_ultralytics(
        self, finding: Finding, file: str, image: int | None
    ) -> Iterator[tuple[str, Sequence[Edit]]]:
        """Yield the action and the edits for something that only Ultralytics refuses."""
        rule, text, shape = finding.rule, self.copy.text(file), self._keypoint_shape
        if rule == "dataset-config" and (key := finding.evidence.get("key")):
            yield from correct_setting(file, text, finding.evidence["cause"], key, self.dataset)
        elif rule == "annotation-unreachable":
            yield "move label files", self._moves([s.index or 0 for s in finding.samples])
        elif rule == "annotation-comment":
            yield "remove comments", [Splice(file, *m.span()) for m in _COMMENT.finditer(text)]
        elif rule == "keypoint-units" and shape and image is not None:
            with suppress(UnreadableImageError):
                size_hw = DEFAULT_CONVERSION.header(self.dataset.image_path(image)).size_hw()
                edits = self._each_row(image, lambda row: _in_relative_units(row, shape, size_hw))
                yield "convert keypoints from pixels to 0..1", edits
        elif rule.startswith("keypoint-") and shape and image is not None:
            edits = self._each_row(image, lambda row: _without_refused(row, shape))
            yield "mark keypoints that are not in the image as unlabeled", edits

    def _moves(self, images: list[int]) -> list[Edit]:
        """Move label files to where Ultralytics looks, except those that several images share."""
        moves = {
            label_path(self.dataset.images.file[image]): file
            for image in images
            if (file := self.annotation_file(image)) and not self.shares_annotations(image)
        }
        free = (target for target in moves if not os.path.lexists(self.copy.root / target))
        return [Move(moves[target], target) for target in free if not os.path.isabs(target)]

    def _each_row(self, image: int, corrected: Callable[[str], str]) -> list[Edit]:
        rows = map(self._row, self.dataset.objects_of(image).tolist())
        return [replace(row, text=new) for row in rows if (new := corrected(row.text)) != row.text]

    @property
    def _keypoint_shape(self) -> KeypointShape | None:
        return self.inventory.config.keypoint_shape if self.inventory.config else None

    def count_records(self, image: int) -> int:
        return len(numbered_lines(self.copy.text(self.annotation_file(image) or "")))

    def drop(self, row: int) -> list[Edit]:
        return [self.copy.line_removal(self.file_of(row), int(self.dataset.objects.line[row]))]

    def set_box(self, row: int, box: Floats) -> list[Edit]:
        objects = self.dataset.objects
        if objects.has_mask[row]:  # its box is only the extent of its polygon
            return []
        changed = np.flatnonzero(box != objects.boxes[row]).tolist()
        return self._with_words(row, {1 + place: format_number(box[place]) for place in changed})

    def clip(self, row: int, box: Floats) -> list[Edit]:
        if not self.dataset.objects.has_mask[row]:
            return self.set_box(row, box)
        return self._with_points(row, clip_polygon(self._points(row)))

    def scale(self, row: int, factor_xy: Floats) -> list[Edit]:
        if self.inventory.config and self.inventory.config.keypoints:
            return super().scale(row, factor_xy)  # the keypoints' units are judged separately
        return self._with_points(row, self._points(row) * factor_xy)

    def set_class(self, row: int, label: int) -> list[Edit]:
        return self._with_words(row, {0: str(self.dataset.category_ids[label])})

    def box_to_polygon(self, row: int) -> list[Edit]:
        outline = box_outline(to_xyxy(self.dataset.objects.boxes[row], "cxcywh"))
        return self._with_points(row, np.reshape(outline, (-1, 2)))

    def skeletons(self) -> dict[int, Skeleton]:
        config = self.inventory.config
        if not (config and config.keypoints):
            return {}
        count = self._keypoint_shape[0] if self._keypoint_shape else 0
        of_classes = map(config.keypoint_names, self.dataset.category_ids)
        return {
            label: Skeleton(
                count, tuple(names if len(names) == count else ()), None, config.flip_order
            )
            for label, names in enumerate(of_classes)
        }

    def keypoints(self, row: int) -> Floats:
        shape, values = self._keypoint_shape, read_numbers(self._row(row).text)[1][4:]
        if not values:
            return super().keypoints(row)
        if not shape or len(values) != math.prod(shape):
            raise ValueError("they do not fit kpt_shape")
        if are_in_pixels(points := with_visibility(np.reshape(values, shape))):
            raise ValueError("they seem to be in pixels; --unsafe-fixes may keep them")
        return points

    def _row_at(self, file: str, line: int) -> Splice:
        """Return the row on this line, without the whitespace around it."""
        start, end = self.copy.line_span(file, line)
        written = self.copy.text(file)[start:end]
        start += len(written) - len(written.lstrip())
        return Splice(file, start, start + len(written.strip()), written.strip())

    def _row(self, row: int) -> Splice:
        return self._row_at(self.file_of(row), int(self.dataset.objects.line[row]))

    def _points(self, row: int) -> Floats:
        numbers = np.array(_words_of(self._row(row).text)[1:], float)
        return numbers.reshape(-1, 2) if len(numbers) % 2 == 0 else np.zeros((0, 2))

    def _with_words(self, row: int, words: dict[int, str]) -> list[Edit]:
        written = self._row(row)
        return [replace(written, text=_with_words(written.text, words))]

    def _with_points(self, row: int, points: Floats) -> list[Edit]:
        written, numbers = self._row(row), map(format_number, points.round(DIGITS).ravel().tolist())
        return [replace(written, text=_with_numbers(written.text, numbers))] if len(points) else []


def _words_of(row: str) -> list[str]:
    return row.partition("#")[0].split()


def _with_words(row: str, words: Mapping[int, str]) -> str:
    """Replace some words of a row, keeping its spacing and comment."""
    places = count()
    return _WORD.sub(lambda word: words.get(next(places), word[0]), row)


def _with_numbers(row: str, numbers: Iterable[str]) -> str:
    """Replace a row's numbers, keeping its class and comment."""
    content, mark, comment = row.partition("#")
    return " ".join([content.split()[0], *numbers, *([mark + comment] if mark else [])])


def corrected_row(row: str, classes: Mapping[str, int]) -> tuple[str, str] | None:
    """Return the action and corrected text for an unreadable row, or None if it is ambiguous."""
    content, mark, comment = row.partition("#")
    for action, corrected in _corrections(content.strip(), classes):
        if corrected != content.strip() and _is_row(corrected.split()):
            return action, f"{corrected} {mark}{comment}".rstrip()
    return None


def _corrections(content: str, classes: Mapping[str, int]) -> Iterator[tuple[str, str]]:
    if "." not in content and not _THOUSANDS.search(content):
        yield "correct decimal commas", re.sub(r"(?<=\d),(?=\d)", ".", content)
    separator = ";" if ";" in content else ","
    fields = [field.strip() for field in content.rstrip(separator).split(separator)]
    # With no decimal point, 0,0,5,0,5,0,2,0,2 could be a box or a polygon.
    certain = separator == ";" or "." in content or len(fields) == 5
    if certain and not any(" " in field for field in fields):
        yield "separate values with spaces", " ".join(fields).replace(",", ".")
    name, *numbers = content.rsplit(maxsplit=4)
    if name in classes:
        yield "replace a class name with its number", " ".join([str(classes[name]), *numbers])


def _is_row(words: list[str]) -> bool:
    shaped = len(words) >= 5 and len(words) % 2 == 1
    return shaped and all(map(_NUMBER.fullmatch, words)) and float(words[0]).is_integer()


def _without_refused(row: str, shape: KeypointShape) -> str:
    """Mark the keypoints that are not in the image as unlabeled. Rows in pixels are unchanged."""
    values = read_numbers(row)[1][4:]
    if len(values) != math.prod(shape) or are_in_pixels(with_visibility(np.reshape(values, shape))):
        return row
    words = {
        _FIRST_WORD + number * shape[1] + place: str(value)
        for number in np.flatnonzero(are_refused(np.reshape(values, shape))).tolist()
        for place, value in enumerate(unlabeled(shape))
    }
    return _with_words(row, words)


def _in_relative_units(row: str, shape: KeypointShape, size_hw: tuple[int, int]) -> str:
    """Convert keypoints from pixels to 0..1, if they then lie around their box."""
    numbers = read_numbers(row)[1]
    center, size, values = numbers[:2], numbers[2:4], numbers[4:]
    if len(values) != math.prod(shape):
        return row
    points = with_visibility(np.reshape(values, shape))
    labeled = np.flatnonzero(points[:, 2])
    relative = points[labeled, :2] / size_hw[::-1]
    if not are_in_pixels(points) or not (np.abs(np.median(relative, 0) - center) <= size).all():
        return row
    words = {
        _FIRST_WORD + number * shape[1] + axis: format_number(value)
        for number, point in zip(labeled.tolist(), relative.tolist(), strict=True)
        for axis, value in enumerate(point)
    }
    return _with_words(row, words)
