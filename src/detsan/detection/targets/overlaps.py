"""The IoU of boxes, and finding the pairs that overlap without comparing all pairs."""

from collections.abc import Iterator

import numpy as np

from detsan.detection.targets.objects import Flags, Floats, Integers

_PAIRS_AT_ONCE = 2**13  # comparing this many is cheaper than splitting them again
_ROUNDING = 1e-9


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
        shared, own = width * height, (x2 - x1) * (y2 - y1)
        whole = np.where(is_crowd, own, own + (u2 - u1) * (v2 - v1) - shared)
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
    own, middle = boxes[rows], len(rows) // 2
    with np.errstate(all="ignore"):
        order = np.argpartition(own[:, np.ptp(own, axis=0).argmax()], middle)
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
