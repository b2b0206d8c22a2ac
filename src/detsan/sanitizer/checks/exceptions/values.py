"""Summaries of the script's values, made without running any of its code."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

import numpy as np
from torch import Tensor

from detsan.detection.arrays import Floats, dtype_name, has_image_shape, is_whole, to_numpy
from detsan.detection.images import channels_first
from detsan.findings.wording import counted, listed, numbers
from detsan.sanitizer.recording.peeking import is_readable, reduced
from detsan.sanitizer.recording.trees import SMALL, children

Kind = Literal["none", "number", "text", "tensor", "array", "pillow", "list", "tuple", "dict"]

_MAX_DEPTH = 3
_MAX_ITEMS = 64
_MAX_SHOWN = 6
_MAX_KEY_LENGTH = 60
_ROW_LENGTHS = (4, 5, 6)  # a box, perhaps with its class and its image


@dataclass(frozen=True)
class Value:
    """What is kept of a value. It can be pickled, to leave a worker."""

    kind: Kind
    text: str  # such as "a float32 tensor of shape (0, 4)"
    shape: tuple[int, ...] = ()  # a container has only its length
    keys: tuple[str, ...] = ()
    boxes: Floats | None = None  # (N, 4), if it may hold boxes
    size_hw: tuple[int, int] | None = None  # if it may be an image
    is_fields: bool = False  # the words of one line of numbers
    has_blank_mask: bool = False

    @property
    def is_empty(self) -> bool:
        """Whether it is an empty list or array. Empty tuples and dicts are mostly `*args`."""
        return self.kind in ("tensor", "array", "list") and 0 in self.shape

    @property
    def is_empty_image(self) -> bool:
        return self.is_empty and len(self.shape) == 3 and self.shape[2] in (1, 3)

    @property
    def has_no_rows(self) -> bool:
        return self.is_empty and not self.is_empty_image


def is_pillow(value: Any) -> bool:
    module = sys.modules.get("PIL.Image")
    return module is not None and issubclass(type(value), module.Image)


def parts_in(value: Any, depth: int = 0) -> Iterator[Any]:
    """Yield the value and the first things that it holds, all reduced."""
    yield (value := reduced(value))
    if depth < _MAX_DEPTH and type(value) in (dict, list, tuple):
        for child in islice(children(value).values(), _MAX_ITEMS):
            yield from parts_in(child, depth + 1)


def shown_key(key: Any) -> str:
    if type(key := reduced(key)) is str:
        return repr(key[:_MAX_KEY_LENGTH])
    return repr(key) if type(key) in (int, float, type(None)) else f"<{type(key).__name__}>"


def shown_keys(keys: Any) -> str:
    """The first of some keys or names: "'a', 'b' and 3 more"."""
    first = [shown_key(key) for key in islice(keys, _MAX_SHOWN)]
    return listed(first + [""] * (len(keys) - len(first)), _MAX_SHOWN) or "nothing"


def summarize(value: Any) -> Value | None:
    """Return the summary of data. Modules, functions and other objects have none."""
    kind = type(value := reduced(value))
    if value is None:
        return Value("none", "None")
    if kind in (int, float, bool):
        return Value("number", f"{value:.6g}" if kind is float else str(value)[:_MAX_KEY_LENGTH])
    if kind is str:  # its text may be a password
        return Value("text", f"a string of {counted(len(value), 'character')}")
    if kind is dict:
        keys = tuple(key for key in islice(value, _MAX_ITEMS) if type(key) is str)
        text = f"a dict with {shown_keys(value)}" if value else "an empty dict"
        return Value("dict", text, (len(value),), keys)
    if kind in (list, tuple):
        return _of_sequence(value)
    if is_pillow(value):
        size = object.__getattribute__(value, "__dict__").get("_size")
        return Value(
            "pillow", "a Pillow image", size_hw=size[::-1] if type(size) is tuple else None
        )
    return _of_array(value) if is_readable(value) else None


def _of_sequence(items: Any) -> Value:
    name: Kind = "list" if type(items) is list else "tuple"
    text = f"a {name} of {counted(len(items), 'item')}" if items else f"an empty {name}"
    if 0 < len(items) <= _MAX_SHOWN and len(row := _numbers_in(items)) == len(items):
        return Value(name, numbers(row), (len(items),), boxes=_boxes_in(np.array([row], float)))
    rows = [_numbers_in(item) for item in items[:_MAX_ITEMS]]
    is_table = len(set(map(len, rows))) == 1
    boxes = _boxes_in(np.array(rows, float)) if is_table else None
    is_fields = len(items) > 1 and all(type(word) is str for word in items[:_MAX_ITEMS])
    is_fields = is_fields and items[-1].strip().replace(".", "", 1).isdigit()
    return Value(name, text, (len(items),), boxes=boxes, is_fields=is_fields)


def _numbers_in(row: Any) -> list[float]:
    """Return the numbers of a short row. A class name among them is left out."""
    if type(row := reduced(row)) not in (list, tuple) or len(row) > _MAX_SHOWN:
        return []
    return [item for item in map(reduced, row) if type(item) in (int, float)]


def _of_array(array: Any) -> Value:
    name: Kind = "tensor" if type(array) is Tensor else "array"
    shape, dtype = tuple(array.shape), dtype_name(array)
    text = f"{'an' if dtype.startswith('int') else 'a'} {dtype} {name} of shape {shape}"
    boxes = size_hw = None
    if len(shape) in (1, 2) and 0 < np.prod(shape) <= SMALL and shape[-1] in _ROW_LENGTHS:
        boxes = _boxes_in(np.atleast_2d(to_numpy(array)).astype(float))
    if len(shape) == 3 and has_image_shape(image := channels_first(array), 3):
        size_hw = image.shape[1], image.shape[2]
    has_blank_mask = False
    if dtype in ("bool", "uint8") and len(shape) in (2, 3) and min(shape[-2:]) > _MAX_SHOWN:
        has_blank_mask = not to_numpy(array).any((-2, -1)).all()
    return Value(name, text, shape, boxes=boxes, size_hw=size_hw, has_blank_mask=has_blank_mask)


def _boxes_in(table: Floats) -> Floats | None:
    """Return a table's first four columns, or its last four if only the others are whole."""
    if table.shape[1] not in _ROW_LENGTHS:
        return None
    return table[:, -4:] if is_whole(table[:, :-4]) and not is_whole(table[:, -1]) else table[:, :4]
