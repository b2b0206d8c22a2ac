"""Finding and replacing the tensors in a batch, whatever containers hold them.

The user's containers are only read. A copy is built without calling its class's methods, since a
class's own `__copy__` or `__setitem__` may write to the original.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Size, Tensor, nn

SMALL = 8192  # elements: targets are small, and images and masks are not
_MAX_DEPTH = 8
_PLAIN = (str, bytes, int, float, bool, type(None))
_LEAVES = (Tensor, np.ndarray, nn.Module, type, *_PLAIN)
_FIELD_LISTS = {"_fields", "_data_fields"}  # of Detectron2's and MMDetection's containers


def children(node: Any) -> dict[Any, Any]:
    """The node's items by index, key or attribute name. A leaf has none."""
    if isinstance(node, list | tuple):
        # Polygons are long lists of numbers, and not worth walking at every step.
        is_numbers = (len(node) > 16 and isinstance(node[0], _PLAIN)) or type(node) is Size
        return {} if is_numbers else dict(enumerate(node))
    if isinstance(node, dict):
        return dict(dict.items(node))
    if isinstance(node, _LEAVES):
        return {}
    attributes = getattr(node, "__dict__", {})
    if isinstance(node, Mapping):
        return dict(attributes or node)
    if fields := getattr(type(node), "__dataclass_fields__", None):
        return dict(attributes) or {f: getattr(node, f) for f in fields if hasattr(node, f)}
    holds_tensors = any(isinstance(value, Tensor) for value in attributes.values())
    return dict(attributes) if holds_tensors or not _FIELD_LISTS.isdisjoint(attributes) else {}


@dataclass(slots=True)
class Parts:
    """A container's type and contents. `build` makes an instance of the user's class from them."""

    kind: type[Any]
    attributes: dict[str, Any]
    children: dict[Any, Any]

    @classmethod
    def of(cls, node: Any, children: dict[Any, Any]) -> "Parts":
        attributes = getattr(node, "__dict__", None)
        if isinstance(node, list | tuple | dict):
            return cls(type(node), dict(attributes or ()), children)
        return cls(type(node) if attributes or is_dataclass(node) else dict, {}, children)

    def build(self) -> Any:
        kind, items = self.kind, self.children
        if issubclass(kind, tuple):
            return tuple.__new__(kind if hasattr(kind, "_make") else tuple, items.values())
        if kind is dict or kind is list:
            return items if kind is dict else list(items.values())
        if issubclass(kind, list):
            copy: Any = list.__new__(kind)
            list.extend(copy, items.values())
        elif issubclass(kind, dict):
            base: Any = OrderedDict if issubclass(kind, OrderedDict) else dict
            copy = dict.__new__(kind) if base is dict else base.__new__(kind)
            for key, value in items.items():
                base.__setitem__(copy, key, value)
        else:
            copy = blank_instance(kind)
            if hasattr(copy, "__dict__"):
                vars(copy).update(items)
            else:  # a dataclass with slots
                for name, value in items.items():
                    object.__setattr__(copy, name, value)
        if self.attributes:  # some dicts repeat their items as attributes
            vars(copy).update({k: items.get(k, v) for k, v in self.attributes.items()})
        return copy


def blank_instance(kind: type[Any]) -> Any:
    try:
        return object.__new__(kind)
    except TypeError:  # a class with a base in native code
        return SimpleNamespace()


def rebuild(node: Any, replaced: dict[Any, Any]) -> Any:
    """A new container like `node`, with these children."""
    return Parts.of(node, replaced).build()


def tensors_in(node: Any, depth: int = 0) -> Iterator[Tensor]:
    if isinstance(node, Tensor):
        yield node
    elif depth < _MAX_DEPTH:
        for child in children(node).values():
            yield from tensors_in(child, depth + 1)


def map_tensors(
    change: Callable[[Tensor], Any],
    node: Any,
    join: Callable[[Any, dict[Any, Any]], Any] = rebuild,
    depth: int = 0,
) -> Any:
    """A new tree with each tensor changed. `join` makes the containers that are not built in."""
    if isinstance(node, Tensor):
        return change(node)
    if depth == _MAX_DEPTH:
        return node
    kind = type(node)
    if kind is dict:  # the usual case, for which speed matters
        return {key: map_tensors(change, value, join, depth + 1) for key, value in node.items()}
    if not (inside := children(node)):
        return node
    if kind is list or kind is tuple:
        return kind([map_tensors(change, value, join, depth + 1) for value in node])
    return join(node, {key: map_tensors(change, v, join, depth + 1) for key, v in inside.items()})
