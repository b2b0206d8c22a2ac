"""An object's mask: polygons or run lengths in the table, and pixels only when asked for."""

from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np
from pycocotools import mask as coco_mask

from detsan.datasets.table import Dataset
from detsan.errors import DetsanError
from detsan.targets.objects import Flags, Integers

Polygon = list[float]  # x, y, x, y, ...
CocoRle = dict[str, Any]  # as pycocotools takes it: "size", and "counts" as bytes


class Rle(msgspec.Struct):
    """COCO's run lengths: down the columns, starting with a run of background."""

    size: tuple[int, int]
    counts: str | list[int]

    def runs(self) -> Integers:
        """The lengths. Raises ValueError unless they cover the mask exactly."""
        counts = self.counts
        try:
            runs = _decompress(counts) if isinstance(counts, str) else np.array(counts, np.int64)
        except OverflowError as error:
            raise ValueError("a run is longer than any image") from error
        height, width = self.size
        if (runs < 0).any() or runs.sum() != height * width:
            raise ValueError(f"its runs do not add up to {width} x {height} pixels")
        return runs


_DECODER = msgspec.json.Decoder(list[Polygon] | Rle, strict=False)
_BARE_DECODER = msgspec.json.Decoder(Polygon, strict=False)


def parse(segmentation: bytes | msgspec.Raw) -> list[Polygon] | Rle:
    """A cell of the segmentation column. Raises ValueError where it is neither kind."""
    try:
        shape: list[Polygon] | Rle = _DECODER.decode(segmentation)
    except msgspec.DecodeError as error:
        try:
            return [_BARE_DECODER.decode(segmentation)]  # one polygon, without the outer list
        except msgspec.DecodeError:
            raise ValueError(str(error)) from error
    return shape


def is_drawable(polygon: Polygon) -> bool:
    return len(polygon) >= 6 and len(polygon) % 2 == 0


def compress(runs: Integers, size_hw: tuple[int, int]) -> CocoRle:
    rle: CocoRle = coco_mask.frPyObjects({"size": list(size_hw), "counts": runs}, *size_hw)
    return rle


def extent_of(shape: list[Polygon] | Rle) -> tuple[float, float, float, float]:
    """The xyxy box round a mask; all zero for an empty one."""
    if isinstance(shape, Rle):
        x, y, width, height = coco_mask.toBbox(compress(shape.runs(), shape.size)).tolist()
        return x, y, x + width, y + height
    xs = [x for polygon in shape for x in polygon[0::2]]
    ys = [y for polygon in shape for y in polygon[1::2]]
    return (min(xs), min(ys), max(xs), max(ys)) if ys else (0, 0, 0, 0)


def load_rles(dataset: Dataset, rows: Iterable[int], size_hw: Iterable[int]) -> list[CocoRle]:
    """These objects' masks as compressed RLE, at their image's size; empty where there is none."""
    height, width = map(int, size_hw)
    return [compress(_runs(dataset, row, height, width), (height, width)) for row in rows]


def load_masks(dataset: Dataset, rows: Iterable[int], size_hw: Iterable[int]) -> Flags:
    """(N, H, W) masks of these objects, at their image's size; empty where there is none."""
    height, width = map(int, size_hw)
    rows = list(rows)
    masks = np.zeros((len(rows), height, width), bool)
    for mask, row in zip(masks, rows, strict=True):
        ends = _runs(dataset, row, height, width).cumsum()
        if len(ends) < 2:
            continue
        # Most objects are small, so only the columns that hold one are drawn.
        left, right = ends[0] // height, -(-ends[1::2][-1] // height)
        lengths = np.diff(ends.clip(left * height, right * height), prepend=left * height)
        strip = np.repeat(np.arange(len(ends)) % 2 == 1, lengths)
        mask[:, left:right] = strip.reshape(-1, height).T
    return masks


def _runs(dataset: Dataset, row: int, height: int, width: int) -> Integers:
    segmentation = dataset.objects.segmentation.raw(row)
    try:
        shape = parse(segmentation) if segmentation else []
        if isinstance(shape, Rle):
            if shape.size != (height, width):
                raise ValueError(f"it is not {width} x {height}, as its image is")
            return shape.runs()
    except ValueError as error:
        place = dataset.locate_object(row)
        raise DetsanError(f"cannot read the mask in {place}: {error}") from error
    size = np.array([width, height])
    scale = size if dataset.convention.relative else 1
    # The rasteriser walks every edge, so one wild vertex would take all the memory.
    polygons = [
        np.nan_to_num(np.reshape(polygon, (-1, 2)) * scale).clip(-size, 2 * size).ravel().tolist()
        for polygon in filter(is_drawable, shape)
    ]
    if not polygons:
        return np.array([height * width])
    drawn = coco_mask.merge(coco_mask.frPyObjects(polygons, height, width))
    return _decompress(drawn["counts"].decode())


def _decompress(text: str) -> Integers:
    """COCO's strings: signed numbers, five bits to a character, relative to the last but one.

    pycocotools does not give the lengths out, and trusts them when it writes pixels.
    """
    codes = np.frombuffer(text.encode(errors="replace"), np.uint8).astype(np.int64) - 48
    if not len(codes) or codes[-1] & 32 or ((codes < 0) | (codes > 63)).any():
        raise ValueError("its counts are not a compressed RLE")
    lasts = np.flatnonzero(codes & 32 == 0)
    widths = np.diff(lasts, prepend=-1)
    firsts = lasts - widths + 1
    places = np.arange(len(codes)) - np.repeat(firsts, widths)
    runs: Integers = np.add.reduceat((codes & 31) << 5 * places, firsts)
    runs -= (codes[lasts] >> 4 & 1) << 5 * widths
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs
