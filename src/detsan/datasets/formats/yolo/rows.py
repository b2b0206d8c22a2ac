"""One row of a YOLO label file: a class, then a box, a polygon or a pose in 0..1."""

import math
import re
from typing import NamedTuple

import msgspec
import numpy as np

from detsan.datasets import text
from detsan.datasets.formats.yolo.ultralytics import COORDINATE_RANGE
from detsan.datasets.keypoints import with_visibility
from detsan.datasets.text import InvalidRecordError
from detsan.detection.arrays import Flags, Floats
from detsan.detection.boxes import points_exceed_relative
from detsan.findings import Finding, counted
from detsan.findings.wording import numbers

KeypointShape = tuple[int, int]  # `kpt_shape`: the number of keypoints, and 2 or 3 values for each

DIGITS = 6  # the decimals that are written
_NUMBER = r"[-+]?[\d.,]+(?:e[-+]?\d+)?"
_ROW = re.compile(rf"\s*\d+(?:\.0*(?:e\+0+)?)?(?:[ \t]+{_NUMBER}){{4,}}\s*", re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"-?\d*,\d+")
_MAX_CLASS = 2**31
_SKIPPED = "To train on poses, Ultralytics skips the whole image as corrupt."


class LabelRow(NamedTuple):
    category: int
    box: list[float]  # cxcywh
    polygon: bytes  # as COCO's JSON
    keypoints: list[float]


def looks_like_labels(head: str) -> bool:
    return any(_ROW.fullmatch(line) for _, line in text.numbered_lines(head)[:3])


def parse_row(line: str, keypoints: bool) -> LabelRow:
    """Parse one row. Raises `InvalidRecordError` if it cannot be read."""
    category, values = read_numbers(line)
    if len(values) == 4 or (keypoints and len(values) > 4):
        return LabelRow(category, values[:4], b"", values[4:])
    if _has_keypoints(values):
        raise InvalidRecordError(
            "keypoints",
            f"a row looks like a box and {counted(len(values[4::3]), 'keypoint')}; to read it so, "
            f"put `kpt_shape: [{len(values[4::3])}, 3]` in a data.yaml",
        )
    if len(values) < 6:
        count = counted(len(values) + 1, "value")
        raise InvalidRecordError(
            "value-count", f"a row has {count}, but a box needs 5: class, x, y, width and height"
        )
    if not all(map(math.isfinite, values)):
        return LabelRow(category, [math.nan] * 4, b"", [])
    return LabelRow(category, polygon_box(values), msgspec.json.encode([values]), [])


def _has_keypoints(values: list[float]) -> bool:
    """Return whether a box is followed by x, y and visibility. No polygon in 0..1 has a 2."""
    visibilities = set(values[6::3])
    return len(values) % 3 == 1 and 2 in visibilities and visibilities <= {0, 1, 2}


def read_numbers(line: str) -> tuple[int, list[float]]:
    """Return the class of a row, and its other values."""
    words = line.partition("#")[0].split()
    try:
        category, *values = map(float, words)
    except ValueError:
        raise _not_numbers(line, words) from None
    if not (category.is_integer() and abs(category) < _MAX_CLASS):
        raise InvalidRecordError(
            "invalid-class", f"the class {text.quoted(words[0])} is not a class number"
        )
    return int(category), values


def polygon_box(values: list[float]) -> list[float]:
    """Return the cxcywh box around x, y, x, y, ..."""
    xs, ys = values[0::2], values[1::2]
    left, top, right, bottom = min(xs), min(ys), max(xs), max(ys)
    return [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]


def _not_numbers(line: str, words: list[str]) -> InvalidRecordError:
    if commas := [word for word in words if _DECIMAL_COMMA.fullmatch(word)]:
        return InvalidRecordError("decimal-comma", f"{text.quoted(commas[0])} has a decimal comma")
    if "," in line or ";" in line:
        message = f"{text.quoted(line)} is separated by commas or semicolons, not by spaces"
        return InvalidRecordError("wrong-separator", message)
    return InvalidRecordError("not-a-number", f"{text.quoted(line)} is not a row of numbers")


def unlabeled(shape: KeypointShape) -> list[float]:
    """Return a missing keypoint's values. With no visibility, only a negative value marks it."""
    return [0, 0, 0] if shape[1] == 3 else [-0.001, -0.001]


def are_refused(points: Floats) -> Flags:
    """Flag the (K, 2 or 3) keypoints for which Ultralytics skips an image."""
    low, high = COORDINATE_RANGE
    return np.asarray(~((points >= low).all(1) & (points[:, :2] <= high).all(1)))


def are_in_pixels(points: Floats) -> bool:
    """Return whether at least half of the labeled (K, 3) keypoints are far outside 0..1."""
    far = points_exceed_relative(points[points[:, 2] > 0, :2]).any(1)
    return bool(far.any() and far.mean() >= 0.5)


def check_keypoints(values: list[float], shape: KeypointShape) -> Finding | None:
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
    if are_in_pixels(with_visibility(points)):
        message = f"a row's keypoints seem to be in pixels, not in 0..1: {example}"
        return Finding("keypoint-units", message, certainty="likely", why=_SKIPPED)
    advice = (
        f"Write {' '.join(map(str, unlabeled(shape)))} for a keypoint that is not in the image."
    )
    if not np.isfinite(points[number]).all():
        return Finding("keypoint-not-finite", example, why=_SKIPPED, help=advice)
    return Finding("keypoint-outside-image", f"{example}, outside 0..1", why=_SKIPPED, help=advice)


def _wrong_count(count: int, shape: KeypointShape) -> Finding:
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


def format_number(value: float) -> str:
    """Format a number. Use one extra digit if needed, for a center between two corners."""
    return f"{value + 0.0:.{DIGITS + 1}f}".removesuffix("0")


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
