"""Finding and replacing the tensors in a batch, whatever containers hold them.

The user's containers are only read. A copy is built without calling its class's methods, since a
class's own `__copy__` or `__setitem__` may write to the original, and its `__getitem__` may draw
random numbers.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from functools import lru_cache
from types import MappingProxyType, MemberDescriptorType, SimpleNamespace, new_class
from typing import Any

import numpy as np
from torch import Size, Tensor, nn

SMALL = 8192  # elements: targets are small, and images and masks are not
_MAX_DEPTH = 8
_PLAIN = (str, bytes, int, float, bool, type(None))
_CONTAINERS = (list, tuple, dict)
_LEAVES = (Tensor, np.ndarray, nn.Module, type, *_PLAIN)
_FIELD_LISTS = {"_fields", "_data_fields"}  # of Detectron2's and MMDetection's containers


def children(node: Any) -> dict[Any, Any]:
    """The node's items by index, key or attribute name. A leaf has none."""
    kind = type(node)
    if issubclass(kind, list | tuple):
        base: Any = list if issubclass(kind, list) else tuple
        # Polygons are long lists of numbers, and not worth walking at every step.
        is_numbers = base.__len__(node) > 16 and isinstance(base.__getitem__(node, 0), _PLAIN)
        return {} if is_numbers or kind is Size else dict(enumerate(base.__iter__(node)))
    if issubclass(kind, dict):
        return dict(dict.items(node))
    if issubclass(kind, _LEAVES):
        return {}
    if kind is MappingProxyType:
        return dict(node)
    attributes = _attributes(node)
    if issubclass(kind, Mapping) or is_dataclass(kind):
        return dict(attributes) or _slots(node)
    holds_tensors = any(issubclass(type(value), Tensor) for value in attributes.values())
    return dict(attributes) if holds_tensors or not _FIELD_LISTS.isdisjoint(attributes) else {}


def _attributes(node: Any) -> dict[str, Any]:
    try:
        return object.__getattribute__(node, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


def _slots(node: Any) -> dict[str, Any]:
    found = {}
    for base in type(node).__mro__:
        for name, slot in vars(base).items():
            if type(slot) is MemberDescriptorType:
                with suppress(AttributeError):  # it is not set
                    found[name] = slot.__get__(node)
    return found


@lru_cache(maxsize=256)
def _has_finalizer(kind: type) -> bool:
    return hasattr(kind, "__del__")


@lru_cache(maxsize=256)
def _without_finalizer(kind: type) -> Any:
    """The class for a copy, whose `__del__` must not free what the original still uses."""
    if not _has_finalizer(kind):
        return kind
    body = {"__slots__": (), "__module__": kind.__module__, "__del__": lambda _: None}
    return new_class(kind.__name__, (kind,), exec_body=lambda namespace: namespace.update(body))


@dataclass(slots=True)
class Parts:
    """A container's type and contents. `build` makes an instance of the user's class from them."""

    kind: type
    attributes: dict[str, Any]
    children: dict[Any, Any]

    @classmethod
    def of(cls, node: Any, children: dict[Any, Any]) -> "Parts":
        kind = type(node)
        if issubclass(kind, list | tuple | dict):
            return cls(kind, dict(_attributes(node)), children)
        return cls(dict if kind is MappingProxyType else kind, {}, children)

    def build(self) -> Any:
        kind, items = _without_finalizer(self.kind), self.children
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
            for name, value in items.items():
                if type(getattr(kind, name, None)) is MemberDescriptorType:  # a slot
                    object.__setattr__(copy, name, value)
                else:
                    _attributes(copy)[name] = value
        if self.attributes:  # some dicts repeat their items as attributes
            _attributes(copy).update({k: items.get(k, v) for k, v in self.attributes.items()})
        return copy


def blank_instance(kind: type) -> Any:
    try:
        return object.__new__(_without_finalizer(kind))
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
    finalized: Callable[[Any], Any] = lambda leaf: leaf,
    depth: int = 0,
) -> Any:
    """A new tree with each tensor changed. `join` makes the containers that are not built in.

    `finalized` replaces each leaf that has a `__del__`.
    """
    kind: type = type(node)
    if kind is Tensor or (kind not in _CONTAINERS and isinstance(node, Tensor)):
        return change(node)
    if depth == _MAX_DEPTH or kind in _PLAIN:
        return node
    depth += 1
    if kind is dict:  # the usual cases, for which speed matters
        return {
            key: change(v) if type(v) is Tensor else map_tensors(change, v, join, finalized, depth)
            for key, v in node.items()
        }
    if kind in _CONTAINERS and node and set(map(type, node)) == {Tensor}:
        return kind(map(change, node))
    if not (inside := children(node)):
        return finalized(node) if _has_finalizer(kind) else node
    if kind is list or kind is tuple:
        return kind([map_tensors(change, value, join, finalized, depth) for value in node])
    changed = {key: map_tensors(change, v, join, finalized, depth) for key, v in inside.items()}
    return join(node, changed)
