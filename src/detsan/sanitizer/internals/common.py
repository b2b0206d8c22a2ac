"""What the other modules here share."""

from typing import Any

import torch

Operator = Any  # torch._ops.OpOverload
Node = Any  # torch.autograd.graph.Node, whose useful attributes differ by subclass
Arguments = tuple[Any, ...]


class Unavailable(Exception):  # noqa: N818
    """This version of torch lacks a hook that we need."""


def need(owner: object, *names: str) -> None:
    for name in names:
        if not hasattr(owner, name):
            raise Unavailable(f"torch {torch.__version__} has no {name}")
