"""Reads and checks the values that follow the box in a row of a pose dataset."""

import math

import numpy as np

from detsan.datasets.formats.yolo.ultralytics import COORDINATE_RANGE
from detsan.detection.targets.objects import Flags, Floats
from detsan.findings import Finding, counted
from detsan.findings.wording import numbers

Shape = tuple[int, int]  # `kpt_shape`: the number of keypoints, and 2 or 3 values for each

_MAX_RELATIVE = 2  # a larger coordinate is probably in pixels
_SKIPPED = "To train on poses, Ultralytics skips the whole image as corrupt."


def with_visibility(values: list[float], shape: Shape) -> Floats:
    """Return (K, 3) x, y and COCO's visibility, which is 0 for a keypoint that is not labeled."""
    points = np.reshape(values, shape)
    if shape[1] == 3:
        visibility = np.ceil(np.nan_to_num(points[:, 2]).clip(0, 2))
    else:
        visibility = 2.0 * ((points >= 0).all(1) & (points > 0).any(1))
    return np.column_stack([points[:, :2], visibility * np.isfinite(points).all(1)])


def unlabeled(shape: Shape) -> list[float]:
    """The values of a missing keypoint. With no visibility, only a negative value marks it."""
    return [0, 0, 0] if shape[1] == 3 else [-0.001, -0.001]


def are_refused(points: Floats) -> Flags:
    """Flag the (K, 2 or 3) keypoints for which Ultralytics skips an image."""
    low, high = COORDINATE_RANGE
    return np.asarray(~((points >= low).all(1) & (points[:, :2] <= high).all(1)))


def are_in_pixels(points: Floats) -> bool:
    """Return whether at least half of the labeled (K, 3) keypoints are far outside 0..1."""
    far = points[points[:, 2] > 0, :2].max(1) > _MAX_RELATIVE
    return bool(far.any() and far.mean() >= 0.5)


def check_keypoints(values: list[float], shape: Shape) -> Finding | None:
    """Return the problem with one row's keypoints, if it has one."""
    if len(values) != math.prod(shape):
        return _wrong_count(len(values), shape)
    low, high = COORDINATE_RANGE
    largest = max(values[0 :: shape[1]] + values[1 :: shape[1]])
    if min(values) >= low and largest <= high and not math.isnan(sum(values)):
        return None
    points = np.reshape(values, shape)
    number = int(are_refused(points).argmax())
    example = f"keypoint {number} is {numbers(points[number])}"
    if are_in_pixels(with_visibility(values, shape)):
        message = f"a row's keypoints seem to be in pixels, not in 0..1: {example}"
        return Finding("keypoint-units", message, certainty="likely", why=_SKIPPED)
    advice = (
        f"Write {' '.join(map(str, unlabeled(shape)))} for a keypoint that is not in the image."
    )
    if not np.isfinite(points[number]).all():
        return Finding("keypoint-not-finite", example, why=_SKIPPED, help=advice)
    return Finding("keypoint-outside-image", f"{example}, outside 0..1", why=_SKIPPED, help=advice)


def _wrong_count(count: int, shape: Shape) -> Finding:
    missing = " ".join(map(str, unlabeled(shape)))
    advice = f"Write every keypoint in every row, with {missing} for one that is not labeled."
    if count and (width := next((n for n in (shape[1], 5 - shape[1]) if count % n == 0), 0)):
        advice += f" If all rows are like this one, set `kpt_shape: [{count // width}, {width}]`."
    return Finding(
        "target-count-mismatch",
        f"a row has {counted(count, 'value')} after its box, but `kpt_shape: {list(shape)}` "
        f"needs {math.prod(shape)}",
        why=_SKIPPED,
        help=advice,
    )
