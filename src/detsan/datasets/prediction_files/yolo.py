"""Reads a folder of YOLO text files, with one file of predictions per image.

After the class, Ultralytics writes a box, a polygon, a rotated box's corners, or a box and its
keypoints. Then may come the score, and then a track's id. Other tools put the score first. No row
says which it is, but all rows of a folder have one layout, which rules out most.
"""

from array import array
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from detsan.datasets import text
from detsan.datasets.folders import Listing, name_of
from detsan.datasets.formats.yolo.config import NAME_FILES, find_names
from detsan.datasets.formats.yolo.rows import read_numbers
from detsan.datasets.prediction_files.table import PredictedImage, PredictionFile, RowLayout
from detsan.detection.arrays import Flags, Floats, Integers
from detsan.detection.boxes import BoxConvention, from_xyxy, points_exceed_relative
from detsan.errors import DetsanError
from detsan.findings import counted

_BOX = 4  # values
_MAX_CORNER_ROW = 10  # values: four corners, a score and a track's id
_CLEARLY_BETTER = 0.1  # in the share of rows or keypoints that make sense
_ROWS_FOR_KEYPOINTS = 1000


@dataclass(frozen=True)
class Numbers:
    """The values after each row's class."""

    values: Floats  # of all rows, joined
    lengths: Integers  # (N,)

    @cached_property
    def starts(self) -> Integers:
        return np.asarray(self.lengths.cumsum() - self.lengths)

    def split_first(self) -> tuple[Floats, "Numbers"]:
        """Return each row's first value, and the rest. No row may be empty."""
        return self._split(self.starts, 1)

    def split_last(self, rows: Flags | None = None) -> tuple[Floats, "Numbers"]:
        """Return the last value of these rows or of all, and the rest. None may be empty."""
        rows = np.ones(len(self.lengths), bool) if rows is None else rows
        return self._split((self.starts + self.lengths - 1)[rows], rows)

    def _split(self, places: Integers, taken: Flags | int) -> tuple[Floats, "Numbers"]:
        return self.values[places], Numbers(np.delete(self.values, places), self.lengths - taken)


_Parts = tuple[Numbers, Floats | None, str]  # the shapes, the scores, and the columns' names


def possible_layouts(numbers: Numbers) -> list[RowLayout]:
    """Return the layouts that fit every row, with the most likely first. There may be none."""
    if not len(numbers.lengths):
        return [RowLayout(np.zeros((0, 4)), np.zeros(0))]
    with np.errstate(all="ignore"):
        splits = list(_without_track_and_score(numbers))
        outlines = [
            RowLayout(_boxes_around(shape), scores, f"{_name_outline(shape)}{tail}")
            for shape, scores, tail in splits
            if _is_outline(shape)
        ]
        poses = _poses(splits)
        outlines = _with_score_first(outlines, numbers)
    # Polygons differ in length, except for the four corners of rotated boxes.
    layouts = poses + outlines if numbers.lengths.min() > _MAX_CORNER_ROW else outlines + poses
    return sorted(layouts, key=lambda each: each.scores is None and _ends_in_percents(numbers))


def _ends_in_percents(numbers: Numbers) -> bool:
    """Whether the last values look like scores in percent. Track ids would start near 1."""
    lasts = numbers.values[numbers.starts + numbers.lengths - 1]
    return bool(((lasts >= 10) & (lasts <= 100)).all())


def _without_track_and_score(numbers: Numbers) -> Iterator[_Parts]:
    """Yield each way of taking a track's id and a score from the end of the rows."""
    lengths = numbers.lengths
    # A frame in which nothing is tracked yet has no ids, so its rows are one value shorter.
    for has_id in (lengths % 2 == 0, lengths % 2 == 1):
        if not has_id.any() or not lengths[has_id].all():
            continue
        ids, rest = numbers.split_last(has_id)
        if ((ids >= 0) & (ids % 1 == 0)).all() and not points_exceed_relative(rest.values).any():
            for shape, scores, tail in _without_score(rest):
                if scores is not None or ids.max() > 1 or not has_id.all():  # else: a score of 1
                    yield shape, scores, f"{tail}, track id"
    yield from _without_score(numbers)


def _without_score(numbers: Numbers) -> Iterator[_Parts]:
    if numbers.lengths.all():
        scores, shape = numbers.split_last()
        yield shape, scores, ", score"
    yield numbers, None, ""


def _is_outline(shape: Numbers) -> bool:
    """Whether each row is a box or a polygon. For an empty mask, YOLOv5 writes no points."""
    lengths = shape.lengths
    return not (lengths % 2).any() and bool(lengths.min() >= _BOX or lengths.max() > _BOX)


def _name_outline(shape: Numbers) -> str:
    lengths = shape.lengths
    return "box" if (lengths == _BOX).all() else "corners" if (lengths == 8).all() else "polygon"


