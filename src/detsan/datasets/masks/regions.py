"""Finds the boxes, RLE and blobs of an id map's regions, from runs along its columns."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detsan.targets.objects import Integers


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
        """Build one region per non-zero value."""
        height, width = id_map.shape
        used = np.flatnonzero(id_map.any(0))
        # A row of background under each column stops a run from continuing into the next.
        columns = np.zeros((len(used), height + 1), id_map.dtype)
        columns[:, :height] = id_map[:, used].T
        flat = columns.ravel()
        edges = np.flatnonzero(flat != np.roll(flat, 1))
        foreground = flat[edges[:-1]] != 0
        starts, ends = edges[:-1][foreground], edges[1:][foreground]
        values, region = np.unique(flat[starts].astype(np.int64), return_inverse=True)
        order = np.argsort(region, kind="stable")
        column, top = np.divmod(starts[order], height + 1)
        bottom = top + (ends - starts)[order]
        return cls((height, width), values, region[order], used[column], top, bottom)

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def areas(self) -> Integers:
        return np.bincount(self.region, self.bottom - self.top, len(self)).astype(np.int64)

    def box_xyxy(self, region: int) -> tuple[int, int, int, int]:
        """Return a region's box. Right and bottom are exclusive, so a 1-pixel mask has an area."""
        runs = self._runs_of(region)
        columns = self.column[runs]
        top, bottom = self.top[runs].min(), self.bottom[runs].max()
        return int(columns[0]), int(top), int(columns[-1]) + 1, int(bottom)

    def run_lengths(self, region: int) -> Integers:
        """Return a region as COCO's RLE counts."""
        runs, (height, width) = self._runs_of(region), self.size_hw
        offsets = self.column[runs] * height
        edges = np.column_stack([offsets + self.top[runs], offsets + self.bottom[runs]]).ravel()
        # In COCO, a run at the bottom of a column continues at the top of the next.
        distinct, times = np.unique(edges, return_counts=True)
        lengths: Integers = np.diff(distinct[times == 1], prepend=0, append=height * width)
        return lengths if lengths[-1] else lengths[:-1]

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

    def _runs_of(self, region: int) -> slice:
        return slice(*np.searchsorted(self.region, [region, region + 1]))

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
