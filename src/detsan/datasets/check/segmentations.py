"""Rules for polygons and RLE masks. Also measures the mask extents that object rules need."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import chain
from operator import iadd
from typing import Any

import msgspec
import numpy as np

from detsan.datasets import Dataset
from detsan.datasets.check.faults import Fault, Purpose
from detsan.datasets.limits import MAX_OUTLINE_PIXELS
from detsan.datasets.read import gc_paused
from detsan.datasets.segmentation import (
    Polygon,
    Rle,
    extents_of,
    parse,
    parse_many,
    require_short_outline,
)
from detsan.detection.arrays import Flags, Floats, Integers
from detsan.detection.boxes import box_sizes
from detsan.detection.targets import Defect
from detsan.findings import counted

_BYTES_AT_ONCE = 1 << 19  # of JSON; smaller batches spend their time in calls to NumPy
_FLAT_SHARE = 1e-9  # of the area of the polygon's box; less counts as no area
_PACKED_FLOAT = np.dtype([("tag", "u1"), ("value", ">f8")])


class MaskScan:
    """Validates and measures every mask in one pass, without drawing any."""

    def __init__(self, dataset: Dataset, size_hw: Floats) -> None:
        self._dataset, self._size_hw = dataset, size_hw
        self._messages: dict[tuple[str, bool], dict[int, str]] = defaultdict(dict)
        # In pixels; NaN if an object has no mask, or an invalid one.
        self.extent_xyxy: Floats = np.full((len(dataset.objects), 4), np.nan)
        column, rows = dataset.objects.segmentation, np.flatnonzero(dataset.objects.has_mask)
        rows = rows[np.argsort(column.starts[rows])]
        is_rle = column.buffer[column.starts[rows]] == ord("{")
        with gc_paused():
            for batch in self._batches(rows[~is_rle]):
                self._measure_polygons(*self._parsed(batch))
            for batch in self._batches(rows[is_rle]):
                self._measure_rles(*self._parsed(batch))
        self._check_outlines()
        self._clip_to_image()

    def faults(self) -> Iterator[Fault]:
        for (rule, left_out), messages in self._messages.items():
            rows = np.array(sorted(messages))
            defect = Defect(rule, rows, messages.__getitem__)
            yield Fault(defect, "objects", left_out).as_error_if_left_out()

    def _batches(self, rows: Integers) -> list[Integers]:
        batch = self._dataset.objects.segmentation.lengths[rows].cumsum() // _BYTES_AT_ONCE
        return np.split(rows, np.flatnonzero(np.diff(batch)) + 1)

    def _parsed(self, rows: Integers) -> tuple[Integers, list[Any]]:
        """Return the rows that can be parsed, and their shapes."""
        try:
            return rows, parse_many(self._dataset, rows)
        except ValueError:
            shapes = {}
        for row in rows.tolist():
            try:
                shapes[row] = parse(self._dataset.objects.segmentation.raw(row))
            except ValueError as error:
                self._unreadable(row, error)
        return np.array(list(shapes), np.int64), list(shapes.values())

    def _unreadable(self, row: int, error: ValueError) -> None:
        reason = str(error).replace("`", "")
        self._messages["annotation-syntax", True][row] = f"a mask cannot be read: {reason}"

    def _measure_rles(self, rows: Integers, masks: list[Rle]) -> None:
        try:
            extents = extents_of(masks)
        except ValueError as error:
            if len(rows) == 1:
                self._unreadable(int(rows[0]), error)
            else:
                for half in (slice(len(rows) // 2), slice(len(rows) // 2, None)):
                    self._measure_rles(rows[half], masks[half])
            return
        sizes_hw = self._size_hw[self._dataset.objects.image[rows]]
        wrong_size = (
            np.abs(np.reshape([mask.size for mask in masks], (-1, 2)) - sizes_hw) > 0
        ).any(1)
        self.extent_xyxy[rows[~wrong_size]] = extents[~wrong_size]
        for n in np.flatnonzero(wrong_size):
            (mask_height, mask_width), (height, width) = masks[n].size, sizes_hw[n]
            self._messages["mask-size-mismatch", True][rows[n]] = (
                f"a mask is {mask_width} x {mask_height}, but its image is {width:g} x {height:g}"
            )

    def _measure_polygons(self, rows: Integers, shapes: list[list[Polygon]]) -> None:
        polygons = Polygons.of(shapes)
        owner, sizes = rows[polygons.owner], polygons.sizes
        drawable = (sizes >= 6) & (sizes % 2 == 0)
        if not drawable.all():
            self._undrawable(owner[~drawable], sizes[~drawable], set(owner[drawable].tolist()))
            polygons, owner = polygons.only(drawable), owner[drawable]
        if not len(owner):
            return
        extents, has_area = polygons.measure()
        if len(firsts := np.flatnonzero(np.diff(owner, prepend=-1))) < len(owner):
            near, far = extents[:, :2], extents[:, 2:]
            extents = np.hstack(
                [np.minimum.reduceat(near, firsts), np.maximum.reduceat(far, firsts)]
            )
            owner, has_area = owner[firsts], np.logical_or.reduceat(has_area, firsts)
        self.extent_xyxy[owner] = extents
        for row in owner[~has_area].tolist():
            self.extent_xyxy[row] = np.nan
            self._messages["polygon-degenerate", False].pop(row, None)
            self._messages["polygon-degenerate", True][row] = "a polygon has no area"

    def _undrawable(self, rows: Integers, sizes: Integers, with_others: set[int]) -> None:
        for row, size in zip(rows.tolist(), sizes.tolist(), strict=True):
            what = (
                f"an odd number of coordinates, {size}" if size % 2 else counted(size // 2, "point")
            )
            left_out = row not in with_others
            rest = "" if left_out else "; the object's other polygons are used"
            self._messages["polygon-degenerate", left_out][row] = f"a polygon has {what}{rest}"

    def _check_outlines(self) -> None:
        """Measure the outlines that may be too long to draw. A point takes four bytes or more."""
        dataset, sides_xy = self._dataset, box_sizes(self.extent_xyxy)
        sizes_hw = self._size_hw[dataset.objects.image]
        if dataset.convention.relative:
            sides_xy *= sizes_hw[:, ::-1]
        at_most = np.maximum(*sides_xy.T) * dataset.objects.segmentation.lengths / 4
        for row in np.flatnonzero(at_most > MAX_OUTLINE_PIXELS).tolist():
            if np.isfinite(sizes_hw[row]).all():
                height, width = map(int, sizes_hw[row])
                try:
                    require_short_outline(dataset, row, (height, width))
                except ValueError as error:
                    self._unreadable(row, error)
                    self.extent_xyxy[row] = np.nan

    def _clip_to_image(self) -> None:
        """Convert the extents to pixels, and clip them to the image as drawing would."""
        extents, sides = self.extent_xyxy, self._size_hw[:, [1, 0, 1, 0]]
        canvas = np.where(np.isnan(sides), np.inf, sides).take(self._dataset.objects.image, axis=0)
        if self._dataset.convention.relative:
            extents *= np.where(np.isinf(canvas), np.nan, canvas)
        extents.clip(0, canvas, out=extents)
        extents[(extents[:, 2] <= extents[:, 0]) | (extents[:, 3] <= extents[:, 1])] = 0


def mixed_kinds(dataset: Dataset, valid: Flags, purpose: Purpose) -> Iterator[Fault]:
    """Report objects that have only a box while others have masks. Crowds need no mask."""
    objects = dataset.objects
    masked = objects.has_mask & ~objects.crowd
    box_only = valid & ~objects.has_mask & ~objects.crowd
    expects_masks = purpose == "masks" or (purpose == "any" and masked.sum() >= box_only.sum())
    if dataset.format == "yolo":
        files = objects.source
        mixed = np.isin(files, np.intersect1d(files[masked], files[box_only]))
        unexpected, usual = ("box", "polygons") if expects_masks else ("polygon", "boxes")
        rows = np.flatnonzero(mixed & (box_only if expects_masks else masked))
        message = f"a row is a {unexpected}, among rows that are {usual}"
        yield Fault(Defect("annotation-mixed", rows, lambda _: message), "objects", expects_masks)
        box_only &= ~mixed
    if expects_masks:
        defect = Defect(
            "annotation-missing",
            np.flatnonzero(box_only),
            lambda _: "an object has a box but no mask, while others have both",
            why="A mask head cannot learn from it.",
            help="Draw its mask, or train a model of boxes only.",
        )
        yield Fault(defect, "objects")


@dataclass(frozen=True)
class Polygons:
    """The polygons of several objects, concatenated. COCO has 25 million vertices to measure."""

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
