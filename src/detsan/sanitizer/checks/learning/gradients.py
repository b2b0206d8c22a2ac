"""Gradients that the training loop never clears."""

import weakref
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from detsan.findings import Finding
from detsan.sanitizer import internals
from detsan.sanitizer.engine.check import Check
from detsan.sanitizer.engine.events import Backward

_STEPS_WATCHED = 32  # of each optimizer: a loop that clears by then always does
_STEPS_IN_A_ROW = 3


@dataclass
class _Probe:
    """Follows one weight's gradient from one optimizer step to the next.

    It refers to no tensor, even weakly: torch cannot swap a tensor that has a weak reference.
    """

    place: tuple[int, int]  # the parameter group, and the weight's position in it
    stamp: tuple[int, int]  # the gradient's id and version
    was_added_to: bool = False
    was_cleared: bool = False

    def gradient(self, optimizer: Optimizer) -> Tensor | None:
        try:
            gradient: Tensor | None = optimizer.param_groups[self.place[0]]["params"][
                self.place[1]
            ].grad
        except IndexError:  # the script has changed the groups
            return None
        return gradient

    def note_values(self, values: list[Any]) -> None:
        self.was_cleared |= not values[0]


@dataclass
class _Record:
    steps: int = 0
    uncleared_steps: int = 0  # in a row
    probe: _Probe | None = None


@dataclass
class _Loop:
    records: weakref.WeakKeyDictionary[Optimizer, _Record] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    has_probes: bool = False  # it saves looking through the records at every later step

    def open_probes(self) -> list[tuple[_Probe, Tensor | None]]:
        if not self.has_probes:
            return []
        probes = ((optimizer, record.probe) for optimizer, record in self.records.items())
        return [(p, p.gradient(optimizer)) for optimizer, p in probes if p and not p.was_cleared]


class GradientClearingCheck(Check):
    def before_backward(self, backward: Backward) -> None:
        for probe, gradient in self.engine.state.scratch(_Loop).open_probes():
            if gradient is None or _stamp(gradient) != probe.stamp:
                probe.was_cleared = True
            else:  # a write through `.data` does not count as a new version
                self.read([gradient.any()], probe.note_values)

    def after_backward(self, backward: Backward) -> None:
        for probe, gradient in self.engine.state.scratch(_Loop).open_probes():
            if gradient is not None:
                probe.was_added_to |= _stamp(gradient) != probe.stamp
                probe.stamp = _stamp(gradient)

    def after_step(self, optimizer: Optimizer) -> None:
        loop = self.engine.state.scratch(_Loop)
        record = loop.records.get(optimizer) or loop.records.setdefault(optimizer, _Record())
        if record.steps >= _STEPS_WATCHED:
            return
        if probe := record.probe:
            if not (probe.was_added_to or probe.was_cleared):
                return  # no backward pass has reached it, so this step shows nothing
            record.uncleared_steps = 0 if probe.was_cleared else record.uncleared_steps + 1
        record.steps += 1
        if record.uncleared_steps == _STEPS_IN_A_ROW:
            message = (
                f"the gradients were not cleared after any of {_STEPS_IN_A_ROW} steps in a row"
            )
            self.report(Finding("gradients-not-cleared", message))
            record.steps, record.uncleared_steps = _STEPS_WATCHED, 0
        record.probe = _probe(optimizer) if record.steps < _STEPS_WATCHED else None
        loop.has_probes = any(each.probe for each in loop.records.values())


def _probe(optimizer: Optimizer) -> _Probe | None:
    for group_number, group in enumerate(optimizer.param_groups):
        for position, weight in enumerate(group["params"]):
            gradient = weight.grad
            if (
                type(gradient) is Tensor
                and internals.has_values(gradient)
                and not gradient.is_sparse
            ):
                return _Probe((group_number, position), _stamp(gradient))
    return None


def _stamp(gradient: Tensor) -> tuple[int, int]:
    return id(gradient), internals.version_of(gradient)
