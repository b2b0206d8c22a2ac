"""Checking each step's loss and gradients, with one read, before the weights change.

A bad value is an error only once an optimizer is about to use it: until then the script, or its
GradScaler, may still drop the step.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from detsan.findings import Finding
from detsan.sanitizer import internals
from detsan.sanitizer.attribution.batches import ServedBatch
from detsan.sanitizer.checks.nonfinite.diagnosis import Diagnosis, nan_locals
from detsan.sanitizer.checks.nonfinite.empty_mean import ShapeWatch
from detsan.sanitizer.checks.nonfinite.history import TrainingHistory
from detsan.sanitizer.checks.nonfinite.step_rerun import StepRerun
from detsan.sanitizer.engine.engine import Context
from detsan.sanitizer.engine.pending import PendingFinding
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.calls import Call
from detsan.sanitizer.recording.readback import all_finite, plain
from detsan.sanitizer.recording.timeline import LoaderPass

_MAX_DIAGNOSES = 8  # each runs the step again, and some scripts skip a bad step in every epoch
_MAX_SKIPS = 32  # in a row: by then a GradScaler has halved its scale to nothing
_PATIENCE_S = 30
_NOT_FINITE = "the loss is not finite"
_SKIPPED = "The step was skipped, so the weights are unharmed, but its batch taught nothing."
_ENDLESS = f"GradScaler has skipped {_MAX_SKIPS} steps in a row, so nothing is being learned."
_UNLEARNED = "No gradient was taken, so the weights are unharmed, but this loss means nothing."
_DROPPED = "detsan dropped the step's gradients, to keep the weights finite."


@dataclass
class PendingNonFinite:
    pending: PendingFinding
    explained: bool
    loss_is_finite: bool
    batch: ServedBatch | None
    is_latest: bool = True  # no other backward pass has come since


class NonFiniteCheck:
    def __init__(self, context: Context, diagnosis: Diagnosis, shapes: ShapeWatch) -> None:
        self._context, self._diagnosis, self._shapes = context, diagnosis, shapes
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._suspicion: PendingNonFinite | None = None
        self._rerun: StepRerun | None = None
        self._diagnoses = self._validations_diagnosed = self._skips = 0

    @property
    def is_suspicious(self) -> bool:
        return bool(self._suspicion or self._rerun)

    def optimizer_built(self, optimizer: Optimizer) -> None:
        """It may be for another model, whose loss is not to be compared with this one's."""
        self.optimizers.add(optimizer)
        self._diagnosis.history = TrainingHistory()

    def after_backward(self, loss: Tensor | None, scaled: bool, also: list[Tensor]) -> list[Any]:
        """`loss` is unscaled. `also` is read in the same transfer, and its values returned."""
        weights = self._weights()
        gradients = [g for weight in weights if (g := weight.grad) is not None and not g.is_meta]
        if self._rerun:
            self._conclude(self._rerun.evaluate(loss, gradients))
            return self._context.guard.flush(also)
        own = _loss_and_norms(loss, gradients)
        values = self._context.guard.flush([*also, *own])
        loss_value, *sizes = chain.from_iterable(values[len(also) :])
        # A norm can overflow where every value is finite.
        gradients_are_finite = all(map(math.isfinite, sizes)) or all_finite(gradients)
        self._skips = 0 if gradients_are_finite else self._skips + 1
        self._diagnosis.history.note_weights(weights)
        if self._suspicion:
            self._suspicion.is_latest = False
            if gradients_are_finite or self._skips == 1 or scaled:
                self._dismiss()
        if math.isfinite(loss_value) and loss is not None:
            self._record(loss_value)
        if not math.isfinite(loss_value) or not (gradients_are_finite or scaled):
            self._suspect(loss_value)
        elif self._skips == _MAX_SKIPS:
            self._report_endless_skips()
        if self._suspicion and not self.optimizers:
            self.before_update(None)
        return values[: len(also)]

    def before_update(
        self, optimizer: Optimizer | None, again: Callable[[], Any] | None = None
    ) -> None:
        """`again` runs the step once more, where the optimizer was given a closure."""
        suspicion = self._suspicion
        if self._rerun and not (optimizer and internals.skips_bad_steps(optimizer)):
            self._drop_gradients()
        if suspicion is None or self._rerun:
            return
        spoiled = not all_finite([w.grad for w in self._weights(optimizer) if w.grad is not None])
        if optimizer and spoiled and internals.skips_bad_steps(optimizer):
            return
        if not spoiled and suspicion.loss_is_finite:
            return  # the script has mended them, or they are another optimizer's
        self._suspicion = None
        pending = suspicion.pending
        if pending.finding.rule == "empty-reduction" and not spoiled:
            self._context.reporter.submit(pending)  # its gradient is zero, and harms nothing
            return
        pending.finding = replace(pending.finding, severity="error")
        finding = self._context.reporter.place(pending.finding, pending.stack)
        if finding is None or finding.severity != "error":
            self._context.reporter.submit(pending)
            return
        self._drop_gradients()
        if not self._context.reporter.stops(finding):
            self._context.reporter.submit(_noted(pending, _DROPPED))
        elif suspicion.explained:
            self._context.reporter.submit(pending)
        else:
            self._context.reporter.hold(finding, pending.is_secondary)
            self._rerun = StepRerun(self._context, self._diagnosis, pending, suspicion.batch)
            if again and suspicion.is_latest:
                self._rerun.run_now(again)
                self._drop_gradients()

    def before_batch(self, loader_pass: LoaderPass) -> ServedBatch | None:
        """The batch to serve again, if the step is to be repeated."""
        self._diagnosis.tape.clear()
        if self._rerun is None:
            return None
        if not self._rerun.may_go_on(loader_pass):
            self._conclude(self._rerun.fallback)
            return None
        return self._rerun.batch_to_serve()

    def step_abandoned(self, terms: Sequence[Tensor], stack: stacks.Stack, for_good: bool) -> None:
        """The model gave these loss terms, and no backward pass followed."""
        if self._rerun or all_finite(terms):
            return
        pending, _ = self._diagnose(_NOT_FINITE, "non-finite-value", stack, False)
        if for_good:
            self._context.reporter.submit(pending)
        else:
            self._warn(pending, _SKIPPED)

    def step_skipped(self) -> None:
        """No backward pass came, and the loss is the script's own. It may have seen a NaN."""
        if not self.is_suspicious and list(
            nan_locals(list(stacks.live_frames()), losses_only=True)
        ):
            pending, _ = self._diagnose(_NOT_FINITE, "non-finite-value", stacks.capture(), False)
            self._warn(pending, _SKIPPED)

    def validated(self, call: Call, losses: Sequence[Tensor]) -> None:
        """The model gave these losses without a gradient."""
        losses = list(filter(internals.has_values, losses))
        if not losses or self.is_suspicious or self._validations_diagnosed >= _MAX_DIAGNOSES:
            return
        if all_finite(losses):
            return
        self._validations_diagnosed += 1
        pending = self._diagnosis.by_rerunning(calls=[call])
        # A mean over nothing is often handled, and is reported when it is not.
        if pending and pending.finding.rule != "empty-reduction":
            self._warn(pending, _UNLEARNED)

    def cause_of_ending(self, frames: list[FrameType]) -> PendingFinding | None:
        """The birth of a NaN that lies where the script raised or exited."""
        if self._rerun or next(nan_locals(frames), None) is None:
            return None
        pending = self._diagnosis.by_rerunning() or self._diagnosis.from_tape()
        if pending:
            pending.finding = replace(pending.finding, severity="error", certainty="likely")
        return pending

    def finish(self) -> None:
        if self._rerun:
            self._conclude(self._rerun.fallback)
        elif self._suspicion:
            self._dismiss()

    def forget(self) -> None:
        self._suspicion = self._rerun = None

    def _record(self, loss: float) -> None:
        history = self._diagnosis.history
        was_running_away = history.is_running_away
        history.add(loss)
        if history.is_running_away and not was_running_away:
            message = f"the loss has grown from {history.first_loss:.3g} to {loss:.3g}"
            finding = Finding("loss-diverged", message, "warning")
            self._context.reporter.submit(PendingFinding(finding, stacks.capture()))

    def _suspect(self, loss: float) -> None:
        if self._suspicion or self._context.reporter.stopping:
            return
        finite = math.isfinite(loss)
        what = "the loss is finite, but a gradient is not" if finite else f"the loss is {loss}"
        rule = "non-finite-gradient" if finite else "non-finite-value"
        pending, explained = self._diagnose(what, rule, stacks.capture(), backward=finite)
        if finite and not explained and internals.world_size() > 1:
            pending.is_secondary, pending.patience_s = True, _PATIENCE_S  # gradients are shared
        pending.frame = stacks.user_frame() if self._context.reporter.debugs else None
        batch = self._context.finder.batch_of(next(iter(self._context.calls.learning), None))
        self._suspicion = PendingNonFinite(pending, explained, finite, batch)

    def _report_endless_skips(self) -> None:
        what, stack = "no gradient is finite at any scale", stacks.capture()
        pending, explained = self._diagnose(what, "non-finite-gradient", stack, backward=True)
        pending.finding = replace(pending.finding, severity="warning")
        pending = _noted(pending, _ENDLESS)
        if explained:
            self._context.reporter.submit(pending)
        else:  # the next step will fail in the same way
            self._rerun = StepRerun(self._context, self._diagnosis, pending, None, (_ENDLESS,))

    def _diagnose(
        self, what: str, rule: str, stack: stacks.Stack, backward: bool
    ) -> tuple[PendingFinding, bool]:
        """The best that can be said now, and whether it is proven."""
        self._diagnoses += 1
        pending = None
        if self._diagnoses <= _MAX_DIAGNOSES:
            with self._context.reporter.shield():
                if found := self._diagnosis.by_rerunning(backward):
                    return self._pinned(found), not found.is_provisional
                if not backward:
                    pending = self._diagnosis.from_tape() or self._shapes.empty_mean()
        return self._pinned(pending or self._diagnosis.unexplained(what, rule, stack)), False

    def _pinned(self, pending: PendingFinding) -> PendingFinding:
        """Find its sample now, since it may be reported only after later batches."""
        with self._context.reporter.shield():
            blame = pending.blame()
            pending.blame = lambda: blame
            pending.step_info = blame.step_info or self._context.timeline.step_info()
        return pending

    def _dismiss(self) -> None:
        """No optimizer used it. A bad gradient alone is then no fault."""
        suspicion, self._suspicion = self._suspicion, None
        if suspicion and not suspicion.loss_is_finite:
            self._warn(suspicion.pending, _SKIPPED)

    def _warn(self, pending: PendingFinding, note: str) -> None:
        pending.finding = replace(pending.finding, severity="warning")
        self._context.reporter.submit(_noted(pending, note))

    def _conclude(self, pending: PendingFinding | None) -> None:
        if pending and self._rerun:
            self._rerun.end()
            self._rerun = None
            self._context.reporter.submit(pending)
            self._context.reporter.hold(None)

    def _weights(self, optimizer: Optimizer | None = None) -> list[Tensor]:
        if optimizers := [optimizer] if optimizer else list(self.optimizers):
            return [
                w for each in optimizers for group in each.param_groups for w in group["params"]
            ]
        return [w for call in self._context.calls.learning for w in call.module.parameters()]

    def _drop_gradients(self) -> None:
        for weight in self._weights():
            if self.optimizers:
                weight.grad = None  # with zeros, momentum and decay would still move the weights
            elif weight.grad is not None:
                weight.grad.zero_()


def _loss_and_norms(loss: Tensor | None, gradients: list[Tensor]) -> list[Tensor]:
    """A vector a device. The loss comes first, or 0 in its place."""
    groups: dict[torch.device, list[Tensor]] = {}
    for gradient in map(internals.local_values, gradients):
        groups.setdefault(gradient.device, []).append(gradient)
    with torch.no_grad():
        first = torch.zeros(()) if loss is None else plain(loss).reshape(())
        scalars = {device: list(internals.norms(group)) for device, group in groups.items()}
        own = scalars.pop(first.device, [])
        return [torch.stack(each) for each in ([first, *own], *scalars.values())]


def _noted(pending: PendingFinding, note: str) -> PendingFinding:
    return replace(pending, finding=replace(pending.finding, notes=(*pending.finding.notes, note)))
