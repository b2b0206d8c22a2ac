"""Box formats and units, and the IoU of boxes. Boxes are arrays of shape (..., 4)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from detsan.detection.arrays import Flags, Floats, Integers

BoxFormat = Literal["xyxy", "xywh", "cxcywh"]
BOX_FORMATS: tuple[BoxFormat, ...] = get_args(BoxFormat)
FORMAT_NAMES = {"xyxy": "x1, y1, x2, y2", "xywh": "x, y, w, h", "cxcywh": "cx, cy, w, h"}

# How far past 1 a relative coordinate may go: by rounding, after a crop, and as a point that is not
# clipped to its image, such as a keypoint or a corner of a rotated box.
_MAX_ROUNDED, _MAX_RELATIVE, _MAX_UNCLIPPED = 1.05, 1.5, 2
_PAIRS_AT_ONCE = 2**13  # comparing this many is cheaper than splitting them again
_ROUNDING = 1e-9


@dataclass(frozen=True)
class BoxConvention:
    format: BoxFormat = "xyxy"
    relative: bool = False  # 0..1 of the image, not pixels

    @property
    def units(self) -> str:
        return "0..1" if self.relative else "pixels"

    def __str__(self) -> str:
        return f"{FORMAT_NAMES[self.format]} in {self.units}"


def to_xyxy(boxes: Floats, box_format: BoxFormat) -> Floats:
    if box_format == "xyxy":
        return boxes
    point, size = boxes[..., :2], boxes[..., 2:]
    near = point if box_format == "xywh" else point - size / 2
    return np.concatenate([near, near + size], axis=-1)


def from_xyxy(corners: Floats, box_format: BoxFormat) -> Floats:
    if box_format == "xyxy":
        return corners
    near, size = corners[..., :2], box_sizes(corners)
    return np.concatenate([near if box_format == "xywh" else near + size / 2, size], axis=-1)


def box_sizes(corners: Floats) -> Floats:
    """Return the (..., 2) widths and heights of xyxy boxes. They are negative if inverted."""
    return corners[..., 2:] - corners[..., :2]


def box_centers(corners: Floats) -> Floats:
    """Return the (..., 2) centers of xyxy boxes."""
    return (corners[..., :2] + corners[..., 2:]) / 2


def exceeds_relative(coordinates: ArrayLike) -> Flags:
    """Return which coordinates are too large to be in 0..1. It is False for NaN."""
    return np.asarray(np.abs(coordinates) > _MAX_RELATIVE)


def points_exceed_relative(coordinates: ArrayLike) -> Flags:
    """Return which coordinates of keypoints or polygons are too large to be in 0..1."""
    return np.asarray(np.greater(coordinates, _MAX_UNCLIPPED))


def are_surely_relative(boxes: NDArray[Any]) -> Flags:
    """Return which boxes lie wholly in 0..1. Only these may be called wrong among pixels."""
    return np.asarray((np.abs(boxes) <= _MAX_ROUNDED).all(-1))


def are_pixels(boxes: NDArray[Any]) -> Flags:
    """Return which boxes cannot be in 0..1. One stray value is a bad box, and no other unit."""
    return np.asarray(points_exceed_relative(np.abs(boxes)).sum(-1) >= 3)


def are_relative(boxes: NDArray[Any]) -> Flags:
    """Return which boxes are in 0..1, but for one stray value at most."""
    return np.asarray((exceeds_relative(boxes) | np.isnan(boxes)).sum(-1) <= 1)


def is_placeholder(boxes: NDArray[Any]) -> Flags:
    """Return which boxes are like (0, 0, 1, 1), which scripts give to an image without objects."""
    return np.asarray(((boxes == 0) | (np.abs(boxes) == 1)).all(-1))


def iou(first: Floats, second: Floats, is_crowd: Flags | bool = False) -> Floats:
    """Return the IoU of xyxy boxes, with broadcasting. It is 0 for an empty or non-finite box.

    Where `second` is a crowd, it is the share of `first` that lies inside it, as in COCO.
    """
    (x1, y1, x2, y2), (u1, v1, u2, v2) = (
        [boxes[..., n] for n in range(4)] for boxes in (first, second)
    )
    with np.errstate(all="ignore"):
        width = np.minimum(x2, u2) - np.maximum(x1, u1)
        height = np.minimum(y2, v2) - np.maximum(y1, v1)
        shared, area = width * height, (x2 - x1) * (y2 - y1)
        whole = np.where(is_crowd, area, area + (u2 - u1) * (v2 - v1) - shared)
        return np.where((width > 0) & (height > 0) & (whole > 0), shared / whole, 0)


def overlapping_pairs(
    first: Floats, second: Floats, min_iou: float, is_crowd: Flags | None = None
) -> Iterator[tuple[Integers, Integers, Floats]]:
    """Yield the rows in `first`, the rows in `second` and the IoU of the pairs that overlap.

    Boxes are xyxy, and `min_iou` is above 0. The pairs come in pieces, in no order. `second` is
    halved again and again, as in a k-d tree, so the time grows with the number of pairs found.
    """
    is_crowd = np.zeros(len(second), bool) if is_crowd is None else is_crowd
    pending = [(_valid_rows(first), _valid_rows(second))]
    while pending:
        rows, columns = pending.pop()
        if len(rows) * len(columns) <= _PAIRS_AT_ONCE or len(columns) == 1:
            overlap = iou(first[rows, None], second[columns], is_crowd[columns])
            row, column = np.nonzero(overlap >= min_iou)
            yield rows[row], columns[column], overlap[row, column]
            continue
        boxes = first[rows]
        for half in _halves(second, columns):
            highest = _highest_iou(boxes, second[half], bool(is_crowd[half].any()))
            pending.append((rows[highest >= min_iou - _ROUNDING], half))


def _valid_rows(boxes: Floats) -> Integers:
    return np.flatnonzero(np.isfinite(boxes).all(1) & (boxes[:, 2:] > boxes[:, :2]).all(1))


def _halves(boxes: Floats, rows: Integers) -> tuple[Integers, Integers]:
    """Split the rows at the median of the coordinate that varies most."""
    group, middle = boxes[rows], len(rows) // 2
    with np.errstate(all="ignore"):
        order = np.argpartition(group[:, np.ptp(group, axis=0).argmax()], middle)
    return rows[order[:middle]], rows[order[middle:]]


def _highest_iou(boxes: Floats, group: Floats, has_crowd: bool) -> Floats:
    """Return, for each box, an upper bound on its IoU with any box of the group."""
    (x1, y1, x2, y2), (u1, v1, u2, v2) = boxes.T, group.T
    with np.errstate(all="ignore"):
        widths, heights = u2 - u1, v2 - v1
        width = (np.minimum(x2, u2.max()) - np.maximum(x1, u1.min())).clip(0, widths.max())
        height = (np.minimum(y2, v2.max()) - np.maximum(y1, v1.min())).clip(0, heights.max())
        shared, smallest = width * height, 0 if has_crowd else (widths * heights).min()
        return np.asarray(shared / ((x2 - x1) * (y2 - y1) + np.maximum(smallest - shared, 0)))
