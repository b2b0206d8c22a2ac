"""Decodes and measures COCO's run-length encoding (RLE), many masks at a time.

pycocotools does not expose the run lengths, and does not validate them before it writes pixels.
"""

from collections.abc import Sequence
from itertools import chain

import msgspec
import numpy as np

from detsan.datasets.limits import MAX_PIXELS
from detsan.targets.objects import Floats, Integers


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


def _extents(masks: Sequence[Rle]) -> Floats:
    runs, counts = _runs_of(masks)
    drawn = (_positions(counts) & 1 == 1) & (runs > 0)
    owner = np.repeat(np.arange(len(masks)), counts)[drawn]
    height = np.array([mask.size[0] for mask in masks])[owner]
    end = _sums_within(runs, counts)[drawn]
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
    runs: Integers = np.add.reduceat((codes & 31) << 5 * _positions(widths), lasts - widths + 1)
    runs -= (codes[lasts] >> 4 & 1) << 5 * widths
    counts = np.diff(np.searchsorted(lasts, text_ends), prepend=-1)
    place = _positions(counts)
    odd = place & 1 == 1
    for series in (odd, ~odd & (place > 0)):
        runs = np.where(series, _sums_within(runs * series, counts), runs)
    return runs, counts


def _positions(counts: Integers) -> Integers:
    """Return 0, 1, 2, ... within each of several consecutive groups."""
    return np.asarray(np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts))


def _sums_within(values: Integers, counts: Integers) -> Integers:
    """Return cumulative sums that restart in each group. No group may be empty."""
    sums, firsts = values.cumsum(), counts.cumsum() - counts
    return np.asarray(sums - np.repeat(sums[firsts] - values[firsts], counts))
