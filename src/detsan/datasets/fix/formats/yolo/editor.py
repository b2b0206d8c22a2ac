"""The editor for YOLO datasets."""

import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from detsan.datasets.fix.edits import Edit, Fix, Move, Splice
from detsan.datasets.fix.formats.editor import Editor, image_of
from detsan.datasets.fix.formats.yolo.config import fix_config_paths
from detsan.datasets.fix.formats.yolo.keypoints import in_relative_units, without_refused
from detsan.datasets.fix.formats.yolo.rows import (
    DIGITS,
    corrected_row,
    format_number,
    with_numbers,
    with_words,
    words_of,
)
from detsan.datasets.fix.formats.yolo.settings import correct_setting
from detsan.datasets.fix.geometry import clip_polygon
from detsan.datasets.fix.skeleton import Skeleton
from detsan.datasets.formats.yolo.keypoints import Shape, are_in_pixels, with_visibility
from detsan.datasets.formats.yolo.rows import read_numbers
from detsan.datasets.formats.yolo.ultralytics import label_path
from detsan.datasets.images.orientation import annotated_size
from detsan.datasets.pixels import DEFAULT_CONVERSION, UnreadableImageError
from detsan.datasets.text import numbered_lines
from detsan.detection.targets.objects import Floats, to_xyxy
from detsan.findings import Finding, Location

_WORDS_WITH_A_SCORE = 6
_COMMENT = re.compile(r"^[ \t]*#.*\n?|(?<![ \t])[ \t]*#[^\r\n]*", re.MULTILINE)


class YoloEditor(Editor):
    def text_files(self) -> list[str]:
        config = filter(None, [self.inventory.config_file])
        return [*config, *self.inventory.class_files, *super().text_files()]

    def fix_paths(self) -> Iterator[Fix]:
        yield from fix_config_paths(self.copy, self.dataset, self.inventory)
        yield from super().fix_paths()

    def fix_record(self, finding: Finding) -> Iterator[Fix]:
        yield from super().fix_record(finding)
        place = finding.location and self.copy.relative(finding.location)
        if not place or place.file not in self.copy.files:
            return
        image = image_of(finding)
        if finding.rule == "annotation-syntax" and place.line and image is not None:
            yield from self._fix_row(finding, place, self._row_at(place.file, place.line), image)
        for action, edits in self._for_ultralytics(finding, place.file, image):
            safe = finding.certainty == "proven"
            one = image if len(finding.samples) == 1 else None
            yield Fix(finding.rule, action, finding.message, place, edits, one, safe=safe)

    def _fix_row(self, finding: Finding, place: Location, row: Splice, image: int) -> Iterator[Fix]:
        assert place.line is not None
        about = (finding.message, place)
        classes = dict(zip(self.dataset.class_names, self.dataset.category_ids, strict=True))
        if correction := corrected_row(row.text, classes):
            yield Fix(
                finding.rule, correction[0], *about, [replace(row, text=correction[1])], image
            )
        if len(words := words_of(row.text)) == _WORDS_WITH_A_SCORE:
            edits = [replace(row, text=with_numbers(row.text, words[1:-1]))]
            yield Fix(finding.rule, "drop a confidence score", *about, edits, image, safe=False)
        edits = [Splice(place.file, *self.copy.line_span(place.file, place.line))]
        action = "drop a record that cannot be read"
        yield Fix(finding.rule, action, *about, edits, image, drops=True, safe=False)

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
                header = DEFAULT_CONVERSION.header(self.dataset.image_path(image))
                size_hw = annotated_size(header.stored_hw, header.orientation, None)[0]
                edits = self._each_row(image, lambda row: in_relative_units(row, shape, size_hw))
                yield "convert keypoints from pixels to 0..1", edits
        elif rule.startswith("keypoint-") and shape and image is not None:
            edits = self._each_row(image, lambda row: without_refused(row, shape))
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
    def _keypoint_shape(self) -> Shape | None:
        return self.inventory.config.keypoint_shape if self.inventory.config else None

    def count_records(self, image: int) -> int:
        return len(numbered_lines(self.copy.text(self.annotation_file(image) or "")))

    def drop(self, row: int) -> list[Edit]:
        file = self.file_of(row)
        return [Splice(file, *self.copy.line_span(file, int(self.dataset.objects.line[row])))]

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
        left, top, right, bottom = to_xyxy(self.dataset.objects.boxes[[row]], "cxcywh")[0]
        corners = [[left, top], [right, top], [right, bottom], [left, bottom]]
        return self._with_points(row, np.array(corners))

    def skeletons(self) -> dict[int, Skeleton]:
        config = self.inventory.config
        if not (config and config.keypoints):
            return {}
        count = self._keypoint_shape[0] if self._keypoint_shape else 0
        names = map(config.keypoint_names, self.dataset.category_ids)
        return {
            label: Skeleton(count, tuple(own if len(own) == count else ()), None, config.flip_order)
            for label, own in enumerate(names)
        }

    def keypoints(self, row: int) -> Floats:
        shape, values = self._keypoint_shape, read_numbers(self._row(row).text)[1][4:]
        if not values:
            return super().keypoints(row)
        if not shape or len(values) != math.prod(shape):
            raise ValueError("they do not fit kpt_shape")
        if are_in_pixels(points := with_visibility(values, shape)):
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
        numbers = np.array(words_of(self._row(row).text)[1:], float)
        return numbers.reshape(-1, 2) if len(numbers) % 2 == 0 else np.zeros((0, 2))

    def _with_words(self, row: int, words: dict[int, str]) -> list[Edit]:
        written = self._row(row)
        return [replace(written, text=with_words(written.text, words))]

    def _with_points(self, row: int, points: Floats) -> list[Edit]:
        written, numbers = self._row(row), map(format_number, points.round(DIGITS).ravel().tolist())
        return [replace(written, text=with_numbers(written.text, numbers))] if len(points) else []
