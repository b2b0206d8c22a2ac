"""Finds objects that are in a file twice, with numbers that were rounded differently."""

import numpy as np

from detsan.datasets import Dataset
from detsan.datasets.check.faults import Fault
from detsan.datasets.segmentation import parse
from detsan.detection.targets import Defect, Objects
from detsan.detection.targets.objects import Flags, Floats
from detsan.findings.wording import numbers

_MAX_PX = 0.5
_MAX_SHARE = 0.02  # of the box's shorter side, so that tiny neighbours are not twins
_UNKNOWN_SIDE = 1000.0  # for relative boxes in an image whose size was not read
_MAX_LAG = 16  # how far apart in sorted order twins are looked for


def find_rounded_twins(dataset: Dataset, size_hw: Floats, valid: Flags) -> Fault:
    """Report the later of two valid objects with one class and nearly the same box and mask."""
    table, twins = dataset.objects, set[int]()
    sides_hw = np.nan_to_num(size_hw, nan=_UNKNOWN_SIDE)
    corners = Objects(table.boxes, table.image, sides_hw, dataset.convention).pixels_xyxy
    # Twins are then neighbours, but for the rare box whose edges have the same weighted sum.
    key = table.image * 1e6 + corners @ (0.1, 0.2, 0.3, 0.4)
    order = np.flatnonzero(valid)
    order = order[np.argsort(key[order], kind="stable")]
    key = key[order]
    close = np.flatnonzero(np.diff(key) <= _MAX_PX)
    for lag in range(1, _MAX_LAG):
        close = close[close + lag < len(key)]
        close = close[key[close + lag] - key[close] <= _MAX_PX]
        ones, others = order[close], order[close + lag]
        shorter = (corners[ones, 2:] - corners[ones, :2]).min(1)
        tolerance = np.minimum(_MAX_PX, _MAX_SHARE * shorter)
        same = np.abs(corners[ones] - corners[others]).max(1) <= tolerance
        for column in (table.image, table.label, table.crowd):
            same &= column[ones] == column[others]
        pairs = zip(ones[same].tolist(), others[same].tolist(), strict=True)
        twins |= {max(pair) for pair in pairs if _masks_agree(dataset, sides_hw, *pair)}

    def describe(row: int) -> str:
        return f"box {numbers(table.boxes[row])} appears twice, but for rounding"

    return Fault(Defect("box-duplicate", np.array(sorted(twins), np.int64), describe), "objects")


def _masks_agree(dataset: Dataset, sides_hw: Floats, one: int, other: int) -> bool:
    """Two crossing objects may share a box, so their polygons must match point by point."""
    first, second = map(dataset.objects.segmentation.raw, (one, other))
    if first == second:
        return True
    scale = sides_hw[dataset.objects.image[one]].max() if dataset.convention.relative else 1
    try:
        a, b = (np.array(parse(mask), float) for mask in (first, second))
    except (TypeError, ValueError):  # RLE, no mask, or several polygons of different lengths
        return False
    return a.shape == b.shape and bool((np.abs(a - b) * scale <= _MAX_PX).all())
