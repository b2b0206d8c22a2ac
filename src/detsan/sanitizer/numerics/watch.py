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
from detsan.sanitizer import internals, stacks
from detsan.sanitizer.attribution.batches import Batch
from detsan.sanitizer.calls import Call
from detsan.sanitizer.context import Context
from detsan.sanitizer.incident import Incident
from detsan.sanitizer.numerics.diagnosis import Diagnosis, nan_locals
from detsan.sanitizer.numerics.history import History
from detsan.sanitizer.numerics.retrial import Retrial
from detsan.sanitizer.numerics.shapes import ShapeWatch
from detsan.sanitizer.readback import all_finite, plain
from detsan.sanitizer.timeline import Pass

_MAX_DIAGNOSES = 8  # each runs the step again, and some scripts skip a bad step in every epoch
_MAX_SKIPS = 32  # in a row: by then a GradScaler has halved its scale to nothing
_PATIENCE_S = 30
_NOT_FINITE = "the loss is not finite"
_SKIPPED = "The step was skipped, so the weights are unharmed, but its batch taught nothing."
_ENDLESS = f"GradScaler has skipped {_MAX_SKIPS} steps in a row, so nothing is being learned."
_UNLEARNED = "No gradient was taken, so the weights are unharmed, but this loss means nothing."
_DROPPED = "detsan dropped the step's gradients, to keep the weights finite."


@dataclass
class Suspicion:
    incident: Incident
    explained: bool
    loss_is_finite: bool
    batch: Batch | None
    is_latest: bool = True  # no other backward pass has come since


