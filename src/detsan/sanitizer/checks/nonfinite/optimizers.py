"""What the check keeps of each optimizer: how its loss has grown, and a step that may be undone."""

import math
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from detsan.divergence import EXPLODED, LossTrend
from detsan.sanitizer import internals
from detsan.sanitizer.recording.readback import all_finite
from detsan.sanitizer.recording.trees import tensors_in

_RECENT = 4
_WEIGHTS_KEPT = 8
_COLLAPSED_STEPS = 3
_SEARCH_STEPS = 4
_SEARCH_GROWTH = 100.0
_SAME_FACTOR = 0.05  # the tolerance of its logarithm, which a polynomial warm-up soon leaves


class RateHistory:
    """The latest learning rate, and for how long it has grown by one factor."""

    def __init__(self) -> None:
        self.latest: float | None = None
        self._log_factor, self._steps = 0.0, 0

    def add(self, rate: object) -> None:
        if not isinstance(rate, int | float):  # reading a tensor may wait for its device
            return
        earlier, self.latest = self.latest, float(rate)
        growth = math.log(rate / earlier) if earlier and rate > earlier > 0 else 0.0
        if growth and math.isclose(growth, self._log_factor, rel_tol=_SAME_FACTOR):
            self._steps += 1
        else:
            self._log_factor, self._steps = growth, 1

    @property
    def is_searching(self) -> bool:
        """Whether the rate runs through orders of magnitude, as a learning-rate finder's does."""
        has_grown = self._steps * self._log_factor >= math.log(_SEARCH_GROWTH)
        return has_grown and self._steps >= _SEARCH_STEPS


class TrainingHistory:
    """The history of one optimizer."""

    def __init__(self, optimizer: Optimizer | None = None) -> None:
        self.trend = LossTrend()
        self.rates = RateHistory()
        self.is_unstable = False
        self.first_loss: float | None = None
        self.recent: deque[float] = deque(maxlen=_RECENT)
        self._zero_steps = 0  # in a row, whose loss was exactly 0
        # Not the weights themselves: torch cannot swap a tensor that has a weak reference.
        self._optimizer = weakref.ref(optimizer) if optimizer else None
        self._group_count = len(optimizer.param_groups) if optimizer else 0
        self._first_norms = self._norms()  # they stay on the device until they are needed
        self._kept_norms: list[Tensor] = []

    def add(self, loss: float) -> None:
        if self.first_loss is None:
            self.first_loss = loss
        self.recent.append(loss)
        self.trend.add(loss)
        self.is_unstable = self.trend.is_unstable
        self._zero_steps = 0 if loss else self._zero_steps + 1

    def keep_norms(self) -> None:
        """Let `has_exploded` answer even if the script deletes the optimizer."""
        self._kept_norms = self._norms()

    def describe(self) -> str:
        if not self.recent:
            return "The weights have grown a hundredfold."
        if len(self.recent) == 1:
            return f"The loss was {self.recent[0]:.3g} before the first update."
        shown = ", ".join(f"{loss:.3g}" for loss in self.recent)
        return f"The loss began at {self.first_loss or 0:.3g}; its last finite values were {shown}."

    @property
    def has_exploded(self) -> bool:
        pairs = zip(self._norms() or self._kept_norms, self._first_norms, strict=False)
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


_MAX_COPY_BYTES = 2**31


def has_own_step(optimizer: Optimizer) -> bool:
    """Whether its `step` is not torch's, and so may test the gradients before it uses them."""
    return not (getattr(type(optimizer).step, "__module__", None) or "").startswith("torch.")


def may_search(optimizer: Optimizer) -> bool:
    """Whether it may call its closure on weights that it only tries, as a line search does."""
    return has_own_step(optimizer) or bool(optimizer.param_groups[0].get("line_search_fn"))


class UndoableStep:
    """A step on non-finite gradients, which is undone if the optimizer does use them."""

    def __init__(self, optimizer: Optimizer, closure: Callable[[], Any] | None) -> None:
        self.optimizer, self.closure = weakref.ref(optimizer), closure
        self._state = {
            w: dict(kept) for w, kept in optimizer.state.items() if isinstance(kept, dict)
        }
        tensors = _values_of(optimizer)
        self.can_undo = sum(t.numel() * t.element_size() for t in tensors) <= _MAX_COPY_BYTES
        self._copies = [(t, t.to("cpu", copy=True)) for t in tensors if self.can_undo]
        self._was_finite = all_finite(tensors)  # some keep infinity as their best loss so far

    def did_harm(self) -> bool:
        if (optimizer := self.optimizer()) is None:
            return False
        return not all_finite(_values_of(optimizer, with_state=self._was_finite))

    def undo(self) -> None:
        if not self.can_undo or (optimizer := self.optimizer()) is None:
            return
        for tensor, copy in self._copies:
            tensor.copy_(copy)
        for weight in [w for w, kept in optimizer.state.items() if isinstance(kept, dict)]:
            del optimizer.state[weight]
        optimizer.state.update(self._state)


def _values_of(optimizer: Optimizer, with_state: bool = True) -> list[Tensor]:
    """Its weights and its state, as `.data`, so that autograd does not see a write to them."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    state = tensors_in(optimizer.state) if with_state else ()
    tensors = (internals.local_values(tensor.data) for tensor in (*weights, *state))
    return list(filter(internals.has_values, tensors))
