"""Geometry for fixes: box formats, polygon clipping and polygon areas."""

import numpy as np

from detsan.datasets.check.clipping import ClippedBoxes
from detsan.detection.targets import BoxFormat
from detsan.detection.targets.objects import Floats

_RELATIVE_STEPS = 1e6  # the precision of the six decimals in a YOLO file


def from_xyxy(corners: Floats, box_format: BoxFormat) -> Floats:
    if box_format == "xyxy":
        return corners
    near, size = corners[:, :2], corners[:, 2:] - corners[:, :2]
    return np.hstack([near if box_format == "xywh" else near + size / 2, size])


def boxes_to_write(clipped: ClippedBoxes) -> Floats:
    """Return (N, 4) clipped boxes in the dataset's convention; NaN where nothing is left.

    Along an axis that needed no clipping, the numbers are unchanged, so they are not rewritten.
    """
    original, corners = clipped.original, clipped.corners
    moved = np.abs(corners - original.corners) > 1e-12
    if original.convention.relative:  # round as the file will, so no box crosses the edge again
        corners = np.rint(corners * _RELATIVE_STEPS) / _RELATIVE_STEPS
    on_moved_axis = np.tile(moved[:, :2] | moved[:, 2:], 2)
    boxes = np.where(on_moved_axis, from_xyxy(corners, original.convention.format), original.boxes)
    boxes[(corners[:, 2:] <= corners[:, :2]).any(1)] = np.nan
    return boxes


def clip_polygon(points: Floats) -> Floats:
    """Clip (N, 2) points to 0..1 with the Sutherland-Hodgman algorithm; empty if nothing is left.

    Clamping each point would bend the edges that cross the border.
    """
    for axis, edge, inward in ((0, 0, 1), (0, 1, -1), (1, 0, 1), (1, 1, -1)):
        depths = (points[:, axis] - edge) * inward
        kept = []
        for index, (point, depth) in enumerate(zip(points, depths, strict=True)):
            last, last_depth = points[index - 1], depths[index - 1]
            if depth * last_depth < 0:
                kept.append(last + (point - last) * last_depth / (last_depth - depth))
            if depth >= 0:
                kept.append(point)
        points = np.reshape(kept, (-1, 2))
    return points.clip(0, 1) if len(points) >= 3 else points[:0]


def polygon_area(points: Floats) -> float:
    x, y = points.T
    return float(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2)
