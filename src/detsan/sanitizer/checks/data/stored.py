"""Finding the boxes that a dataset stores for one index, without loading that sample."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from inspect import getattr_static
from itertools import islice
from pathlib import PurePath
from types import FunctionType
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from detsan.detection.targets.objects import Floats
from detsan.sanitizer.attribution.naming import layers_of
from detsan.sanitizer.recording.readback import read_arrays

_MAX_DEPTH = 4
_MAX_ITEMS = 32  # of one container
_MAX_ROWS = 2048
_MAX_ARRAYS = 64
_COLUMNS = (4, 5, 6)  # a box, with or without a class and an image


@dataclass(frozen=True)
class Stored:
    values: Floats  # a copy, with 4 to 6 columns
    owner: type  # of the dataset that holds it
    record: int  # the id of what is stored for this index, or of the array that has it as a row


def stored_boxes(dataset: Any, index: int) -> dict[str, Stored]:
    """Whatever looks like boxes in the dataset's tables, by the expression that gives it."""
    found: dict[str, Stored] = {}
    for layer, own_index in layers_of(dataset, index):
        tables = dict(_tables(layer))
        records = list(_records(tables, [own_index]))
        # A list of ids or of file names may give the key to a dict.
        keys = [key for _, record, _ in records for key in _keys_in(record)]
        records += _records({n: t for n, t in tables.items() if isinstance(t, dict)}, keys)
        arrays = (
            (path, Stored(values, type(layer), identity))
            for name, record, identity in records
            for path, values in _arrays(name, record, 0)
        )
        found.update(islice(arrays, _MAX_ARRAYS))
    return found


def _tables(dataset: Any) -> Iterator[tuple[str, Any]]:
    """The dataset's attributes, theirs (as with pycocotools), and the globals that it reads."""
    for name, value in _attributes(dataset):
        yield f"self.{name}", value
        if not isinstance(value, Dataset):
            yield from ((f"self.{name}.{key}", own) for key, own in _attributes(value))
    load = getattr(type(dataset), "__getitem__", None)
    if isinstance(load, FunctionType):
        for name in load.__code__.co_names:
            yield name, getattr_static(type(dataset), name, load.__globals__.get(name))


def _keys_in(record: Any) -> Iterator[Any]:
    values = dict.values(record) if isinstance(record, dict) else [record]
    return (
        key
        for key in islice(values, _MAX_ITEMS)
        if isinstance(key, int | str | np.integer | PurePath)
    )


def _records(tables: dict[str, Any], keys: list[Any]) -> Iterator[tuple[str, Any, int]]:
    for name, table in tables.items():
        for key in keys:
            if isinstance(table, dict):
                record = dict.get(table, key)  # a defaultdict would add the key
                yield f"{name}[{key!r}]", record, id(record)
            elif type(table) in (list, tuple) and key < len(table):
                yield f"{name}[{key}]", table[key], id(table[key])
            elif _is_array(table) and table.ndim and key < len(table):
                yield f"{name}[{key}]", table[key], id(table)


def _arrays(path: str, node: Any, depth: int) -> Iterator[tuple[str, Floats]]:
    inside: Iterable[tuple[str, Any]] = ()
    if _is_array(node):
        if node.ndim in (1, 2) and node.shape[-1] in _COLUMNS and len(node) <= _MAX_ROWS:
            values = read_arrays([node], together=False)[0] if isinstance(node, Tensor) else node
            if values.dtype.kind in "iuf":
                yield path, values.astype(float)
    elif isinstance(node, dict):
        inside = ((f"{path}[{key!r}]", value) for key, value in dict.items(node))
    elif not isinstance(node, list | tuple):
        inside = ((f"{path}.{name}", value) for name, value in _attributes(node))
    elif len(node) in _COLUMNS and all(isinstance(v, int | float | np.number) for v in node):
        yield path, np.array(node, float)
    else:
        inside = ((f"{path}[{n}]", value) for n, value in enumerate(node))
    for name, child in islice(inside, _MAX_ITEMS if depth < _MAX_DEPTH else 0):
        yield from _arrays(name, child, depth + 1)


def _attributes(value: Any) -> list[tuple[str, Any]]:
    try:
        return list(object.__getattribute__(value, "__dict__").items())  # no lazy proxy is woken
    except AttributeError:
        return []


def _is_array(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_cpu and not (value.is_sparse or value.is_nested or value.is_complex())
    return isinstance(value, np.ndarray)
