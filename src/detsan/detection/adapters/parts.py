"""Questions that adapters ask about the parts of a batch. None of them reads a tensor's values."""

from collections.abc import Iterable, Mapping
from functools import cache
from types import FunctionType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detsan.detection.adapters.adapter import Target


def is_array(value: Any, *ndims: int) -> bool:
    """Whether it is a tensor or an array with one of these numbers of axes, and no prediction."""
    if getattr(value, "requires_grad", False) or getattr(value, "is_nested", False):
        return False
    if not hasattr(value, "shape"):
        return False
    return len(value.shape) in ndims


def is_list_of(part: Any, kind: Any) -> bool:
    """Whether it is a list or a tuple of one or more items, all of this kind."""
    if not (isinstance(part, list | tuple) and part):
        return False
    # The items are nearly always of one type, and an abstract class is slow to test for.
    return all(issubclass(own, kind) for own in set(map(type, part)))


def plain(node: Any) -> Any:
    """The node, or what it stores if it is a mapping whose `__getitem__` is the user's code.

    That code may decode a field and draw random numbers. A list of such mappings is converted too.
    """
    kind: type = type(node)
    first: type = type(node[0]) if (kind is list or kind is tuple) and node else object
    if _has_own_getter(first):
        return kind(map(plain, node))
    if not _has_own_getter(kind):
        return node
    if issubclass(kind, dict):
        return dict(dict.items(node))
    attributes = getattr(node, "__dict__", {})
    inner = [value for value in attributes.values() if isinstance(value, dict)]
    return plain(inner[0]) if len(inner) == 1 else attributes  # one, as in `UserDict`


@cache
def _has_own_getter(kind: type) -> bool:
    return issubclass(kind, Mapping) and isinstance(kind.__getitem__, FunctionType)


def first_of(fields: Mapping[Any, Any], keys: Iterable[str]) -> Any:
    for key in keys:
        if key in fields:
            return fields[key]
    return None


def target_of(**fields: Any) -> dict[str, Any]:
    """A target with those of the fields that are not None."""
    return {key: value for key, value in fields.items() if value is not None}


@cache
def library_of(kind: type, *methods: str) -> str | None:
    """The package that defines all of these methods of a class, if one package does."""
    owners = (next((base for base in kind.__mro__ if m in vars(base)), None) for m in methods)
    libraries = {owner.__module__.partition(".")[0] for owner in owners if owner}
    return libraries.pop() if len(libraries) == 1 else None


def is_whole(column: NDArray[Any]) -> bool:
    return bool((column == column.round()).all())


def without_padding(target: Target) -> Target:
    """A NumPy target without the rows that only fill it up to a fixed length.

    Such a row has a negative label, or a box of no width and no height. NaN counts as padding only
    in the last rows, since elsewhere it is a corrupt box.
    """
    boxes = target.get("boxes")
    if not (isinstance(boxes, np.ndarray) and boxes.shape[1:] == (4,)):
        return target
    is_point = (boxes[:, 2:] == 0).all(1) | (boxes == boxes[:, :1]).all(1)
    padding = is_point | np.logical_and.accumulate(np.isnan(boxes[::-1]).all(1))[::-1]
    labels = target.get("labels")
    if isinstance(labels, np.ndarray) and labels.shape == padding.shape:
        padding |= labels < 0
    if not padding.any():
        return target
    return {
        key: value[~padding]
        for key, value in target.items()
        if isinstance(value, np.ndarray) and value.shape[:1] == padding.shape
    }