def _boxes_around(shape: Numbers) -> Floats:
    """Return the cxcywh box of each row, which is a box already or else a list of points."""
    is_box, has_points = shape.lengths == _BOX, shape.lengths > 0
    if is_box.all():
        return shape.values.reshape(-1, _BOX)
    points, firsts = shape.values.reshape(-1, 2), shape.starts[has_points] // 2
    corners = [extreme.reduceat(points, firsts) for extreme in (np.minimum, np.maximum)]
    boxes = np.zeros((len(is_box), _BOX))
    boxes[has_points] = from_xyxy(np.hstack(corners), "cxcywh")
    boxes[is_box] = shape.values[shape.starts[is_box, None] + np.arange(_BOX)]
    return boxes


def _poses(splits: list[_Parts]) -> list[RowLayout]:
    """Return the layouts with keypoints under which most keypoints lie in their boxes."""
    found = []
    for shape, scores, tail in splits:
        if (width := int(shape.lengths[0])) <= _BOX or (shape.lengths != width).any():
            continue
        table = shape.values.reshape(-1, width)
        head = table[:_ROWS_FOR_KEYPOINTS]
        for size in (3, 2):  # x and y, with or without a visibility
            count, spare = divmod(width - _BOX, size)
            if not spare:
                points = head[:, _BOX:].reshape(len(head), count, size)[..., :2]
                layout = RowLayout(table[:, :_BOX].copy(), scores, f"box, keypoints{tail}")
                if not points_exceed_relative(points).any():
                    found.append((_share_in_box(points, head[:, None, :_BOX]), layout))
    found.sort(key=lambda each: -each[0])
    return [layout for share, layout in found if share > found[0][0] - _CLEARLY_BETTER]


def _share_in_box(points: Floats, boxes: Floats) -> float:
    """Return the share of keypoints in or near their box. Hidden ones are written as 0, 0."""
    is_near = (np.abs(points - boxes[..., :2]) <= 0.75 * boxes[..., 2:]).all(-1)
    return float((is_near | (points == 0).all(-1)).mean())


def _with_score_first(outlines: list[RowLayout], numbers: Numbers) -> list[RowLayout]:
    """Add the layout with the score before the shape, unless it clearly makes less sense."""
    if not (outlines and (numbers.lengths % 2).all()):
        return outlines
    scores, shape = numbers.split_first()
    first = RowLayout(_boxes_around(shape), scores, f"score, {_name_outline(shape)}")
    *others, last = outlines
    if (gain := _sense(first) - _sense(last)) > _CLEARLY_BETTER:
        return [*others, first, last]
    return outlines if gain < -_CLEARLY_BETTER else [*outlines, first]


def _sense(layout: RowLayout) -> float:
    """Return the share of boxes inside their image, plus the share of scores from 0 to 1."""
    assert layout.scores is not None
    is_inside = (np.abs(layout.boxes[:, :2] - 0.5) + layout.boxes[:, 2:] / 2 <= 0.51).all(1)
    return float(is_inside.mean() + ((layout.scores >= 0) & (layout.scores <= 1)).mean())


def read_yolo(folder: Path) -> PredictionFile:
    texts = Listing(folder).with_suffix(".txt")
    name_files = [file for file in texts if name_of(file).lower() in NAME_FILES]
    files = [file for file in texts if name_of(file).lower() not in NAME_FILES]
    if not files:
        raise DetsanError(f"{folder} holds no predictions.json, and no YOLO .txt files")
    images, labels, lengths, values = [], array("q"), array("q"), array("d")
    for file in files:
        first = len(labels)
        for number, line in text.numbered_lines(text.read_text(folder / file)):
            try:
                label, row = read_numbers(line)
            except text.InvalidRecordError as error:
                raise DetsanError(f"{folder / file}:{number}: {error}") from error
            labels.append(label)
            lengths.append(len(row))
            values.fromlist(row)
        images.append(PredictedImage(None, file, range(first, len(labels))))
    numbers = Numbers(np.asarray(values), np.asarray(lengths))
    if not (layouts := possible_layouts(numbers)):
        raise _no_layout(folder, images, numbers.lengths)
    return PredictionFile(
        folder,
        BoxConvention("cxcywh", relative=True),
        images,
        np.asarray(labels),
        layouts,
        find_names(Listing(folder, name_files)),
    )


def _no_layout(folder: Path, images: list[PredictedImage], lengths: Integers) -> DetsanError:
    """Return an error that names the first row that is too short, or unlike most others."""

    def describe(row: int) -> str:
        image = images[bisect_right([each.rows[-1] for each in images], row - 1)]
        path = folder / image.name
        line, _ = text.numbered_lines(text.read_text(path))[row - image.rows[0]]
        return f"{path}:{line}: a row has {counted(int(lengths[row]) + 1, 'value')}"

    images = [image for image in images if image.rows]
    if (lengths < 4).any():
        needed = "a prediction has 6: class, x, y, width, height and score"
        return DetsanError(f"{describe(int((lengths < 4).argmax()))}, but {needed}")
    usual = int(np.bincount(lengths).argmax())
    return DetsanError(
        f"{describe(int(((lengths - usual) % 2).argmax()))}, but other rows have {usual + 1:,}. "
        "Either every row has a score, or none has"
    )
