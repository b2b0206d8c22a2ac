"""Measuring many polygons at once. A COCO-sized dataset has 25 million vertices."""

import struct
from collections.abc import Sequence
from functools import reduce
from operator import iadd

import numpy as np

from detsan.datasets.segmentation import Polygon
from detsan.targets.objects import Flags, Floats, Integers

_FLAT_SHARE = 1e-9  # of the area of the polygon's box


def measure(polygons: Sequence[Polygon], sizes: Integers) -> tuple[Floats, Flags]:
    """The xyxy box round each polygon, and whether it has an area. `sizes` counts vertices."""
    numbers: list[float] = reduce(iadd, polygons, [])
    # This unpacks Python's floats at twice the pace of any NumPy constructor.
    flat = np.frombuffer(struct.Struct(f"{len(numbers)}d").pack(*numbers))
    x, y, firsts = flat[0::2], flat[1::2], sizes.cumsum() - sizes
    edges = [end.reduceat(axis, firsts) for end in (np.minimum, np.maximum) for axis in (x, y)]
    least_area = _FLAT_SHARE * (edges[2] - edges[0]) * (edges[3] - edges[1])

    # Three vertices that are far apart nearly always settle it.
    solid = _triangles(x, y, firsts, firsts + sizes // 3, firsts + 2 * sizes // 3) > least_area
    for n in np.flatnonzero(~solid):
        # Unsigned, so that a figure of eight has an area too.
        fan = np.arange(firsts[n] + 1, firsts[n] + sizes[n])
        solid[n] = _triangles(x, y, firsts[n], fan[:-1], fan[1:]).sum() > least_area[n]
    return np.column_stack(edges), solid


def _triangles(x: Floats, y: Floats, a: Integers, b: Integers, c: Integers) -> Floats:
    """Twice the area of each."""
    return np.abs((x[b] - x[a]) * (y[c] - y[a]) - (y[b] - y[a]) * (x[c] - x[a]))
