"""Decodes a mask file into object ids, and finds their boxes, RLE and blobs."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from detsan.datasets.groups import connected, positions_within
from detsan.datasets.images.files import opened_mask, opened_tiff
from detsan.datasets.limits import LimitError
from detsan.detection.arrays import Integers

IdMap = NDArray[Any]

# A file of a few kilobytes can hold millions of each. docs/check.md lists these limits.
MAX_OBJECTS = 500_000
MAX_RUNS = 10_000_000

_PIXELS_AT_ONCE = 1 << 22
# Set in an id that is a color of 8 or 16 bits per channel, so that black can be an object.
_COLOR, _DEEP_COLOR = 1 << 24, 1 << 48
_VOC_VOID, _VOC_VOID_COLOR = 255, [224, 224, 192]
_SPECK_PX = 4
_MIN_SPECKLED_VALUES = 3
_SPECKLED_SHARE = 0.2
_SUBSTANTIAL_SHARE = 0.1  # of the region's largest blob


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
        first_runs = connected(len(self.region), *self._touching_runs())
        firsts, blob = np.unique(first_runs, return_inverse=True)
        order = np.argsort(blob, kind="stable")
        runs = (self.column[order], self.top[order], self.bottom[order])
        return Regions(self.size_hw, self.values[self.region[firsts]], blob[order], *runs)

    @cached_property
    def region_of_blob(self) -> Integers:
        return np.searchsorted(self.values, self.blobs.values)

    def _touching_runs(self) -> tuple[Integers, Integers]:
        """Return the pairs of touching runs: same region, adjacent columns."""
        stride = self.size_hw[0] + 2
        offsets = (self.region * (self.size_hw[1] + 1) + self.column) * stride
        tops, bottoms = offsets + self.top, offsets + self.bottom
        first = np.searchsorted(bottoms, tops + stride)
        counts = np.searchsorted(tops, bottoms + stride, side="right") - first
        left = np.repeat(np.arange(len(counts)), counts)
        return left, first[left] + positions_within(counts)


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


def read_id_map(path: Path) -> IdMap:
    """Return (H, W) ids, with 0 for the background. Raises `UnreadableImageError`."""
    with opened_mask(path) as mask:
        if isinstance(mask, Image.Image) and mask.mode == "P":
            return _palette_ids(mask)
        if isinstance(mask, Image.Image) and len(mask.getbands()) > 1:
            is_plain = mask.mode in ("LA", "RGB", "RGBA") and "transparency" not in mask.info
            return _color_ids(np.asarray(mask if is_plain else mask.convert("RGBA")))
        values = _as_integers(np.atleast_3d(np.asarray(mask)))
        return _color_ids(values) if values.shape[2] > 1 else values[..., 0]


def count_planes(path: Path) -> int:
    """Count the planes of a mask file. `read_id_map` reads only the first."""
    with opened_tiff(path) as file:
        return file.pages if file else 1


def name_value(value: int) -> str:
    if value >> 48 == 1:
        return f"#{value - _DEEP_COLOR:012x}"
    return f"#{value - _COLOR:06x}" if value >> 24 == 1 else str(value)


def thresholded(id_map: IdMap) -> IdMap:
    """Return the foreground of a smoothed mask: the pixels above half of its highest value."""
    highest = int(id_map.max())
    if highest >> 48 == 1:
        deep = _brightest_channel(id_map, 16)
        id_map = np.where(id_map >= _DEEP_COLOR, deep, 257 * _brightest_channel(id_map, 8))
    elif highest >> 24 == 1:
        id_map = _brightest_channel(id_map, 8)
    return np.asarray(id_map > id_map.max() / 2)


def is_smoothed(regions: Regions) -> bool:
    """Detect resampling or JPEG, which leave many values in small specks along the edges."""
    if len(regions) <= _MIN_SPECKLED_VALUES:
        return False
    blobs = np.bincount(regions.region_of_blob)
    speckled = np.count_nonzero((blobs > 1) & (regions.areas <= _SPECK_PX * blobs))
    return bool(speckled >= max(_MIN_SPECKLED_VALUES, _SPECKLED_SHARE * len(regions)))


def count_substantial_blobs(regions: Regions) -> Integers:
    """Count, per region, the blobs that are large enough to be separate objects."""
    owner, areas = regions.region_of_blob, regions.blobs.areas
    largest = np.zeros(len(regions), np.int64)
    np.maximum.at(largest, owner, areas)
    substantial = areas >= np.maximum(_SUBSTANTIAL_SHARE * largest[owner], _SPECK_PX)
    return np.bincount(owner[substantial], minlength=len(regions))


def _brightest_channel(ids: IdMap, bits: int) -> IdMap:
    return np.asarray(np.maximum.reduce([(ids >> n * bits) & (2**bits - 1) for n in range(3)]))


def _as_integers(values: IdMap) -> IdMap:
    if values.dtype.kind != "f":
        return values
    values = np.nan_to_num(values, posinf=0, neginf=0)
    return np.asarray(np.rint(values * 255 if values.max() <= 1 else values), np.int64)


def _palette_ids(image: Image.Image) -> IdMap:
    ids = np.array(image)
    if (image.getpalette() or [])[3 * _VOC_VOID :] == _VOC_VOID_COLOR:
        ids[ids == _VOC_VOID] = 0
    return ids


def _color_ids(values: IdMap) -> IdMap:
    """Return the ids of (H, W, C) values, which are gray or RGB, perhaps with alpha."""
    channels = list(np.moveaxis(values, 2, 0))
    if len(channels) > 4:
        raise LimitError(f"it has {len(channels)} channels, and a mask has at most 4")
    alpha = channels.pop() if len(channels) in (2, 4) else None
    if alpha is not None and (alpha.all() or not alpha.any()):
        alpha = None
    if all(np.array_equal(channels[0], channel) for channel in channels[1:]):
        if alpha is None:
            return np.asarray(channels[0])
        gray, opaque = channels[0], alpha > 0
        return np.asarray(alpha if np.ptp(gray[opaque]) == 0 else gray * opaque)
    ids = _packed(values[..., :3], 8) if values.dtype == np.uint8 else _deep_ids(values[..., :3])
    ids[_is_background(ids) if alpha is None else alpha == 0] = 0
    return ids


def _deep_ids(rgb: IdMap) -> IdMap:
    """Return one id per 16-bit color. An 8-bit color that was saved with 16 keeps its id."""
    if rgb.min() < 0 or rgb.max() > 65535:
        raise LimitError("its colors have more than 16 bits")
    rgb = rgb.astype(np.uint16, copy=False)
    ids = _packed(rgb, 16)
    np.copyto(ids, _packed(rgb >> 8, 8), where=~(rgb % 257).any(2))
    return ids


def _packed(rgb: IdMap, bits: int) -> IdMap:
    ids = np.ones(rgb.shape[:2], np.int32 if bits == 8 else np.int64)
    for channel in np.moveaxis(rgb, 2, 0):
        ids <<= bits
        ids |= channel
    return ids


def _is_background(ids: IdMap) -> NDArray[np.bool_]:
    """Flag black, or without any, the most common color of the border."""
    if (is_black := ids == _COLOR).any():
        return np.asarray(is_black)
    border = np.concatenate([ids[0], ids[-1], ids[:, 0], ids[:, -1]])
    colors, counts = np.unique(border, return_counts=True)
    return np.asarray(ids == colors[counts.argmax()])
