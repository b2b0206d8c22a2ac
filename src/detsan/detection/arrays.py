"""Arrays and tensors of any framework, and the containers that hold them.

Only `to_numpy` and `is_whole` read values. Nothing here imports torch or runs the user's code.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from types import FunctionType
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Integers = NDArray[np.integer[Any]]
Flags = NDArray[np.bool_]

SEQUENCES = (list, tuple)  # faster to test for than `list | tuple`, which is built at each use

_MAX_DEPTH = 4
_MAX_PARTS = 16  # a longer list has one item per image, and is not searched item by item
_MAX_CHANNELS = 16
MIN_IMAGE_SIDE = 8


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


def dtype_name(array: Any) -> str:
    return _name_of(array.dtype)


@cache
def _name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def is_float(array: Any) -> bool:
    return "float" in dtype_name(array)


def is_whole(values: NDArray[Any]) -> bool:
    return bool((values == values.round()).all())


def is_array(value: Any, *ndims: int) -> bool:
    """Whether it is a tensor or an array with one of these numbers of axes, and no prediction."""
    if getattr(value, "requires_grad", False) or getattr(value, "is_nested", False):
        return False
    return hasattr(value, "shape") and len(value.shape) in ndims


def has_image_shape(value: Any, ndim: int) -> bool:
    """Whether it may be one channels-first image (3 axes), or a stack of them (4 axes)."""
    shape = () if getattr(value, "is_nested", False) else getattr(value, "shape", ())
    if not isinstance(shape, tuple) or len(shape) != ndim or getattr(value, "grad_fn", None):
        return False
    return bool(shape[-3] <= _MAX_CHANNELS and min(shape[-2], shape[-1]) >= MIN_IMAGE_SIDE)


def is_image_list(part: Any) -> bool:
    """Whether it is a list or a tuple of one or more channels-first images."""
    if not (isinstance(part, SEQUENCES) and part and has_image_shape(part[0], 3)):
        return False
    by_shape = {getattr(item, "shape", None): item for item in part}  # most batches have only one
    return all(has_image_shape(item, 3) for item in by_shape.values())


def is_list_of(part: Any, kind: Any) -> bool:
    """Whether it is a list or a tuple of one or more items, all of this kind."""
    if not (isinstance(part, SEQUENCES) and part and issubclass(type(part[0]), kind)):
        return False
    # The items are nearly always of one type, and an abstract class is slow to test for.
    kinds = set(map(type, part))
    return len(kinds) == 1 or all(issubclass(each, kind) for each in kinds)


def first_of(fields: Mapping[Any, Any], keys: Iterable[str]) -> Any:
    for key in keys:
        if key in fields:
            return fields[key]
    return None


def plain(node: Any) -> Any:
    """Return the node, or what it stores if it is a mapping whose `__getitem__` is the user's code.

    That code may decode a field and draw random numbers. A list of such mappings is converted too.
    """
    kind: type = type(node)
    first: type = type(node[0]) if (kind is list or kind is tuple) and node else object
    if _has_custom_getter(first):
        return kind(map(plain, node))
    if not _has_custom_getter(kind):
        return node
    if issubclass(kind, dict):
        return dict(dict.items(node))
    attributes = getattr(node, "__dict__", {})
    inner = [value for value in attributes.values() if isinstance(value, dict)]
    return plain(inner[0]) if len(inner) == 1 else attributes  # one, as in `UserDict`


@cache
def _has_custom_getter(kind: type) -> bool:
    return issubclass(kind, Mapping) and isinstance(kind.__getitem__, FunctionType)


def parts_of(node: Any, depth: int = 0) -> list[Any]:
    """Return the node, and then whatever its dicts, tuples and short lists hold."""
    parts = [node := plain(node)]
    inside: Iterable[Any] = ()
    if isinstance(node, SEQUENCES):
        # A list of like items holds single images' targets, and none of them is a batch.
        inside = node if len(node) <= _MAX_PARTS and not _is_per_image(node) else ()
    elif isinstance(node, Mapping):
        inside = node.values()
    for child in inside if depth < _MAX_DEPTH else ():
        parts += parts_of(child, depth + 1)
    return parts


def _is_per_image(items: Sequence[Any]) -> bool:
    if len(items) < 2:
        return False
    if is_list_of(items, Mapping):
        keys = items[0].keys()
        return all(item.keys() == keys for item in items)
    if len(items) > 4 and is_image_list(items):
        return True  # a shorter one may be (images, padded boxes), whose shapes can look alike
    return all(is_array(item, 2) and item.shape[1] == items[0].shape[1] for item in items)
