"""The editor for YOLO datasets."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from detsan.datasets.text import numbered_lines
from detsan.findings import Finding
from detsan.fixes.edits import Edit, Fix, Splice
from detsan.fixes.formats.editor import Editor, image_of
from detsan.fixes.formats.yolo.config import fix_config_paths
from detsan.fixes.formats.yolo.rows import (
    DIGITS,
    corrected_row,
    format_number,
    with_numbers,
    with_words,
    words_of,
)
from detsan.fixes.geometry import clip_polygon
from detsan.targets.objects import Floats, to_xyxy

_WORDS_WITH_A_SCORE = 6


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
        if finding.rule != "annotation-syntax" or not (place and place.line and finding.samples):
            return
        if place.file not in self.copy.files:
            return
        row, image = self._row_at(place.file, place.line), image_of(finding)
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
            return []
        return self._with_points(row, self._points(row) * factor_xy)

    def set_class(self, row: int, label: int) -> list[Edit]:
        return self._with_words(row, {0: str(self.dataset.category_ids[label])})

    def box_to_polygon(self, row: int) -> list[Edit]:
        left, top, right, bottom = to_xyxy(self.dataset.objects.boxes[[row]], "cxcywh")[0]
        corners = [[left, top], [right, top], [right, bottom], [left, bottom]]
        return self._with_points(row, np.array(corners))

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
