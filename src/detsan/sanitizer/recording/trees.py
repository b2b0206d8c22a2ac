"""Finding and replacing the tensors in a batch, whatever containers hold them."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor, nn

SMALL = 8192  # elements: targets are small, and images and masks are not
_MAX_DEPTH = 8
_PLAIN = (str, bytes, int, float, bool, type(None))


def children(node: Any) -> dict[Any, Any]:
    """By index, key or attribute name. A leaf has none."""
    if isinstance(node, list | tuple):
        # Polygons are long lists of numbers, and not worth walking at every step.
        return {} if len(node) > 16 and isinstance(node[0], _PLAIN) else dict(enumerate(node))
    if isinstance(node, Mapping):
        return dict(node)
    if isinstance(node, (Tensor, nn.Module, type, *_PLAIN)):
        return {}
    attributes = getattr(node, "__dict__", {})
    # DETR's NestedTensor has its tensors as attributes, and Detectron2's Instances as fields.
    holds_tensors = any(isinstance(value, Tensor) for value in attributes.values())
    return dict(attributes) if holds_tensors or "_fields" in attributes else {}


def rebuild(node: Any, replaced: dict[Any, Any]) -> Any:
    """A container like `node`, with these children."""
    if isinstance(node, tuple):
        return getattr(node, "_make", tuple)(replaced.values())
    if type(node) is dict or (isinstance(node, Mapping) and not isinstance(node, MutableMapping)):
        return replaced
    twin = copy.copy(node)
    for key, value in replaced.items():
        (twin if isinstance(node, list | Mapping) else vars(twin))[key] = value
    return twin


def tensors_in(node: Any, depth: int = 0) -> Iterator[Tensor]:
    if isinstance(node, Tensor):
        yield node
    elif depth < _MAX_DEPTH:
        for child in children(node).values():
            yield from tensors_in(child, depth + 1)


def map_tensors(change: Callable[[Tensor], Any], node: Any, depth: int = 0) -> Any:
    if isinstance(node, Tensor):
        return change(node)
    if type(node) is dict and depth < _MAX_DEPTH:  # the usual case, for which speed matters
        return {key: map_tensors(change, value, depth + 1) for key, value in node.items()}
    inside = children(node) if depth < _MAX_DEPTH else {}
    if not inside:
        return node
    return rebuild(node, {key: map_tensors(change, v, depth + 1) for key, v in inside.items()})
