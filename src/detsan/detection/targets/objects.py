"""The columns that the rules read: one row per object, for a batch or for a whole dataset."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from detsan.detection.arrays import Flags as Flags
from detsan.detection.arrays import Floats as Floats
from detsan.detection.arrays import Integers as Integers
from detsan.detection.boxes import BoxConvention as BoxConvention
from detsan.detection.boxes import BoxFormat as BoxFormat
from detsan.detection.boxes import from_xyxy as from_xyxy
from detsan.detection.boxes import to_xyxy as to_xyxy


@dataclass(frozen=True)
class Classes:
    """Labels run from 0 to `count` - 1. With `background`, no object may have label 0."""

    count: int | None = None
    background: bool = False


@dataclass(frozen=True)
class MaskSummaries:
    """What the rules need to know about each object's mask. A row of NaN means no mask."""

    extent_xyxy: Floats  # (N, 4) in pixels, far edges exclusive; all zero for an empty mask
    value_range: Floats | None = None  # (N, 2) lowest and highest value; None where surely binary
    fractional: Flags | None = None  # (N,) whether any value is not a whole number


@dataclass(frozen=True)
class Objects:
    """Objects as they were given, bad values included."""

    boxes: Floats  # (N, 4) in `convention`
    image: Integers  # (N,) rows of `image_size_hw`
    image_size_hw: Floats  # (M, 2); NaN where the size is not known
    convention: BoxConvention = field(default_factory=BoxConvention)
    labels: Integers | None = None  # (N,)
    masks: MaskSummaries | None = None
    keypoints: Floats | None = None  # (N, K, 2 or 3): x and y in the boxes' units, visibility

    @cached_property
    def canvas_xyxy(self) -> Floats:
        """(N, 4): the width, height, width and height of each object's image."""
        return self.image_size_hw[:, [1, 0, 1, 0]][self.image]

    @cached_property
    def corners(self) -> Floats:
        """(N, 4) xyxy, in the boxes' own units."""
        return to_xyxy(self.boxes, self.convention.format)

    @cached_property
    def pixels_xyxy(self) -> Floats:
        return self.in_pixels(self.corners)

    def in_pixels(self, corners: Floats) -> Floats:
        return corners * self.canvas_xyxy if self.convention.relative else corners


def extents_from_projections(rows: Flags, columns: Flags) -> Floats:
    """The box around each mask, given which of its rows (N, H) and columns (N, W) are not empty."""
    extents = np.zeros((len(rows), 4))
    if rows.size and columns.size:
        extents[:, 0], extents[:, 1] = columns.argmax(1), rows.argmax(1)
        extents[:, 2] = columns.shape[1] - columns[:, ::-1].argmax(1)
        extents[:, 3] = rows.shape[1] - rows[:, ::-1].argmax(1)
        extents *= rows.any(1, keepdims=True)
    return extents
