"""Measures many polygons at once. A dataset the size of COCO has 25 million vertices."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import chain
from operator import iadd

import msgspec
import numpy as np

from detsan.datasets.segmentation import Polygon
from detsan.detection.targets.objects import Flags, Floats, Integers

_FLAT_SHARE = 1e-9  # of the area of the polygon's box; less counts as no area
_PACKED_FLOAT = np.dtype([("tag", "u1"), ("value", ">f8")])


@dataclass(frozen=True)
class Polygons:
    """The polygons of several objects, concatenated."""

    numbers: Floats  # x, y, x, y, ...
    sizes: Integers  # (P,) how many numbers each polygon has
    owner: Integers  # (P,) its object, from 0

    @classmethod
    def of(cls, shapes: Sequence[list[Polygon]]) -> "Polygons":
        parts = list(chain.from_iterable(shapes))
        return cls(
            _as_array(reduce(iadd, parts, [])),
            np.fromiter(map(len, parts), np.int64, len(parts)),
            np.repeat(np.arange(len(shapes)), np.fromiter(map(len, shapes), np.int64)),
        )

    def only(self, kept: Flags) -> "Polygons":
        return Polygons(self.numbers[kept.repeat(self.sizes)], self.sizes[kept], self.owner[kept])

    def measure(self) -> tuple[Floats, Flags]:
        """Return each polygon's xyxy box, and whether it has an area. Each needs three points."""
        x, y, sizes = self.numbers[0::2], self.numbers[1::2], self.sizes // 2
        firsts = sizes.cumsum() - sizes
        edges = [end.reduceat(axis, firsts) for end in (np.minimum, np.maximum) for axis in (x, y)]
        least_area = _FLAT_SHARE * (edges[2] - edges[0]) * (edges[3] - edges[1])

        # Three vertices that are far apart nearly always decide it.
        has_area = (
            _triangles(x, y, firsts, firsts + sizes // 3, firsts + 2 * sizes // 3) > least_area
        )
        for n in np.flatnonzero(~has_area):
            # Unsigned, so that a figure of eight has an area too.
            fan = np.arange(firsts[n] + 1, firsts[n] + sizes[n])
            has_area[n] = _triangles(x, y, firsts[n], fan[:-1], fan[1:]).sum() > least_area[n]
        return np.column_stack(edges), has_area


def _triangles(x: Floats, y: Floats, a: Integers, b: Integers, c: Integers) -> Floats:
    """Return twice the area of each triangle."""
    return np.abs((x[b] - x[a]) * (y[c] - y[a]) - (y[b] - y[a]) * (x[c] - x[a]))


def _as_array(numbers: list[float]) -> Floats:
    """Convert floats through MessagePack, which is several times faster than `np.array`."""
    packed = msgspec.msgpack.encode(numbers)
    offset = len(packed) - len(numbers) * _PACKED_FLOAT.itemsize
    return np.frombuffer(packed, _PACKED_FLOAT, offset=offset)["value"].astype(float)
