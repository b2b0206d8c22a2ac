"""Gradients that the training loop never clears."""

import weakref
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from detsan.findings import Finding
from detsan.sanitizer import internals
from detsan.sanitizer.engine.check import Check, sampled
from detsan.sanitizer.engine.events import Backward

_STEPS_IN_A_ROW = 3


@dataclass
class _GradientProbe:
    """Follows one weight's gradient from one optimizer step to the next.

    It refers to no tensor, even weakly: torch cannot swap a tensor that has a weak reference.
    """

    place: tuple[int, int]  # the parameter group, and the weight's position in it
    stamp: tuple[int, int]  # the gradient's id and version
    uncleared_steps: int  # in a row, before this one
    was_added_to: bool = False
    was_cleared: bool = False

    def gradient(self, optimizer: Optimizer) -> Tensor | None:
        group, position = self.place
        try:
            gradient: Tensor | None = optimizer.param_groups[group]["params"][position].grad
        except IndexError:  # the script has changed the groups
            return None
        return gradient

    def note_values(self, values: list[Any]) -> None:
        self.was_cleared |= not values[0]


class _Probes(weakref.WeakKeyDictionary[Optimizer, _GradientProbe]):
    """Those of one training loop."""

    def uncleared(self) -> list[tuple[_GradientProbe, Tensor | None]]:
        return [(p, p.gradient(optimizer)) for optimizer, p in self.items() if not p.was_cleared]


class GradientClearingCheck(Check):
    """Follows a gradient from each sampled optimizer step, until it is cleared."""

    def start(self) -> None:
        self._following: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # in any thread
        self._reported: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    @sampled
    def before_step(self, optimizer: Optimizer) -> None:
        if optimizer not in self._reported:
            self._following.add(optimizer)
            self.resume_hooks(self.before_backward, self.after_backward, self.after_step)

    def before_backward(self, backward: Backward) -> None:
        for probe, gradient in self.engine.state.scratch(_Probes).uncleared():
            if gradient is None or _stamp(gradient) != probe.stamp:
                probe.was_cleared = True
            else:  # a write through `.data` does not count as a new version
                self.read([gradient.any()], probe.note_values)

    def after_backward(self, backward: Backward) -> None:
        for probe, gradient in self.engine.state.scratch(_Probes).uncleared():
            if gradient is not None:
                probe.was_added_to |= _stamp(gradient) != probe.stamp
                probe.stamp = _stamp(gradient)

    def after_step(self, optimizer: Optimizer) -> None:
        if optimizer in self._following and not self._follow(optimizer):
            self._following.discard(optimizer)
        if not self._following:
            self.pause_hooks(self.before_backward, self.after_backward, self.after_step)

    def _follow(self, optimizer: Optimizer) -> bool:
        """Judge the step that has ended, and return whether to follow the next one."""
        probes = self.engine.state.scratch(_Probes)
        probe = probes.get(optimizer)
        if probe and not (probe.was_added_to or probe.was_cleared):
            return True  # no backward pass has reached it, so this step shows nothing
        probes.pop(optimizer, None)
        uncleared = probe.uncleared_steps + 1 if probe and not probe.was_cleared else 0
        if uncleared == _STEPS_IN_A_ROW:
            message = f"the gradients were not cleared after any of {uncleared} steps in a row"
            self.report(Finding("gradients-not-cleared", message))
            self._reported.add(optimizer)
        elif (uncleared or self.engine.state.is_sampled) and (new := _probe(optimizer, uncleared)):
            probes[optimizer] = new
        return optimizer in probes


def _probe(optimizer: Optimizer, uncleared_steps: int) -> _GradientProbe | None:
    for group_number, group in enumerate(optimizer.param_groups):
        for position, weight in enumerate(group["params"]):
            gradient = weight.grad
            if (
                type(gradient) is Tensor
                and internals.has_values(gradient)
                and not gradient.is_sparse
            ):
                return _GradientProbe((group_number, position), _stamp(gradient), uncleared_steps)
    return None


def _stamp(gradient: Tensor) -> tuple[int, int]:
    return id(gradient), internals.version_of(gradient)
