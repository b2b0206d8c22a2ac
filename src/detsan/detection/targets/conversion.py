"""Images and targets of any framework as NumPy arrays."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

_FIELDS = {"boxes": (4,), "labels": (), "masks": (0, 0), "keypoints": (0, 3)}


def target_to_numpy(target: Any) -> Any:
    if not isinstance(target, Mapping):
        return target
    fields = dict(target)
    for key in _FIELDS.keys() & fields.keys():
        # An empty list is valid for any field, so give it that field's shape.
        empty = isinstance(fields[key], list | tuple) and not fields[key]
        fields[key] = np.zeros((0, *_FIELDS[key])) if empty else to_numpy(fields[key])
    return fields


def to_numpy(value: Any) -> Any:
    """Convert to a numeric array. If that fails, return the value as is, for a rule to report."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        return (value.float() if "bfloat16" in str(value.dtype) else value).numpy()
    try:
        array = np.asarray(value)
    except ValueError:
        return value
    return array if array.dtype.kind in "biuf" else value


def are_mostly_relative(targets: Iterable[Any]) -> bool:
    boxes = [target.get("boxes") for target in targets if isinstance(target, dict)]
    values = [each.ravel() for each in boxes if isinstance(each, np.ndarray)]
    return bool(values) and 2 * sum((v <= 1.5).sum() for v in values) > sum(map(len, values))
