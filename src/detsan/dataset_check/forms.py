"""Finding the image and the target in whatever a Dataset returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from detsan.errors import DetsanError
from detsan.targets import BoxFormat
from detsan.targets.conversion import target_to_numpy, to_numpy

_IMAGE_KEYS = ("image", "img", "pixel_values")
_TARGET_KEYS = ("target", "labels", "objects")
_FORMATS: tuple[BoxFormat, ...] = ("xyxy", "xywh", "cxcywh")


@dataclass(frozen=True)
class ParsedSample:
    image: Any  # as the Dataset gave it
    target: Any
    box_format: BoxFormat | None = None  # where the sample's form tells


def parse_sample(sample: Any) -> ParsedSample:
    """Raises DetsanError for a form that holds no image, or nothing that could be a target."""
    image = target = None
    if isinstance(sample, Mapping):
        image = next((sample[key] for key in _IMAGE_KEYS if key in sample), None)
        inner = (sample[key] for key in _TARGET_KEYS if isinstance(sample.get(key), Mapping))
        target = next(inner, sample)
    elif isinstance(sample, list | tuple):
        rest = [part for part in sample if not isinstance(part, str)]  # some put the path first
        image, target = [*rest, None, None][:2]
        if len(rest) > 2 and _width(target) == 4:
            target = {"boxes": target, "labels": rest[2]}
    if getattr(to_numpy(image), "ndim", 0) not in (2, 3) or isinstance(target, int | None):
        raise DetsanError(
            f"a sample is {_describe(sample)}, and detsan needs an image with its boxes: "
            '(image, {"boxes": ..., "labels": ...}), (image, rows) or one dict'
        )
    return _with_target(image, target)


def _with_target(image: Any, target: Any) -> ParsedSample:
    if isinstance(target, Mapping):
        if "cls" in target and "bboxes" in target:  # Ultralytics
            fields = {"boxes": target["bboxes"], "labels": to_numpy(target["cls"]).reshape(-1)}
            return ParsedSample(image, fields, "cxcywh")
        stated = str(getattr(target.get("boxes"), "format", "")).rpartition(".")[2].lower()
        known = next((name for name in _FORMATS if name == stated), None)
        is_detr = "class_labels" in target or "orig_size" in target
        return ParsedSample(image, target, "cxcywh" if is_detr and not known else known)
    if isinstance(target, list) and all(isinstance(item, Mapping) for item in target):  # COCO's
        fields = {"boxes": [item.get("bbox") for item in target]}
        return ParsedSample(
            image, fields | {"labels": [i.get("category_id") for i in target]}, "xywh"
        )
    rows = to_numpy(target)
    if isinstance(rows, np.ndarray) and (not rows.size or _width(rows) in (5, 6)):
        rows = rows if rows.size else rows.reshape(0, 5)
        rows = rows[rows.any(1)]  # zeros are padding
        return ParsedSample(image, {"boxes": rows[:, -4:], "labels": rows[:, -5]}, "cxcywh")
    return ParsedSample(image, target)


def as_numpy(drawn: ParsedSample) -> tuple[Any, Any]:
    return to_numpy(drawn.image), target_to_numpy(drawn.target)


def _width(table: Any) -> int | None:
    shape: tuple[int, ...] = getattr(table, "shape", ())
    return int(shape[1]) if len(shape) == 2 else None


def _describe(sample: Any) -> str:
    if isinstance(sample, Mapping):
        return f"a dict of {', '.join(map(str, sample))}"
    if isinstance(sample, list | tuple):
        return f"({', '.join(type(part).__name__ for part in sample)})"
    return f"a {type(sample).__name__}"
