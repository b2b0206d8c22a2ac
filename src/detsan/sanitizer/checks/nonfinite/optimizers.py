"""Optimizers that may skip a step, or take one back."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from detsan.sanitizer import internals
from detsan.sanitizer.recording.readback import all_finite
from detsan.sanitizer.recording.trees import tensors_in

_MAX_COPY_BYTES = 2**31


def has_own_step(optimizer: Optimizer) -> bool:
    """Whether its `step` is not torch's, and so may test the gradients before it uses them."""
    return not (getattr(type(optimizer).step, "__module__", None) or "").startswith("torch.")


def may_search(optimizer: Optimizer) -> bool:
    """Whether it may call its closure on weights that it only tries, as a line search does."""
    return has_own_step(optimizer) or bool(optimizer.param_groups[0].get("line_search_fn"))


class TrialStep:
    """A step on non-finite gradients, which is undone if the optimizer does use them."""

    def __init__(self, optimizer: Optimizer, closure: Callable[[], Any] | None) -> None:
        self.optimizer, self.closure = weakref.ref(optimizer), closure
        self._state = {w: dict(own) for w, own in optimizer.state.items() if isinstance(own, dict)}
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
        for weight in [w for w, own in optimizer.state.items() if isinstance(own, dict)]:
            del optimizer.state[weight]
        optimizer.state.update(self._state)


def _values_of(optimizer: Optimizer, with_state: bool = True) -> list[Tensor]:
    """Its weights and its state, as `.data`, so that autograd does not see a write to them."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    state = tensors_in(optimizer.state) if with_state else ()
    tensors = (internals.local_values(tensor.data) for tensor in (*weights, *state))
    return list(filter(internals.has_values, tensors))
