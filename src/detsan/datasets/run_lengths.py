"""Decodes and measures COCO's run-length encoding (RLE), many masks at a time.

pycocotools does not expose the run lengths, and does not validate them before it writes pixels.
"""

from collections.abc import Sequence
from itertools import chain

import msgspec
import numpy as np

from detsan.datasets.groups import positions_within, sums_within
from detsan.datasets.limits import MAX_MASK_RUNS, MAX_PIXELS
from detsan.detection.targets.objects import Floats, Integers


class Rle(msgspec.Struct, gc=False):
    """A mask as run lengths in column-major order. The first run is background."""

    size: tuple[int, int]
    counts: str | list[int]

    def runs(self) -> Integers:
        """Return the run lengths. Raises ValueError unless they cover the mask exactly."""
        return _runs_of([self])[0]


def extents_of(masks: Sequence[Rle]) -> Floats:
    """Return (N, 4) xyxy boxes around the masks, zero for empty ones. Raises like `Rle.runs`."""
    extents = np.zeros((len(masks), 4))
    for kind in (str, list):
        if rows := [row for row, mask in enumerate(masks) if isinstance(mask.counts, kind)]:
            extents[rows] = _extents([masks[row] for row in rows])
    return extents


def runs_from_rows(
    edges: Integers, patch: tuple[int, int, int], size_hw: tuple[int, int]
) -> Integers:
    """Return the runs of a mask that is given row by row, without drawing its pixels.

    `patch` is the left, top and width of the box that holds the mask. `edges` are the pixels of
    that box at which the mask starts and ends in turn. Raises ValueError for too many runs.
    """
    (left, top, patch_width), (height, width) = patch, size_hw
    _require_few(len(edges))
    # A column's run starts or ends at each pixel that differs from the one above it.
    starts, ends = _unpaired(np.r_[edges, edges + patch_width]).reshape(-1, 2).T
    _require_few(int((lengths := ends - starts).sum()))
    ys, xs = np.divmod(np.repeat(starts, lengths) + positions_within(lengths), patch_width)
    xs, ys = xs + left, (ys + top).clip(0, height)
    return _runs_between(_unpaired((xs * height + ys)[(xs >= 0) & (xs < width)]), height * width)


def union_of(masks: Sequence[Integers]) -> Integers:
    """Return the runs of the pixels that are in any of these runs, which are of one size."""
    edges = np.concatenate([runs.cumsum()[: len(runs) // 2 * 2] for runs in masks])
    order = np.argsort(edges, kind="stable")
    is_covered = np.where(order % 2, -1, 1).cumsum() > 0
    outer = edges[order][np.diff(is_covered, prepend=False)]
    return _runs_between(_unpaired(outer), int(masks[0].sum()))


def _require_few(runs: int) -> None:
    if runs > MAX_MASK_RUNS:
        raise ValueError(f"it has {runs:,} runs, and the limit is {MAX_MASK_RUNS:,}")


def _unpaired(edges: Integers) -> Integers:
    """Return the sorted edges, without those that cancel because one run ends where one starts."""
    values, counts = np.unique(edges, return_counts=True)
    return np.asarray(values[counts % 2 == 1])


def _runs_between(edges: Integers, pixels: int) -> Integers:
    return np.diff(edges[edges < pixels], prepend=0, append=pixels)


def _extents(masks: Sequence[Rle]) -> Floats:
    runs, counts = _runs_of(masks)
    drawn = (positions_within(counts) & 1 == 1) & (runs > 0)
    owner = np.repeat(np.arange(len(masks)), counts)[drawn]
    height = np.array([mask.size[0] for mask in masks])[owner]
    end = sums_within(runs, counts)[drawn]
    (left, top), (right, bottom) = np.divmod(end - runs[drawn], height), np.divmod(end - 1, height)
    # A run that continues into the next column touches both the bottom and the top.
    top, bottom = np.where(right > left, 0, top), np.where(right > left, height - 1, bottom)
    extents = np.zeros((len(masks), 4))
    if len(firsts := np.flatnonzero(np.diff(owner, prepend=-1))):
        near = [np.minimum.reduceat(edge, firsts) for edge in (left, top)]
        far = [np.maximum.reduceat(edge, firsts) + 1 for edge in (right, bottom)]
        extents[owner[firsts]] = np.column_stack(near + far)
    return extents


def _runs_of(masks: Sequence[Rle]) -> tuple[Integers, Integers]:
    """Return the concatenated runs, and the count per mask. All or none must be compressed."""
    for mask in masks:
        height, width = mask.size
        if min(height, width) < 1 or height * width > MAX_PIXELS:
            raise ValueError(f"its size is {width} x {height}, not 1 to {MAX_PIXELS:,} pixels")
        if not mask.counts:
            raise ValueError("it has no runs")
    if texts := [mask.counts for mask in masks if isinstance(mask.counts, str)]:
        runs, counts = _decompress(texts)
    else:
        counts = np.array([len(mask.counts) for mask in masks])
        try:
            runs = np.fromiter(chain.from_iterable(mask.counts for mask in masks), np.int64)
        except OverflowError as error:
            raise ValueError("a run is longer than any image") from error
    possible = np.where((runs < 0) | (runs > MAX_PIXELS), MAX_PIXELS + 1, runs)
    totals = np.add.reduceat(possible, counts.cumsum() - counts)
    for (height, width), total in zip((mask.size for mask in masks), totals.tolist(), strict=True):
        if total != height * width:
            raise ValueError(f"its runs do not add up to {width} x {height} pixels")
    return runs, counts


def _decompress(texts: Sequence[str]) -> tuple[Integers, Integers]:
    """Decode signed numbers, five bits per character, each relative to the one two before it."""
    codes = np.frombuffer("".join(texts).encode("ascii", "replace"), np.uint8).astype(np.int64) - 48
    text_ends = np.cumsum([len(text) for text in texts]) - 1
    invalid = not all(map(str.isascii, texts)) or ((codes < 0) | (codes > 63)).any()
    if invalid or (codes[text_ends] & 32).any():
        raise ValueError("its counts are not a compressed RLE")
    lasts = np.flatnonzero(codes & 32 == 0)
    widths = np.diff(lasts, prepend=-1)
    runs: Integers = np.add.reduceat(
        (codes & 31) << 5 * positions_within(widths), lasts - widths + 1
    )
    runs -= (codes[lasts] >> 4 & 1) << 5 * widths
    counts = np.diff(np.searchsorted(lasts, text_ends), prepend=-1)
    place = positions_within(counts)
    odd = place & 1 == 1
    for series in (odd, ~odd & (place > 0)):
        runs = np.where(series, sums_within(runs * series, counts), runs)
    return runs, counts
