"""How the loss and the weights have grown, which tells divergence from a bad sample."""

import math
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from detsan.sanitizer import internals

_RECENT = 4
_RISING = 3.0
_EXPLODED = 100.0
_RUNAWAY = 10_000.0


class TrainingHistory:
    def __init__(self) -> None:
        self.first_loss: float | None = None
        self.recent: deque[float] = deque(maxlen=_RECENT)
        self._first_weights: list[tuple[Tensor, Tensor]] = []

    def add(self, loss: float) -> None:
        if self.first_loss is None:
            self.first_loss = loss
        self.recent.append(loss)

    def note_weights(self, weights: Sequence[Tensor]) -> None:
        """Keep the first sizes of a few weights. They stay on the device until they are needed."""
        if not self._first_weights:
            large = [w for w in weights if w.dim() > 1 and type(w) is torch.nn.Parameter]
            self._first_weights = [(w, _size(w)) for w in large[:: len(large) // 8 + 1]]

    def describe(self) -> str:
        if not self.recent:
            return "The weights have grown a hundredfold."
        shown = ", ".join(f"{loss:.3g}" for loss in self.recent)
        return f"The loss began at {self.first_loss or 0:.3g}; its last finite values were {shown}."

    @property
    def is_rising(self) -> bool:
        return bool(self.recent) and self.recent[-1] > _RISING * abs(self.first_loss or math.inf)

    @property
    def has_exploded(self) -> bool:
        if self.recent and self._growth(self.recent[-1]) > _EXPLODED:
            return True
        sizes = [(float(_size(weight)), float(first)) for weight, first in self._first_weights]
        return any(now > _EXPLODED * max(first, 1) for now, first in sizes)

    @property
    def is_running_away(self) -> bool:
        """One large loss is a hard batch; several in a row are not."""
        is_full = len(self.recent) == _RECENT
        return is_full and self._growth(min(map(abs, self.recent))) > _RUNAWAY

    def _growth(self, loss: float) -> float:
        return abs(loss) / max(abs(self.first_loss or 0), 1.0)


def _size(weight: Tensor) -> Tensor:
    size: Tensor = internals.local_values(weight.detach()).float().norm()
    return size
