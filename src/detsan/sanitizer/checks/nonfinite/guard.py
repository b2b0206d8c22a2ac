"""Following a bad loss or gradient, until it is dropped or an optimizer is about to use it.

It is an error only then: before that the script, or its GradScaler, may still drop the step. An
optimizer that is not torch's own may drop it too.
"""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from detsan.sanitizer import internals
from detsan.sanitizer.checks.nonfinite.diagnosis import Diagnosis
from detsan.sanitizer.checks.nonfinite.empty_mean import EmptyMeans
from detsan.sanitizer.checks.nonfinite.experiments import Experiments
from detsan.sanitizer.checks.nonfinite.loop import (
    Loop,
    StepRerun,
    Suspect,
)
from detsan.sanitizer.checks.nonfinite.optimizers import (
    UndoableStep,
    has_own_step,
)
from detsan.sanitizer.engine.engine import Engine
from detsan.sanitizer.engine.pending import PendingFinding
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.readback import all_finite

MAX_DIAGNOSES = 8  # each runs the step again, and some scripts skip a bad step in every epoch
MAX_SKIPS = 32  # in a row: by then a GradScaler has halved its scale to nothing
_PATIENCE_S = 30
SKIPPED = "The step was skipped, so the weights are unharmed, but its batch was not used."
_HARMLESS = "The gradients are finite, so the run continues."
_ENDLESS = f"{MAX_SKIPS} steps in a row were skipped, so nothing is being learned."
_DROPPED = "detsan dropped the step's gradients, to keep the weights finite."
_HARMED = "The optimizer used these gradients, so the weights or its state are no longer finite."


