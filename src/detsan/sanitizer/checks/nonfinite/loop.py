"""What the check keeps of one training loop, and how it repeats a failed step in that loop."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from detsan.sanitizer import internals
from detsan.sanitizer.attribution.batches import ServedBatch
from detsan.sanitizer.checks.nonfinite.diagnosis import Diagnosis
from detsan.sanitizer.checks.nonfinite.optimizers import UndoableStep
from detsan.sanitizer.checks.nonfinite.origin import Trace
from detsan.sanitizer.engine.engine import Engine
from detsan.sanitizer.engine.pending import PendingFinding
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.readback import plain
from detsan.sanitizer.recording.timeline import LoaderPass
from detsan.sanitizer.runtime.signals import suppress_own

_MAX_STEPS = 3  # a script that prefetches works on the batch a step after it is served


class StepRerun:
    """Repeats a failed step through the script's own loop, traced.

    This reaches a loss that is computed outside any module. The run is ending anyway, and its
    gradients are dropped meanwhile, so the weights stay as they were.
    """

    def __init__(
        self,
        engine: Engine,
        diagnosis: Diagnosis,
        fallback: PendingFinding,
        batch: ServedBatch | None,
        notes: tuple[str, ...] = (),
    ) -> None:
        """With no batch, the steps that come anyway are traced."""
        self._notes = notes
        self.fallback = fallback  # what to report if the value does not come back
        self._engine, self._diagnosis, self._batch = engine, diagnosis, batch
        self._served = False
        self._steps = 0
        self._trace = Trace(alone=False)
        self._trace.start()

    def run_now(self, step: Callable[[], Any]) -> None:
        self._served = True
        if self._batch:
            self._batch.random.restore()
        step()

    def may_go_on(self, loader_pass: LoaderPass) -> bool:
        """Whether the step can be repeated in this pass, which it cannot in validation."""
        if self._batch is None:
            return loader_pass is self._engine.state.timeline.current
        return loader_pass.loader_id == self._batch.loader_pass.loader_id

    def batch_to_serve(self) -> ServedBatch | None:
        if self._served or self._batch is None or not self._batch.data.is_whole:
            return None
        self._served = True
        self._batch.random.restore()
        return self._batch

    def evaluate(self, loss: Tensor | None, gradients: list[Tensor]) -> PendingFinding | None:
        """After a backward pass: what to report, or None to try one more step."""
        self._steps += 1
        origin = self._trace.origin_among([*([] if loss is None else [loss]), *gradients])
        if origin is None:
            return self.fallback if self._steps >= _MAX_STEPS else None
        self.end()
        call = next(iter(self._engine.state.calls.learning), None)
        pending = self._diagnosis.explain(origin, call)
        if pending is None:
            return self.fallback
        severity = self.fallback.finding.severity
        notes = (*pending.finding.notes, *self._notes)
        pending.finding = replace(pending.finding, severity=severity, notes=notes)
        pending.step_info, pending.frame = self.fallback.step_info, self.fallback.frame
        return pending

    def end(self) -> None:
        self._trace.stop()


@dataclass
class Suspect:
    """A non-finite loss or gradient that no optimizer has used yet."""

    pending: PendingFinding
    is_explained: bool
    loss_is_finite: bool
    batch: ServedBatch | None
    is_latest: bool = True  # no other backward pass has come since
    modules: list["weakref.ref[nn.Module]"] = field(default_factory=list)  # if it has no optimizer


@dataclass
class Loop:
    optimizers: weakref.WeakSet[Optimizer] = field(default_factory=weakref.WeakSet)
    suspect: Suspect | None = None
    rerun: StepRerun | None = None
    undoable: UndoableStep | None = None  # an optimizer is running that may skip the suspect's step
    plain_gradients: int | None = None  # their number, if all were dense and on one device
    skips: int = 0  # steps in a row with non-finite gradients
    accumulates_bad: bool = False  # this backward pass adds to gradients that are not finite
    # The loss terms that a model returned, until a backward pass follows.
    terms: tuple[list[Tensor], stacks.Stack] | None = None
    loss: float | None = None  # the sum of the finite losses since the last optimizer step
    loss_stack: stacks.Stack = field(default_factory=list)
    has_stepped: bool = False  # since the last backward pass
    is_probing: bool = False  # an optimizer is calling its closure again, on weights that it tries


def are_plain(gradients: list[Tensor]) -> bool:
    """Whether all are dense, whole and on one device, so that they need no sorting."""
    devices = {gradient.device for gradient in gradients}
    is_one_device = len(devices) == 1 and devices.pop().type != "meta"
    return is_one_device and all(internals.local_values(g) is g for g in gradients)


def loss_and_norms(loss: Tensor | None, gradients: list[Tensor], were_plain: bool) -> list[Tensor]:
    """One vector per device. The loss comes first, or 0 in its place."""
    first = torch.zeros(()) if loss is None else plain(internals.local_values(loss))
    first = first.reshape(()) if first.dim() else first
    with torch.no_grad():
        if were_plain:
            with suppress_own(RuntimeError):  # the script has moved some since
                return [torch.stack([first, *internals.norms(gradients)])]
        groups: dict[torch.device, list[Tensor]] = defaultdict(list)
        for gradient in map(internals.local_values, gradients):
            groups[gradient.device].append(gradient)
        norms = {device: list(internals.norms(group)) for device, group in groups.items()}
        beside_loss = norms.pop(first.device, [])
        return [torch.stack(each) for each in ([first, *beside_loss], *norms.values())]
