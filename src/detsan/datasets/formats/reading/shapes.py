"""Turns what labeling tools draw into boxes, polygons and masks. All lengths are in pixels."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from detsan.datasets import text
from detsan.datasets.limits import MAX_MASK_SIDE, MAX_PIXELS
from detsan.datasets.segmentation import (
    Polygon,
    Rle,
    box_outline,
    compress,
    draw,
    extent_of,
    runs_from_rows,
    union_of,
)
from detsan.datasets.text import InvalidRecordError
from detsan.detection.arrays import Floats, Integers

Size = tuple[float, float]  # height and width; NaN if unknown

_ELLIPSE_POINTS = 64  # the polygon then has 99.8% of the area


@dataclass(frozen=True, slots=True)
class Shape:
    """The box of one object, and its polygons or RLE."""

    box_xyxy: tuple[float, ...]
    mask: list[Polygon] | Rle | None = None  # None for an upright rectangle

    def as_mask(self) -> list[Polygon] | Rle | None:
        """Return the mask, or a rectangle's outline. A rectangle with no area has none."""
        left, top, right, bottom = self.box_xyxy
        if self.mask is None and 0 < right - left < math.inf and 0 < bottom - top < math.inf:
            return [box_outline(self.box_xyxy)]
        return self.mask


def number(value: Any, name: str) -> float:
    """Read a number that may be written as text. Raises `InvalidRecordError`."""
    if value is None or value == "":
        raise InvalidRecordError(f"missing-{name}", f"a shape has no {name}")
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        message = f"{name} is {text.quoted(str(value))}, which is not a number"
        raise InvalidRecordError("not-a-number", message) from None


def points_of(pairs: Any) -> Floats:
    """Read a list of x, y pairs as an (N, 2) array. Raises `InvalidRecordError`."""
    if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        raise InvalidRecordError("invalid-points", "a shape's points are not pairs of x and y")
    return np.reshape([number(value, "coordinate") for pair in pairs for value in pair], (-1, 2))


def box_around(points: Floats) -> Shape:
    """Return the rectangle between corners that are in any order."""
    return Shape((*points.min(0).tolist(), *points.max(0).tolist()))


def polygon(points: Floats) -> Shape:
    if not np.isfinite(points).all():
        return Shape((math.nan,) * 4)
    outline = [points.round(4).ravel().tolist()]
    return Shape(extent_of(outline), outline)


def rectangle(box_xyxy: Sequence[float], degrees: float, pivot_xy: Sequence[float]) -> Shape:
    """Return a rectangle that is turned clockwise about a point."""
    upright = Shape(tuple(box_xyxy))
    if degrees % 360 == 0 or not isinstance(outline := upright.as_mask(), list):
        return upright
    return polygon(_turned(np.reshape(outline, (-1, 2)) - pivot_xy, degrees) + pivot_xy)


def ellipse(x: float, y: float, radius_x: float, radius_y: float, degrees: float = 0) -> Shape:
    """Return an ellipse that is turned clockwise about its center."""
    if not (radius_x > 0 and radius_y > 0):
        return Shape((x - radius_x, y - radius_y, x + radius_x, y + radius_y))
    angles = np.linspace(0, math.tau, _ELLIPSE_POINTS, endpoint=False)
    rim = np.column_stack([radius_x * np.cos(angles), radius_y * np.sin(angles)])
    return polygon(_turned(rim, degrees) + np.array([x, y]))


def painted(edges: Integers, patch: tuple[int, int, int], size_hw: Size) -> Shape:
    """Return a mask that is given row by row, as `runs_from_rows` takes it."""
    whole = whole_size(size_hw)
    with _drawing():
        return _of_runs(runs_from_rows(edges, patch, whole), whole)


def require_fit(patch_hw: Size, size_hw: Size) -> None:
    """Raise `InvalidRecordError` if a mask's box is far larger than its image."""
    height, width = whole_size(size_hw)
    if not (0 < patch_hw[0] <= 2 * height and 0 < patch_hw[1] <= 2 * width):
        size = f"{patch_hw[1]:.0f} x {patch_hw[0]:.0f}"
        message = f"a mask of {size} does not fit its image of {width} x {height}"
        raise InvalidRecordError("invalid-mask", message)


def whole_size(size_hw: Size) -> tuple[int, int]:
    """Return the size that a painted mask is drawn at. Raises `InvalidRecordError`."""
    height, width = size_hw
    if not (height >= 1 and width >= 1):
        raise InvalidRecordError("missing-size", "a mask's image has no valid width and height")
    if height * width > MAX_PIXELS or max(size_hw) > MAX_MASK_SIDE:
        limit = f"the limit is {MAX_PIXELS:,} pixels and {MAX_MASK_SIDE:,} per side"
        message = f"a mask's image is {width:.0f} x {height:.0f}, and {limit}"
        raise InvalidRecordError("mask-too-large", message)
    return int(height), int(width)


def union(parts: Sequence[Shape], size_hw: Size) -> Shape:
    """Join the parts of one object."""
    corners = np.reshape([part.box_xyxy for part in parts], (-1, 2))
    masks = [part.as_mask() for part in parts]
    polygons = [outline for mask in masks if isinstance(mask, list) for outline in mask]
    if rles := [mask for mask in masks if isinstance(mask, Rle)]:
        whole = whole_size(size_hw)
        with _drawing():
            return _of_runs(union_of([draw(polygons, whole), *map(Rle.runs, rles)]), whole)
    has_mask = any(part.mask is not None for part in parts)
    return Shape(box_around(corners).box_xyxy, polygons if has_mask else None)


@contextmanager
def _drawing() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InvalidRecordError("mask-too-large", f"a mask cannot be drawn: {error}") from error


def _of_runs(runs: Integers, size_hw: tuple[int, int]) -> Shape:
    rle = Rle(size_hw, compress(runs, size_hw)["counts"].decode())
    return Shape(extent_of(rle), rle)


def _turned(points: Floats, degrees: float) -> Floats:
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return np.asarray(points @ [[cos, sin], [-sin, cos]])