class NumericsWatch:
    def __init__(self, context: Context, diagnosis: Diagnosis, shapes: ShapeWatch) -> None:
        self._context, self._diagnosis, self._shapes = context, diagnosis, shapes
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._suspicion: Suspicion | None = None
        self._retrial: Retrial | None = None
        self._diagnoses = self._validations_diagnosed = self._skips = 0

    @property
    def is_suspicious(self) -> bool:
        return bool(self._suspicion or self._retrial)

    def optimizer_built(self, optimizer: Optimizer) -> None:
        """It may be for another model, whose loss is not to be compared with this one's."""
        self.optimizers.add(optimizer)
        self._diagnosis.history = History()

    def after_backward(self, loss: Tensor | None, scaled: bool, also: list[Tensor]) -> list[Any]:
        """`loss` is unscaled. `also` is read in the same transfer, and its values returned."""
        weights = self._weights()
        gradients = [g for weight in weights if (g := weight.grad) is not None and not g.is_meta]
        if self._retrial:
            self._conclude(self._retrial.judge(loss, gradients))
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
        if self._retrial and not (optimizer and internals.skips_bad_steps(optimizer)):
            self._drop_gradients()
        if suspicion is None or self._retrial:
            return
        spoiled = not all_finite([w.grad for w in self._weights(optimizer) if w.grad is not None])
        if optimizer and spoiled and internals.skips_bad_steps(optimizer):
            return
        if not spoiled and suspicion.loss_is_finite:
            return  # the script has mended them, or they are another optimizer's
        self._suspicion = None
        incident = suspicion.incident
        if incident.finding.rule == "empty-reduction" and not spoiled:
            self._context.reporter.submit(incident)  # its gradient is zero, and harms nothing
            return
        incident.finding = replace(incident.finding, severity="error")
        finding = self._context.reporter.place(incident.finding, incident.stack)
        if finding is None or finding.severity != "error":
            self._context.reporter.submit(incident)
            return
        self._drop_gradients()
        if not self._context.reporter.stops(finding):
            self._context.reporter.submit(_noted(incident, _DROPPED))
        elif suspicion.explained:
            self._context.reporter.submit(incident)
        else:
            self._context.reporter.hold(finding, incident.is_secondary)
            self._retrial = Retrial(self._context, self._diagnosis, incident, suspicion.batch)
            if again and suspicion.is_latest:
                self._retrial.run_now(again)
                self._drop_gradients()

    def before_batch(self, loader_pass: Pass) -> Batch | None:
        """The batch to serve again, if the step is to be repeated."""
        self._diagnosis.tape.clear()
        if self._retrial is None:
            return None
        if not self._retrial.may_go_on(loader_pass):
            self._conclude(self._retrial.fallback)
            return None
        return self._retrial.batch_to_serve()

    def step_abandoned(self, terms: Sequence[Tensor], stack: stacks.Stack, for_good: bool) -> None:
        """The model gave these loss terms, and no backward pass followed."""
        if self._retrial or all_finite(terms):
            return
        incident, _ = self._diagnose(_NOT_FINITE, "non-finite-value", stack, False)
        if for_good:
            self._context.reporter.submit(incident)
        else:
            self._warn(incident, _SKIPPED)

    def step_skipped(self) -> None:
        """No backward pass came, and the loss is the script's own. It may have seen a NaN."""
        if not self.is_suspicious and list(
            nan_locals(list(stacks.live_frames()), losses_only=True)
        ):
            incident, _ = self._diagnose(_NOT_FINITE, "non-finite-value", stacks.capture(), False)
            self._warn(incident, _SKIPPED)

    def validated(self, call: Call, losses: Sequence[Tensor]) -> None:
        """The model gave these losses without a gradient."""
        losses = list(filter(internals.has_values, losses))
        if not losses or self.is_suspicious or self._validations_diagnosed >= _MAX_DIAGNOSES:
            return
        if all_finite(losses):
            return
        self._validations_diagnosed += 1
        incident = self._diagnosis.by_rerunning(calls=[call])
        # A mean over nothing is often handled, and is reported when it is not.
        if incident and incident.finding.rule != "empty-reduction":
            self._warn(incident, _UNLEARNED)

    def cause_of_ending(self, frames: list[FrameType]) -> Incident | None:
        """The birth of a NaN that lies where the script raised or exited."""
        if self._retrial or next(nan_locals(frames), None) is None:
            return None
        incident = self._diagnosis.by_rerunning() or self._diagnosis.from_tape()
        if incident:
            incident.finding = replace(incident.finding, severity="error", certainty="likely")
        return incident

    def finish(self) -> None:
        if self._retrial:
            self._conclude(self._retrial.fallback)
        elif self._suspicion:
            self._dismiss()

    def forget(self) -> None:
        self._suspicion = self._retrial = None

    def _record(self, loss: float) -> None:
        history = self._diagnosis.history
        was_running_away = history.is_running_away
        history.add(loss)
        if history.is_running_away and not was_running_away:
            message = f"the loss has grown from {history.first_loss:.3g} to {loss:.3g}"
            finding = Finding("loss-diverged", message, "warning")
            self._context.reporter.submit(Incident(finding, stacks.capture()))

    def _suspect(self, loss: float) -> None:
        if self._suspicion or self._context.reporter.stopping:
            return
        finite = math.isfinite(loss)
        what = "the loss is finite, but a gradient is not" if finite else f"the loss is {loss}"
        rule = "non-finite-gradient" if finite else "non-finite-value"
        incident, explained = self._diagnose(what, rule, stacks.capture(), backward=finite)
        if finite and not explained and internals.world_size() > 1:
            incident.is_secondary, incident.patience_s = True, _PATIENCE_S  # gradients are shared
        incident.frame = stacks.user_frame() if self._context.reporter.debugs else None
        batch = self._context.finder.batch_of(next(iter(self._context.calls.learning), None))
        self._suspicion = Suspicion(incident, explained, finite, batch)

    def _report_endless_skips(self) -> None:
        what, stack = "no gradient is finite at any scale", stacks.capture()
        incident, explained = self._diagnose(what, "non-finite-gradient", stack, backward=True)
        incident.finding = replace(incident.finding, severity="warning")
        incident = _noted(incident, _ENDLESS)
        if explained:
            self._context.reporter.submit(incident)
        else:  # the next step will fail in the same way
            self._retrial = Retrial(self._context, self._diagnosis, incident, None, (_ENDLESS,))

    def _diagnose(
        self, what: str, rule: str, stack: stacks.Stack, backward: bool
    ) -> tuple[Incident, bool]:
        """The best that can be said now, and whether it is proven."""
        self._diagnoses += 1
        incident = None
        if self._diagnoses <= _MAX_DIAGNOSES:
            with self._context.reporter.shield():
                if found := self._diagnosis.by_rerunning(backward):
                    return self._pinned(found), not found.is_provisional
                if not backward:
                    incident = self._diagnosis.from_tape() or self._shapes.empty_mean()
        return self._pinned(incident or self._diagnosis.unexplained(what, rule, stack)), False

    def _pinned(self, incident: Incident) -> Incident:
        """Find its sample now, since it may be reported only after later batches."""
        with self._context.reporter.shield():
            blame = incident.blame()
            incident.blame = lambda: blame
            incident.moment = blame.moment or self._context.timeline.moment()
        return incident

    def _dismiss(self) -> None:
        """No optimizer used it. A bad gradient alone is then no fault."""
        suspicion, self._suspicion = self._suspicion, None
        if suspicion and not suspicion.loss_is_finite:
            self._warn(suspicion.incident, _SKIPPED)

    def _warn(self, incident: Incident, note: str) -> None:
        incident.finding = replace(incident.finding, severity="warning")
        self._context.reporter.submit(_noted(incident, note))

    def _conclude(self, incident: Incident | None) -> None:
        if incident and self._retrial:
            self._retrial.end()
            self._retrial = None
            self._context.reporter.submit(incident)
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


def _noted(incident: Incident, note: str) -> Incident:
    return replace(
        incident, finding=replace(incident.finding, notes=(*incident.finding.notes, note))
    )
