"""Geometry for fixes: box conversion, clipping and areas."""

import numpy as np

from detsan.targets import BoxConvention, BoxFormat
from detsan.targets.objects import Floats, to_xyxy

_RELATIVE_STEPS = 1e6  # the precision of the six decimals in a YOLO file


def from_xyxy(corners: Floats, box_format: BoxFormat) -> Floats:
    if box_format == "xyxy":
        return corners
    near, size = corners[:, :2], corners[:, 2:] - corners[:, :2]
    return np.hstack([near if box_format == "xywh" else near + size / 2, size])


def clip_boxes(boxes: Floats, convention: BoxConvention, size_hw: Floats) -> Floats:
    """Clip (N, 4) boxes to their (N, 2) images; NaN where nothing is left.

    Along an axis that needs no clipping, the numbers are unchanged, so they are not rewritten.
    """
    corners = to_xyxy(boxes, convention.format)
    far = 1.0 if convention.relative else np.nan_to_num(size_hw[:, [1, 0, 1, 0]], nan=np.inf)
    cut = corners.clip(0, far)
    moved = np.abs(cut - corners) > 1e-12
    if convention.relative:  # round as the file will, so that rounding cannot cross the edge
        cut = np.rint(cut * _RELATIVE_STEPS) / _RELATIVE_STEPS
    clipped = np.where(
        np.tile(moved[:, :2] | moved[:, 2:], 2), from_xyxy(cut, convention.format), boxes
    )
    clipped[(cut[:, 2:] <= cut[:, :2]).any(1)] = np.nan
    return clipped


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


def box_areas(boxes: Floats, box_format: BoxFormat) -> Floats:
    corners = to_xyxy(boxes, box_format)
    return np.asarray((corners[:, 2:] - corners[:, :2]).prod(1))


def polygon_area(points: Floats) -> float:
    x, y = points.T
    return float(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2)
