"""How the loss and the weights have grown, which tells divergence from a bad sample."""

import weakref
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from detsan.divergence import EXPLODED, LossTrend
from detsan.sanitizer import internals

_RECENT = 4
_WEIGHTS_KEPT = 8


class TrainingHistory:
    """The history of one optimizer."""

    def __init__(self) -> None:
        self.trend = LossTrend()
        self.first_loss: float | None = None
        self.recent: deque[float] = deque(maxlen=_RECENT)
        self._first_norms: list[tuple[weakref.ref[Tensor], Tensor]] = []

    def add(self, loss: float) -> None:
        if self.first_loss is None:
            self.first_loss = loss
        self.recent.append(loss)
        self.trend.add(loss)

    def note_weights(self, weights: Sequence[Tensor]) -> None:
        """Keep the first norms of a few weights. They stay on the device until they are needed."""
        large = [w for w in weights if w.dim() > 1 and type(w) is torch.nn.Parameter]
        chosen = large[:: len(large) // _WEIGHTS_KEPT + 1]
        self._first_norms = [(weakref.ref(weight), _norm(weight)) for weight in chosen]

    def describe(self) -> str:
        if not self.recent:
            return "The weights have grown a hundredfold."
        shown = ", ".join(f"{loss:.3g}" for loss in self.recent)
        return f"The loss began at {self.first_loss or 0:.3g}; its last finite values were {shown}."

    @property
    def has_exploded(self) -> bool:
        weights = ((weight(), first) for weight, first in self._first_norms)
        norms = ((float(_norm(w)), float(first)) for w, first in weights if w is not None)
        return self.trend.has_exploded or any(now > EXPLODED * max(was, 1) for now, was in norms)


def _norm(weight: Tensor) -> Tensor:
    norm: Tensor = internals.local_values(weight.detach()).float().norm()
    return norm
