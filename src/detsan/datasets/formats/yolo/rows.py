"""Parses one row of a YOLO label file: a class, then a box or polygon in 0..1 coordinates."""

import math
import re
from typing import NamedTuple

import msgspec

from detsan.datasets import text
from detsan.datasets.text import InvalidRecordError
from detsan.findings import counted

_NUMBER = r"[-+]?[\d.,]+(?:e[-+]?\d+)?"
_ROW = re.compile(rf"\s*\d+(?:\.0*(?:e\+0+)?)?(?:[ \t]+{_NUMBER}){{4,}}\s*", re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"-?\d*,\d+")
_MAX_CLASS = 2**31


class Row(NamedTuple):
    category: int
    box: list[float]  # cxcywh
    polygon: bytes  # as COCO's JSON
    keypoints: list[float]


def looks_like_labels(head: str) -> bool:
    return any(_ROW.fullmatch(line) for _, line in text.numbered_lines(head)[:3])


def parse_row(line: str, keypoints: bool) -> Row:
    """Parse one row. Raises `InvalidRecordError` if it cannot be read."""
    category, values = read_numbers(line)
    if len(values) == 4 or (keypoints and len(values) > 4):
        return Row(category, values[:4], b"", values[4:])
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
        return Row(category, [math.nan] * 4, b"", [])
    return Row(category, polygon_box(values), msgspec.json.encode([values]), [])


def _has_keypoints(values: list[float]) -> bool:
    """Whether a box is followed by x, y and visibility. No polygon in 0..1 has a 2."""
    visibilities = set(values[6::3])
    return len(values) % 3 == 1 and 2 in visibilities and visibilities <= {0, 1, 2}


def read_numbers(line: str) -> tuple[int, list[float]]:
    """The class of a row, and its other values."""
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
    """The cxcywh box around x, y, x, y, ..."""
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
