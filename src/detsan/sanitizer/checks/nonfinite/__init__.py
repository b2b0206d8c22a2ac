"""Checking each step's loss and gradients, with one read, before the weights change.

A bad value is an error only once an optimizer is about to use it: until then the script, or its
GradScaler, may still drop the step. An optimizer that is not torch's own may drop it too.
In a job that is meant to find out whether it diverges, it is no error at all.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from detsan.findings import Finding
from detsan.sanitizer import internals
from detsan.sanitizer.checks.nonfinite.diagnosis import Diagnosis, nan_locals
from detsan.sanitizer.checks.nonfinite.empty_mean import EmptyMeans
from detsan.sanitizer.checks.nonfinite.experiments import Experiments
from detsan.sanitizer.checks.nonfinite.loop import (
    Loop,
    StepRerun,
    Suspect,
    are_plain,
    loss_and_norms,
)
from detsan.sanitizer.checks.nonfinite.optimizers import (
    TrainingHistory,
    TrialStep,
    has_own_step,
    may_search,
)
from detsan.sanitizer.engine.check import Check
from detsan.sanitizer.engine.events import Backward, Failure, Forward
from detsan.sanitizer.engine.pending import PendingFinding
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.calls import Call
from detsan.sanitizer.recording.losses import by_key, is_term, losses_in
from detsan.sanitizer.recording.readback import all_finite
from detsan.sanitizer.recording.timeline import LoaderPass

_MAX_DIAGNOSES = 8  # each runs the step again, and some scripts skip a bad step in every epoch
_MAX_SKIPS = 32  # in a row: by then a GradScaler has halved its scale to nothing
_EARLY_STEPS = 8  # in which one step can blow the weights up before any loss shows it
_PATIENCE_S = 30
_MAY_COME_FROM_NAN = (ArithmeticError, AssertionError, RuntimeError, ValueError)
_SKIPPED = "The step was skipped, so the weights are unharmed, but its batch was not used."
_HARMLESS = "The gradients are finite, so the run continues."
_ENDLESS = f"{_MAX_SKIPS} steps in a row were skipped, so nothing is being learned."
_UNLEARNED = "No gradient was taken, so the weights are unharmed, but this loss means nothing."
_DROPPED = "detsan dropped the step's gradients, to keep the weights finite."
_HARMED = "The optimizer used these gradients, so the weights or its state are no longer finite."


class NonFiniteCheck(Check):
    """Keeps NaN and infinity out of the weights, and finds the operator that made them."""

    def start(self) -> None:
        self._diagnosis, self._empty_means = Diagnosis(self.engine), EmptyMeans(self.engine)
        self._experiments = Experiments(self.engine, self._diagnosis)
        self._histories: weakref.WeakKeyDictionary[Optimizer, TrainingHistory] = (
            weakref.WeakKeyDictionary()
        )
        self._diagnoses = self._validations_diagnosed = 0

    @property
    def _loop(self) -> Loop:
        return self.engine.state.scratch(Loop)

    def after_warmup(self) -> None:
        self._diagnosis.tape.remove_unused_hooks()

    def on_optimizer(self, optimizer: Optimizer) -> None:
        """It may be for another model, whose loss must not be compared with this one's."""
        self._check_manual_update()
        self._loop.optimizers.add(optimizer)
        self._diagnosis.history = TrainingHistory()

    def on_trial_end(self) -> None:
        """Report how the trial ended, and let the next one inherit none of its bad values."""
        self._close()
        self._check_last_step_of_trial()
        loop = self._loop
        loop.terms, loop.loss, loop.skips = None, None, 0
        # The script may keep the optimizer of a failed trial, and so its gradients.
        loop.optimizers -= {o for o in loop.optimizers if not all_finite(self._gradients(o))}
        self._diagnosis.tape.clear()
        self._empty_means.forget()
        self._diagnoses = self._validations_diagnosed = 0

    def on_forward(self, forward: Forward) -> None:
        if self._loop.trial:
            self._end_trial()
        self._check_manual_update()

    def on_output(self, forward: Forward, output: Any) -> None:
        if self._experiments.is_lost:
            return
        if not forward.call.grad_enabled:
            self._check_validation_losses(forward.call, losses_in(output))
        elif terms := [value.detach() for value in by_key(output).values() if is_term(value)]:
            # A lone loss module does not displace the terms of a detector that ran before it.
            loop = self._loop
            if len(terms) > 1 or loop.terms is None or len(loop.terms[0]) == 1:
                loop.terms = terms, forward.call.stack

    def before_backward(self, backward: Backward) -> None:
        """After a bad step, see whether its gradients are still there, as under accumulation."""
        loop = self._loop
        if loop.trial:
            self._end_trial()
        loop.accumulates_bad = bool(loop.suspect or loop.skips) and not all_finite(
            self._gradients()
        )
        if not loop.accumulates_bad:
            self._dismiss()

    def after_backward(self, backward: Backward) -> None:
        loop, weights = self._loop, self._weights()
        loop.terms = None
        if self._experiments.is_lost:
            loop.skips, loop.loss = 0, None
            self._diagnosis.tape.clear()
            return
        gradients = [gradient for weight in weights if (gradient := weight.grad) is not None]
        if self.engine.state.is_sampled or len(gradients) != loop.plain_gradients:
            loop.plain_gradients = len(gradients) if are_plain(gradients) else None
        if not loop.plain_gradients:
            gradients = [gradient for gradient in gradients if not gradient.is_meta]
        if loop.rerun:
            self._conclude(loop.rerun.evaluate(backward.loss, gradients))
        else:
            wanted = loss_and_norms(backward.loss, gradients, bool(loop.plain_gradients))
            self.read(wanted, partial(self._check_values, backward, gradients))

    def before_step(self, optimizer: Optimizer) -> None:
        loop = self._loop
        loop.optimizers.add(optimizer)
        if optimizer not in self._histories:
            self._histories[optimizer] = TrainingHistory(optimizer)
        self._histories[optimizer].rates.add(optimizer.param_groups[0].get("lr"))
        if loop.suspect or loop.rerun:
            self._protect_weights(optimizer)
        self._diagnosis.history, loop.has_stepped = self._histories[optimizer], True
        self._record_loss()
        if self.engine.state.closure:
            loop.is_probing = may_search(optimizer)

    def after_step(self, optimizer: Optimizer) -> None:
        loop, state = self._loop, self.engine.state
        loop.is_probing = False
        if state.timeline.job.steps <= _EARLY_STEPS and self.engine.sweep():
            self._diagnosis.history.keep_norms()
        if loop.trial and loop.trial.optimizer() is optimizer:
            self._end_trial()
            self.engine.stopper.stop_if_due()

    def before_batch(self, loader_pass: LoaderPass) -> None:
        loop, state = self._loop, self.engine.state
        self._check_manual_update()
        if loop.terms:
            self._check_abandoned_terms(is_last=False)
        elif state.calls.awaits_backward and not (loop.suspect or loop.rerun):
            self._check_skipped_step()
        self._diagnosis.tape.clear()
        if loop.rerun and loop.rerun.may_go_on(loader_pass):
            self.engine.repeat_step(loop.rerun.batch_to_serve())
        elif loop.rerun:
            self._conclude(loop.rerun.fallback)

    def on_release(self) -> None:
        self._diagnosis.tape.release()

    def find_cause(self, symptom: PendingFinding) -> PendingFinding | None:
        if not symptom.may_be_nan:
            return None
        if self._experiments.is_lost:
            return self._experiments.consequence(symptom)
        cause = self._diagnosis.behind(symptom)
        # By now a sweep may have deleted the model, and with it the way to the origin.
        guess = cause or self._diagnosis.unexplained(
            symptom.finding.message, "non-finite-value", symptom.stack
        )
        return self._experiments.as_warning(guess) or cause

    def on_failure(self, failure: Failure) -> None:
        """Report the origin of a NaN that lies where the script raised or exited."""
        if self._loop.trial:  # the optimizer has refused the gradients by raising
            self._end_trial(has_failed=True)
        self._close()
        is_unexplained = failure.finding is None or (
            failure.finding.rule == "uncaught-exception"
            and isinstance(failure.error, _MAY_COME_FROM_NAN)
            and not (failure.is_secondary or failure.is_from_loader)
        )
        if not is_unexplained or self.engine.stopper.cause:
            return
        if next(nan_locals(failure.frames), None) is not None and (
            pending := self._diagnosis.by_rerunning() or self._diagnosis.from_tape()
        ):
            self.engine.submit(pending.changed(severity="error", certainty="likely"))

    def finish(self) -> None:
        self._close()
        state = self.engine.state
        if self.engine.sweep():
            self._check_last_step_of_trial()
        elif self.engine.stopper.cause is None:
            self._check_abandoned_terms(is_last=state.finder.batches.newest is not None)

    def _check_values(self, backward: Backward, gradients: list[Tensor], read: list[Any]) -> None:
        loop = self._loop
        loss, *norms = (value for array in read for value in array.tolist())
        # A norm can overflow where every value is finite.
        gradients_are_finite = all(map(math.isfinite, norms)) or all_finite(gradients)
        loop.skips = 0 if gradients_are_finite else loop.skips + (not loop.accumulates_bad)
        if loop.suspect:
            loop.suspect.is_latest = False
        if loop.has_stepped:
            loop.loss, loop.has_stepped = None, False
        if math.isfinite(loss) and backward.loss is not None and not loop.is_probing:
            loop.loss, loop.loss_stack = loss + (loop.loss or 0), backward.stack
        if not math.isfinite(loss) or not (gradients_are_finite or backward.is_scaled):
            self._suspect(loss, backward.stack)
        elif loop.skips == _MAX_SKIPS and not loop.accumulates_bad:
            self._report_endless_skips(backward.stack)
        if not loop.optimizers:  # the script updates the weights itself
            if loop.suspect:
                modules = self.engine.state.calls.learning_modules()
                loop.suspect.modules = list(map(weakref.ref, modules))
            self._record_loss()
            loop.has_stepped = True
        self._diagnosis.tape.clear()
        if loop.suspect or loop.rerun:
            self._empty_means.forget()

    def _check_manual_update(self) -> None:
        """With no optimizer, only the weights show whether the bad gradients were used.

        A probe of batch sizes, such as Ultralytics' AutoBatch, never uses them.
        """
        suspect = self._loop.suspect
        if suspect is None or not suspect.modules:
            return
        modules = (module for ref in suspect.modules if (module := ref()) is not None)
        if not all_finite([weight for module in modules for weight in module.parameters()]):
            self._loop.suspect = None
            self._submit(suspect.pending.changed(severity="error"))

    def _protect_weights(self, optimizer: Optimizer) -> None:
        """Keep non-finite gradients out of the weights, and report where they came from."""
        loop, suspect = self._loop, self._loop.suspect
        skips_itself = internals.skips_bad_steps(optimizer)
        if loop.rerun and not skips_itself:
            self._drop_gradients()
        if suspect is None or loop.rerun:
            return
        if all_finite(self._gradients(optimizer)):
            # The script has fixed the gradients, or they are another optimizer's.
            if not suspect.loss_is_finite and all_finite(self._gradients()):
                loop.suspect = None
                self._warn(suspect.pending, _HARMLESS)
            return
        if skips_itself:
            return
        if has_own_step(optimizer):
            loop.trial = loop.trial or TrialStep(optimizer, self.engine.state.closure)
        else:
            self._refuse_step(suspect, self.engine.state.closure)

    def _end_trial(self, has_failed: bool = False) -> None:
        """See what an optimizer with its own `step` has done with the bad gradients."""
        loop = self._loop
        trial, loop.trial, suspect = loop.trial, None, loop.suspect
        if trial is None or suspect is None:
            return
        if trial.did_harm() or has_failed:
            self._refuse_step(suspect, None if has_failed else trial.closure, trial)
        elif loop.skips == _MAX_SKIPS and not loop.accumulates_bad:
            self._report_endless_skips(suspect.pending.stack)

    def _refuse_step(
        self, suspect: Suspect, closure: Callable[[], Any] | None, trial: TrialStep | None = None
    ) -> None:
        """Report the suspect as an error, and drop its gradients or undo the step on them."""
        engine, loop = self.engine, self._loop
        loop.suspect, pending = None, suspect.pending.changed(severity="error")
        if self._experiments.excuse(pending):
            return
        finding = engine.reporter.place(pending.finding, pending.stack)
        if finding is None or finding.severity != "error":
            engine.submit(pending)
            return
        if trial and not trial.can_undo and trial.did_harm():
            engine.submit(pending.changed(_HARMED))
            return
        if trial:
            trial.undo()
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

    def _record_loss(self) -> None:
        loop, history = self._loop, self._diagnosis.history
        if loop.loss is None:
            return
        was_unstable = history.is_unstable
        history.add(loop.loss)
        if history.is_unstable and not was_unstable:
            worst = max(history.recent, key=abs)
            message = f"the loss has grown from {history.trend.usual:.3g} to {worst:.3g}"
        elif history.has_just_collapsed:
            message = "the weights have grown a hundredfold, and the loss has fallen to exactly 0"
        else:
            return
        self._warn(PendingFinding(Finding("loss-diverged", message), loop.loss_stack))

    def _check_skipped_step(self) -> None:
        """No backward pass came, and the loss is the script's own. It may have seen a NaN."""
        if self._experiments.is_lost:
            return
        if list(nan_locals(list(stacks.live_frames()), losses_only=True)):
            self._warn(self._diagnose_loss(stacks.capture()), _SKIPPED)

    def _check_last_step_of_trial(self) -> None:
        """The script may have left the trial at a loss that no backward pass got."""
        state, history = self.engine.state, self._diagnosis.history
        if self.engine.stopper.cause or self._experiments.is_lost:
            return
        if self._loop.terms:
            self._check_abandoned_terms(is_last=False)
        elif state.calls.awaits_backward and state.calls.latest and history.has_exploded:
            message = "training has diverged, and the script left the trial in this step"
            finding = Finding("loss-diverged", message, notes=(history.describe(),))
            self._warn(PendingFinding(finding, state.calls.latest.stack))

    def _check_abandoned_terms(self, is_last: bool) -> None:
        """A model returned loss terms, and no backward pass followed."""
        loop = self._loop
        abandoned, loop.terms = loop.terms, None
        if abandoned is None or loop.rerun or all_finite(abandoned[0]):
            return
        pending = self._diagnose_loss(abandoned[1])
        if is_last:
            self._submit(pending)
        else:
            self._warn(pending, _SKIPPED)

    def _check_validation_losses(self, call: Call, losses: Sequence[Tensor]) -> None:
        losses = list(map(internals.local_values, filter(internals.has_values, losses)))
        loop = self._loop
        if (
            not losses
            or loop.suspect
            or loop.rerun
            or self._validations_diagnosed >= _MAX_DIAGNOSES
        ):
            return

        def check(values: list[Any]) -> None:
            if all(map(math.isfinite, values)):
                return
            self._validations_diagnosed += 1
            pending = self._diagnosis.by_rerunning(calls=[call])
            # A mean over no values is often handled, and is reported elsewhere if it is not.
            if pending and pending.finding.rule != "empty-reduction":
                self._warn(pending, _UNLEARNED)

        self.read(losses, check)

    def _suspect(self, loss: float, stack: stacks.Stack) -> None:
        engine, state = self.engine, self.engine.state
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

    def _report_endless_skips(self, stack: stacks.Stack) -> None:
        pending, is_explained = self._diagnose("no gradient is finite at any scale", stack, True)
        pending = pending.changed(_ENDLESS, severity="warning")
        if is_explained:
            self.engine.submit(pending)
        else:  # the next step will fail in the same way
            self._loop.rerun = StepRerun(self.engine, self._diagnosis, pending, None, (_ENDLESS,))

    def _diagnose_loss(self, stack: stacks.Stack) -> PendingFinding:
        return self._diagnose("the loss is not finite", stack, backward=False)[0]

    def _diagnose(
        self, what: str, stack: stacks.Stack, backward: bool
    ) -> tuple[PendingFinding, bool]:
        """The best finding that can be made now, and whether it is proven."""
        self._diagnoses += 1
        pending, is_proven = None, False
        if self._diagnoses <= _MAX_DIAGNOSES:
            with self.engine.shield():
                pending = self._diagnosis.by_rerunning(backward)
                is_proven = pending is not None and not pending.is_provisional
                if pending is None and not backward:
                    pending = self._diagnosis.from_tape() or self._empty_means.of_this_step()
        rule = "non-finite-gradient" if backward else "non-finite-value"
        pending = pending or self._diagnosis.unexplained(what, rule, stack)
        with self.engine.shield():
            pending = pending.pinned(self.engine.state.timeline.step_info())
        return pending, is_proven

    def _close(self) -> None:
        self._check_manual_update()
        if rerun := self._loop.rerun:
            self._conclude(rerun.fallback)
        else:
            self._dismiss()

    def _dismiss(self) -> None:
        """No optimizer used the bad value. A bad gradient alone is then no defect."""
        suspect, self._loop.suspect = self._loop.suspect, None
        if suspect and not suspect.loss_is_finite:
            self._warn(suspect.pending, _SKIPPED)

    def _warn(self, pending: PendingFinding, note: str | None = None) -> None:
        self._experiments.warn(pending.changed(note, severity="warning"))

    def _submit(self, pending: PendingFinding) -> None:
        if pending.finding.severity != "error" or not self._experiments.excuse(pending):
            self.engine.submit(pending)

    def _conclude(self, pending: PendingFinding | None) -> None:
        loop = self._loop
        if pending and loop.rerun:
            loop.rerun.end()
            loop.rerun = None
            self.engine.submit(pending)
            self.engine.hold(None)

    def _weights(self, optimizer: Optimizer | None = None) -> list[Tensor]:
        """Those of this optimizer, or else all that this thread may be training."""
        optimizers = [optimizer] if optimizer else list(self._loop.optimizers)
        if optimizers:
            return [
                w for each in optimizers for group in each.param_groups for w in group["params"]
            ]
        modules = self.engine.state.calls.learning_modules()
        return [weight for module in modules for weight in module.parameters()]

    def _gradients(self, optimizer: Optimizer | None = None) -> list[Tensor]:
        return [weight.grad for weight in self._weights(optimizer) if weight.grad is not None]

    def _drop_gradients(self) -> None:
        for weight in self._weights():
            weight.grad = None  # with zeros, momentum and decay would still move the weights
