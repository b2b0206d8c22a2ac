"""How the loss and the weights have grown, which tells divergence from a bad sample."""

import weakref
from collections import deque

import torch
from torch import Tensor
from torch.optim import Optimizer

from detsan.divergence import EXPLODED, LossTrend
from detsan.sanitizer import internals

_RECENT = 4
_WEIGHTS_KEPT = 8
_COLLAPSED_STEPS = 3


class TrainingHistory:
    """The history of one optimizer."""

    def __init__(self, optimizer: Optimizer | None = None) -> None:
        self.trend = LossTrend()
        self.first_loss: float | None = None
        self.recent: deque[float] = deque(maxlen=_RECENT)
        self._zero_steps = 0  # in a row, whose loss was exactly 0
        # Not the weights themselves: torch cannot swap a tensor that has a weak reference.
        self._optimizer = weakref.ref(optimizer) if optimizer else None
        self._group_count = len(optimizer.param_groups) if optimizer else 0
        self._first_norms = self._norms()  # they stay on the device until they are needed

    def add(self, loss: float) -> None:
        if self.first_loss is None:
            self.first_loss = loss
        self.recent.append(loss)
        self.trend.add(loss)
        self._zero_steps = 0 if loss else self._zero_steps + 1

    def describe(self) -> str:
        if not self.recent:
            return "The weights have grown a hundredfold."
        if len(self.recent) == 1:
            return f"The loss was {self.recent[0]:.3g} before the first update."
        shown = ", ".join(f"{loss:.3g}" for loss in self.recent)
        return f"The loss began at {self.first_loss or 0:.3g}; its last finite values were {shown}."

    @property
    def has_exploded(self) -> bool:
        pairs = zip(self._norms(), self._first_norms, strict=False)
        has_grown = (float(now) > EXPLODED * max(float(first), 1) for now, first in pairs)
        return self.trend.has_exploded or any(has_grown)

    @property
    def has_just_collapsed(self) -> bool:
        """Whether huge weights have saturated the outputs, so that the loss stays at 0."""
        return self._zero_steps == _COLLAPSED_STEPS and self.has_exploded

    def _norms(self) -> list[Tensor]:
        """The norms of a few weights, of the groups that the optimizer began with."""
        optimizer = self._optimizer() if self._optimizer else None
        groups = optimizer.param_groups[: self._group_count] if optimizer else []
        weights = [weight for group in groups for weight in group["params"]]
        large = [w for w in weights if type(w) is torch.nn.Parameter and w.dim() > 1]
        chosen = large[:: len(large) // _WEIGHTS_KEPT + 1]
        return [internals.local_values(weight.detach()).float().norm() for weight in chosen]
