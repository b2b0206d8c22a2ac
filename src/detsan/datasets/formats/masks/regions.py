"""Finds the boxes, RLE and blobs of an id map's regions, from runs along its columns."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detsan.datasets.images.limits import LimitError
from detsan.detection.targets.objects import Integers

# A file of a few kilobytes can hold millions of each. docs/check.md lists these limits.
MAX_OBJECTS = 500_000
MAX_RUNS = 10_000_000

_PIXELS_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Regions:
    """Runs of foreground, ordered by region, then by column, then by row."""

    size_hw: tuple[int, int]
    values: Integers  # (K,) each region's value in the map
    region: Integers  # (R,) each run's region
    column: Integers
    top: Integers
    bottom: Integers  # exclusive

    @classmethod
    def of(cls, id_map: NDArray[Any]) -> "Regions":
        """Build one region per non-zero value. Raises `LimitError`."""
        value, column, top, bottom = _find_runs(id_map)
        values, region = np.unique(value, return_inverse=True)
        order = np.argsort(region, kind="stable")
        height, width = id_map.shape
        return cls((height, width), values, region[order], column[order], top[order], bottom[order])

    def __post_init__(self) -> None:
        if len(self) > MAX_OBJECTS:
            raise LimitError(f"it exceeds the limit of {MAX_OBJECTS:,} values or blobs")

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def areas(self) -> Integers:
        return np.bincount(self.region, self.bottom - self.top, len(self)).astype(np.int64)

    def boxes_xyxy(self) -> Integers:
        """Return (K, 4) boxes. Right and bottom are exclusive, so a 1-pixel mask has an area."""
        firsts = np.searchsorted(self.region, np.arange(len(self)))
        near = [np.minimum.reduceat(edge, firsts) for edge in (self.column, self.top)]
        far = [np.maximum.reduceat(edge, firsts) for edge in (self.column + 1, self.bottom)]
        return np.column_stack([*near, *far])

    def run_lengths(self) -> Iterator[Integers]:
        """Yield each region as COCO's RLE counts."""
        height, width = self.size_hw
        starts, ends = (self.column * height + edge for edge in (self.top, self.bottom))
        # In COCO, a run at the bottom of a column continues at the top of the next.
        joins = np.flatnonzero((starts[1:] == ends[:-1]) & (np.diff(self.region) == 0))
        starts, region = np.delete(starts, joins + 1), np.delete(self.region, joins + 1)
        edges = np.column_stack([starts, np.delete(ends, joins)]).ravel()
        bounds = 2 * np.searchsorted(region, np.arange(len(self) + 1))
        lengths = np.diff(edges, prepend=0)
        lengths[bounds[:-1]] = edges[bounds[:-1]]
        rests = (height * width - edges[bounds[1:] - 1]).tolist()
        for (first, last), rest in zip(pairwise(bounds.tolist()), rests, strict=True):
            yield np.append(lengths[first:last], rest) if rest else lengths[first:last]

    @cached_property
    def blobs(self) -> "Regions":
        """The connected components of each region, with its value. Diagonal pixels connect."""
        firsts, blob = np.unique(self._first_connected_run(), return_inverse=True)
        order = np.argsort(blob, kind="stable")
        runs = (self.column[order], self.top[order], self.bottom[order])
        return Regions(self.size_hw, self.values[self.region[firsts]], blob[order], *runs)

    @cached_property
    def region_of_blob(self) -> Integers:
        return np.searchsorted(self.values, self.blobs.values)

    def _first_connected_run(self) -> Integers:
        """Run union-find on all touching pairs at once. Each round at least halves the trees."""
        left, right = self._touching_runs()
        root = np.arange(len(self.region))
        while (root[left] != root[right]).any():
            one, other = root[left], root[right]
            np.minimum.at(root, np.maximum(one, other), np.minimum(one, other))
            while (root != root[root]).any():
                root = root[root]
        return root

    def _touching_runs(self) -> tuple[Integers, Integers]:
        """Return the pairs of touching runs: same region, adjacent columns."""
        stride = self.size_hw[0] + 2
        offsets = (self.region * (self.size_hw[1] + 1) + self.column) * stride
        tops, bottoms = offsets + self.top, offsets + self.bottom
        first = np.searchsorted(bottoms, tops + stride)
        counts = np.searchsorted(tops, bottoms + stride, side="right") - first
        left = np.repeat(np.arange(len(counts)), counts)
        return left, np.arange(len(left)) + np.repeat(first - counts.cumsum() + counts, counts)


def _find_runs(id_map: NDArray[Any]) -> Integers:
    """Return the value, column, top and bottom of each run of foreground, as (4, R)."""
    height, used = len(id_map), np.flatnonzero(id_map.any(0))
    found, count, step = [np.zeros((4, 0), np.int64)], 0, _PIXELS_AT_ONCE // height + 1
    for block in np.split(used, range(step, len(used), step)):
        # A row of background under each column stops a run from continuing into the next.
        columns = np.zeros((len(block), height + 1), id_map.dtype)
        columns[:, :height] = id_map[:, block].T
        flat = columns.ravel()
        edges = np.flatnonzero(flat != np.roll(flat, 1))
        foreground = flat[edges[:-1]] != 0
        starts, ends = edges[:-1][foreground], edges[1:][foreground]
        if (count := count + len(starts)) > MAX_RUNS:
            raise LimitError(f"it exceeds the limit of {MAX_RUNS:,} vertical runs of one value")
        column, top = np.divmod(starts, height + 1)
        runs = flat[starts].astype(np.int64), block[column], top, top + ends - starts
        found.append(np.stack(runs))
    return np.hstack(found)