class WeightGuard:
    """Keeps the suspect's gradients out of the weights, and reports where they came from."""

    def __init__(
        self,
        engine: Engine,
        diagnosis: Diagnosis,
        empty_means: EmptyMeans,
        experiments: Experiments,
    ) -> None:
        self._engine, self._diagnosis = engine, diagnosis
        self._empty_means, self._experiments = empty_means, experiments
        self.diagnoses = 0

    @property
    def _loop(self) -> Loop:
        return self._engine.state.scratch(Loop)

    def check_manual_update(self) -> None:
        """With no optimizer, only the weights show whether the bad gradients were used.

        A probe of batch sizes, such as Ultralytics' AutoBatch, never uses them.
        """
        suspect = self._loop.suspect
        if suspect is None or not suspect.modules:
            return
        modules = (module for ref in suspect.modules if (module := ref()) is not None)
        if not all_finite([weight for module in modules for weight in module.parameters()]):
            self._loop.suspect = None
            self.submit(suspect.pending.changed(severity="error"))

    def protect_weights(self, optimizer: Optimizer) -> None:
        """Keep non-finite gradients out of the weights, and report where they came from."""
        loop, suspect = self._loop, self._loop.suspect
        skips_itself = internals.skips_bad_steps(optimizer)
        if loop.rerun and not skips_itself:
            self._drop_gradients()
        if suspect is None or loop.rerun:
            return
        if all_finite(self.gradients(optimizer)):
            # The script has fixed the gradients, or they are another optimizer's.
            if not suspect.loss_is_finite and all_finite(self.gradients()):
                loop.suspect = None
                self.warn(suspect.pending, _HARMLESS)
            return
        if skips_itself:
            return
        if has_own_step(optimizer):
            loop.undoable = loop.undoable or UndoableStep(optimizer, self._engine.state.closure)
        else:
            self._refuse_step(suspect, self._engine.state.closure)

    def end_own_step(self, has_failed: bool = False) -> None:
        """See what an optimizer with its own `step` has done with the bad gradients."""
        loop = self._loop
        step, loop.undoable, suspect = loop.undoable, None, loop.suspect
        if step is None or suspect is None:
            return
        if step.did_harm() or has_failed:
            self._refuse_step(suspect, None if has_failed else step.closure, step)
        elif loop.skips == MAX_SKIPS and not loop.accumulates_bad:
            self.report_endless_skips(suspect.pending.stack)

    def _refuse_step(
        self, suspect: Suspect, closure: Callable[[], Any] | None, step: UndoableStep | None = None
    ) -> None:
        """Report the suspect as an error, and drop its gradients or undo the step on them."""
        engine, loop = self._engine, self._loop
        loop.suspect, pending = None, suspect.pending.changed(severity="error")
        if self._experiments.excuse(pending):
            return
        finding = engine.reporter.place(pending.finding, pending.stack)
        if finding is None or finding.severity != "error":
            engine.submit(pending)
            return
        if step and not step.can_undo and step.did_harm():
            engine.submit(pending.changed(_HARMED))
            return
        if step:
            step.undo()
        self._drop_gradients()
        if not engine.stopper.stops(finding):
            engine.submit(pending.changed(_DROPPED))
        elif suspect.is_explained:
            engine.submit(pending)
        else:
            engine.hold(finding, pending.is_secondary)
            loop.rerun = StepRerun(engine, self._diagnosis, pending, suspect.batch)
            if closure and suspect.is_latest:
                loop.rerun.run_now(closure)
                self._drop_gradients()

    def suspect(self, loss: float, stack: stacks.Stack) -> None:
        engine, state = self._engine, self._engine.state
        if self._loop.suspect or engine.stopper.cause:
            return
        finite = math.isfinite(loss)
        what = "the loss is finite, but a gradient is not" if finite else f"the loss is {loss}"
        pending, is_explained = self._diagnose(what, stack, backward=finite)
        if finite and not is_explained and internals.world_size() > 1:
            pending.is_secondary, pending.patience_s = True, _PATIENCE_S  # gradients are shared
        pending.frame = stacks.user_frame() if engine.stopper.debugs else None
        batch = state.finder.batch_of(next(iter(state.calls.learning), None))
        self._loop.suspect = Suspect(pending, is_explained, finite, batch)

    def report_endless_skips(self, stack: stacks.Stack) -> None:
        pending, is_explained = self._diagnose("no gradient is finite at any scale", stack, True)
        pending = pending.changed(_ENDLESS, severity="warning")
        if is_explained:
            self._engine.submit(pending)
        else:  # the next step will fail in the same way
            self._loop.rerun = StepRerun(self._engine, self._diagnosis, pending, None, (_ENDLESS,))

    def diagnose_loss(self, stack: stacks.Stack) -> PendingFinding:
        return self._diagnose("the loss is not finite", stack, backward=False)[0]

    def _diagnose(
        self, what: str, stack: stacks.Stack, backward: bool
    ) -> tuple[PendingFinding, bool]:
        """The best finding that can be made now, and whether it is proven."""
        self.diagnoses += 1
        pending, is_proven = None, False
        if self.diagnoses <= MAX_DIAGNOSES:
            with self._engine.shield():
                pending = self._diagnosis.by_rerunning(backward)
                is_proven = pending is not None and not pending.is_provisional
                if pending is None and not backward:
                    pending = self._diagnosis.from_tape() or self._empty_means.of_this_step()
        rule = "non-finite-gradient" if backward else "non-finite-value"
        pending = pending or self._diagnosis.unexplained(what, rule, stack)
        with self._engine.shield():
            pending = pending.pinned(self._engine.state.timeline.step_info())
        return pending, is_proven

    def close(self) -> None:
        self.check_manual_update()
        if rerun := self._loop.rerun:
            self.conclude(rerun.fallback)
        else:
            self.dismiss()

    def dismiss(self) -> None:
        """No optimizer used the bad value. A bad gradient alone is then no defect."""
        suspect, self._loop.suspect = self._loop.suspect, None
        if suspect and not suspect.loss_is_finite:
            self.warn(suspect.pending, SKIPPED)

    def warn(self, pending: PendingFinding, note: str | None = None) -> None:
        self._experiments.warn(pending.changed(note, severity="warning"))

    def submit(self, pending: PendingFinding) -> None:
        if pending.finding.severity != "error" or not self._experiments.excuse(pending):
            self._engine.submit(pending)

    def conclude(self, pending: PendingFinding | None) -> None:
        loop = self._loop
        if pending and loop.rerun:
            loop.rerun.end()
            loop.rerun = None
            self._engine.submit(pending)
            self._engine.hold(None)

    def weights(self, optimizer: Optimizer | None = None) -> list[Tensor]:
        """Those of this optimizer, or else all that this thread may be training."""
        optimizers = [optimizer] if optimizer else list(self._loop.optimizers)
        if optimizers:
            return [
                w for each in optimizers for group in each.param_groups for w in group["params"]
            ]
        modules = self._engine.state.calls.learning_modules()
        return [weight for module in modules for weight in module.parameters()]

    def gradients(self, optimizer: Optimizer | None = None) -> list[Tensor]:
        return [weight.grad for weight in self.weights(optimizer) if weight.grad is not None]

    def _drop_gradients(self) -> None:
        for weight in self.weights():
            weight.grad = None  # with zeros, momentum and decay would still move the weights
