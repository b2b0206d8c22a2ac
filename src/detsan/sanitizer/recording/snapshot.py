"""Keeping a step's inputs, so that the step can be run again if it fails."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from detsan.sanitizer import internals
from detsan.sanitizer.recording.trees import SMALL, map_tensors


class Snapshot:
    """Containers and small tensors are copied, since scripts change targets in place. Large
    tensors are only referred to. Nothing here keeps an autograd graph alive.
    """

    def __init__(self, tree: Any) -> None:
        self._shared: list[tuple[Tensor, int]] = []
        self.tree = map_tensors(self._keep, tree)

    @property
    def intact(self) -> bool:
        return all(internals.version_of(tensor) == version for tensor, version in self._shared)

    def fresh(self) -> Any:
        """A copy that is safe to hand to the script."""
        return map_tensors(_copy, self.tree)

    def _keep(self, tensor: Tensor) -> Tensor:
        needs_grad = tensor.requires_grad
        if tensor.numel() <= SMALL:
            kept = (tensor.detach() if needs_grad else tensor).clone()
        else:
            kept = tensor.detach()  # another object, so that we can tell when the script's dies
            self._shared.append((kept, internals.version_of(kept)))
        return kept.requires_grad_() if needs_grad else kept


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


@dataclass(frozen=True)
class RandomState:
    cpu: Tensor
    cuda: Tensor | None

    @classmethod
    def now(cls) -> "RandomState":
        on_cuda = torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing()
        return cls(torch.get_rng_state(), torch.cuda.get_rng_state() if on_cuda else None)

    def restore(self) -> None:
        torch.set_rng_state(self.cpu)
        if self.cuda is not None:
            torch.cuda.set_rng_state(self.cuda)

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        before = RandomState.now()
        self.restore()
        try:
            yield
        finally:
            before.restore()
