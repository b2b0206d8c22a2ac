"""Object masks. The table stores polygons or RLE, and pixels are drawn only on request."""

from collections.abc import Iterable
from itertools import cycle
from operator import mul
from typing import Any

import msgspec
import numpy as np
from pycocotools import mask as coco_mask

from detsan.datasets.limits import MAX_OUTLINE_PIXELS
from detsan.datasets.run_lengths import Rle, extents_of, union_of
from detsan.datasets.table import Dataset
from detsan.detection.targets.objects import Flags, Floats, Integers
from detsan.errors import DetsanError

Polygon = list[float]  # x, y, x, y, ...
CocoRle = dict[str, Any]  # as pycocotools takes it: "size", and "counts" as bytes


_DECODER = msgspec.json.Decoder(list[Polygon] | Rle, strict=False)
_LIST_DECODER = msgspec.json.Decoder(list[list[Polygon] | Rle], strict=False)
_BARE_DECODER = msgspec.json.Decoder(Polygon, strict=False)


def parse(segmentation: bytes | msgspec.Raw) -> list[Polygon] | Rle:
    """Parse one value of the segmentation column. Raises ValueError unless polygons or RLE."""
    try:
        shape: list[Polygon] | Rle = _DECODER.decode(segmentation)
    except msgspec.DecodeError as error:
        try:
            return [_BARE_DECODER.decode(segmentation)]  # one polygon, without the outer list
        except msgspec.DecodeError:
            raise ValueError(str(error)) from error
    return shape


def parse_many(dataset: Dataset, rows: Integers) -> list[list[Polygon] | Rle]:
    """Parse many values faster than `parse`. Raises ValueError unless all are in standard form."""
    try:
        return _LIST_DECODER.decode(b"[%b]" % dataset.objects.segmentation.with_commas(rows))
    except msgspec.DecodeError as error:
        raise ValueError(str(error)) from error


def is_drawable(polygon: Polygon) -> bool:
    return len(polygon) >= 6 and len(polygon) % 2 == 0


def compress(runs: Integers, size_hw: tuple[int, int]) -> CocoRle:
    rle: CocoRle = coco_mask.frPyObjects({"size": list(size_hw), "counts": runs}, *size_hw)
    return rle


def extent_of(shape: list[Polygon] | Rle) -> tuple[float, float, float, float]:
    """Return the xyxy box around a mask; all zero for an empty one."""
    if isinstance(shape, Rle):
        left, top, right, bottom = extents_of([shape])[0].tolist()
        return left, top, right, bottom
    xs = [x for polygon in shape for x in polygon[0::2]]
    ys = [y for polygon in shape for y in polygon[1::2]]
    return (min(xs), min(ys), max(xs), max(ys)) if ys else (0, 0, 0, 0)


def area_of(shape: list[Polygon] | Rle) -> float:
    """Return the area of a mask, without drawing it. Raises ValueError like `Rle.runs`."""
    if isinstance(shape, Rle):
        return int(shape.runs()[1::2].sum())
    outlines = (np.reshape(polygon, (-1, 2)).T for polygon in filter(is_drawable, shape))
    return sum(float(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2) for x, y in outlines)


def box_outline(box_xyxy: Iterable[float]) -> Polygon:
    left, top, right, bottom = box_xyxy
    return [left, top, right, top, right, bottom, left, bottom]


def load_rles(dataset: Dataset, rows: Iterable[int], size_hw: Iterable[int]) -> list[CocoRle]:
    """Return these objects' masks as compressed RLE at image size; empty if an object has none."""
    height, width = map(int, size_hw)
    return [compress(_runs(dataset, row, height, width), (height, width)) for row in rows]


def load_masks(dataset: Dataset, rows: Iterable[int], size_hw: Iterable[int]) -> Flags:
    """Return these objects' (N, H, W) masks at image size; empty if an object has none."""
    height, width = map(int, size_hw)
    rows = list(rows)
    masks = np.zeros((len(rows), height, width), bool)
    for mask, row in zip(masks, rows, strict=True):
        ends = _runs(dataset, row, height, width).cumsum()
        if len(ends) < 2:
            continue
        # Most objects are small, so draw only the columns that contain the object.
        left, right = ends[0] // height, -(-ends[1::2][-1] // height)
        lengths = np.diff(ends.clip(left * height, right * height), prepend=left * height)
        strip = np.repeat(np.arange(len(ends)) % 2 == 1, lengths)
        mask[:, left:right] = strip.reshape(-1, height).T
    return masks


def draw(polygons: Iterable[Polygon], size_hw: tuple[int, int]) -> Integers:
    """Return the runs of an object's polygons, in pixels. Raises ValueError if too long to draw."""
    if not (outlines := _outlines(polygons, size_hw)):
        return np.array([size_hw[0] * size_hw[1]])
    drawn = coco_mask.frPyObjects([points.ravel().tolist() for points in outlines], *size_hw)
    parts = [Rle(size_hw, part["counts"].decode()).runs() for part in drawn]
    return parts[0] if len(parts) == 1 else union_of(parts)


def require_short_outline(dataset: Dataset, row: int, size_hw: tuple[int, int]) -> None:
    """Raise ValueError if an object's polygons are too long to draw."""
    shape = parse(dataset.objects.segmentation.raw(row))
    if not isinstance(shape, Rle):
        _outlines(_in_pixels(dataset, shape, size_hw), size_hw)


def _in_pixels(
    dataset: Dataset, polygons: list[Polygon], size_hw: tuple[int, int]
) -> list[Polygon]:
    if not dataset.convention.relative:
        return polygons
    return [list(map(mul, polygon, cycle(size_hw[::-1]))) for polygon in polygons]


def _outlines(polygons: Iterable[Polygon], size_hw: tuple[int, int]) -> list[Floats]:
    size = np.array(size_hw[::-1])
    # The rasterizer walks every edge, so huge coordinates could use all the memory.
    outlines = [
        np.nan_to_num(np.reshape(polygon, (-1, 2))).clip(-size, 2 * size)
        for polygon in filter(is_drawable, polygons)
    ]
    length = sum(abs(np.diff(points, axis=0)).max(1).sum() for points in outlines)
    if length > MAX_OUTLINE_PIXELS:
        raise ValueError(
            f"its outline is {length:,.0f} pixels long, and the limit is {MAX_OUTLINE_PIXELS:,}"
        )
    return outlines


def _runs(dataset: Dataset, row: int, height: int, width: int) -> Integers:
    segmentation = dataset.objects.segmentation.raw(row)
    try:
        shape = parse(segmentation) if segmentation else []
        if isinstance(shape, Rle):
            if shape.size != (height, width):
                raise ValueError(f"it is not {width} x {height}, the size of its image")
            return shape.runs()
        return draw(_in_pixels(dataset, shape, (height, width)), (height, width))
    except ValueError as error:
        place = dataset.locate_object(row)
        raise DetsanError(f"cannot read the mask in {place}: {error}") from error
