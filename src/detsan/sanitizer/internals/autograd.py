"""The backward pass and its graph's nodes."""

from collections.abc import Sequence
from typing import Any

import torch

from detsan.sanitizer.internals.common import Node, need


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_builtin_gradient() -> bool:
    node = torch._C._current_autograd_node()
    return node is not None and not isinstance(node, torch.autograd.function.BackwardCFunction)


def running_node() -> Node | None:
    return torch._C._current_autograd_node()


def newest_node_number() -> int:
    """The number of the node that autograd made for the operator now running."""
    return int(torch._C._autograd._get_sequence_nr()) - 1


def node_number(node: Node) -> int:
    return int(node._sequence_nr())


def need_node_shapes() -> None:
    need(torch._C._functions.AccumulateGrad, "_input_metadata")


def shape_of(node: Node) -> Sequence[int] | None:
    """The shape of the first output of the node's operator, if known."""
    metadata = getattr(node, "_input_metadata", None)
    return metadata[0].shape if metadata else None


def saved_by(node: Node, name: str) -> Any:
    """The value that the node saved under `name`.

    Returns None for a tensor under saved-tensor hooks, as in gradient checkpointing, because
    unpacking it would run the user's code again.
    """
    if getattr(getattr(node, f"_raw_saved_{name}", None), "unpack_hook", None) is not None:
        return None
    return getattr(node, f"_saved_{name}", None)
