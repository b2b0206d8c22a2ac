"""Checking each step's loss and gradients, with one read, before the weights change."""

import math
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from detsan.findings import Finding
from detsan.sanitizer import internals
from detsan.sanitizer.checks.nonfinite.diagnosis import Diagnosis, nan_locals
from detsan.sanitizer.checks.nonfinite.empty_mean import EmptyMeans
from detsan.sanitizer.checks.nonfinite.experiments import Experiments
from detsan.sanitizer.checks.nonfinite.guard import MAX_DIAGNOSES, MAX_SKIPS, SKIPPED, WeightGuard
from detsan.sanitizer.checks.nonfinite.loop import Loop, are_plain, loss_and_norms
from detsan.sanitizer.checks.nonfinite.optimizers import TrainingHistory, may_search
from detsan.sanitizer.engine.check import Check
from detsan.sanitizer.engine.events import Backward, Failure, Forward
from detsan.sanitizer.engine.pending import PendingFinding
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.calls import Call
from detsan.sanitizer.recording.losses import by_key, is_term, losses_in
from detsan.sanitizer.recording.readback import all_finite
from detsan.sanitizer.recording.timeline import LoaderPass

_EARLY_STEPS = 8  # in which one step can blow the weights up before any loss shows it
_MAY_COME_FROM_NAN = (ArithmeticError, AssertionError, RuntimeError, ValueError)
_UNLEARNED = "No gradient was taken, so the weights are unharmed, but this loss means nothing."


class NonFiniteCheck(Check):
    """Keeps NaN and infinity out of the weights, and finds the operator that made them."""

    def start(self) -> None:
        self._diagnosis, self._empty_means = Diagnosis(self.engine), EmptyMeans(self.engine)
        self._experiments = Experiments(self.engine, self._diagnosis)
        self._guard = WeightGuard(
            self.engine, self._diagnosis, self._empty_means, self._experiments
        )
        self._histories: weakref.WeakKeyDictionary[Optimizer, TrainingHistory] = (
            weakref.WeakKeyDictionary()
        )
        self._validations_diagnosed = 0

    @property
    def _loop(self) -> Loop:
        return self.engine.state.scratch(Loop)

    def after_warmup(self) -> None:
        self._diagnosis.tape.remove_unused_hooks()

    def on_optimizer(self, optimizer: Optimizer) -> None:
        """It may be for another model, whose loss must not be compared with this one's."""
        self._guard.check_manual_update()
        self._loop.optimizers.add(optimizer)
        self._diagnosis.history = TrainingHistory()

    def on_trial_end(self) -> None:
        """Report how the trial ended, and let the next one inherit none of its bad values."""
        self._guard.close()
        self._check_last_step_of_trial()
        loop = self._loop
        loop.terms, loop.loss, loop.skips = None, None, 0
        # The script may keep the optimizer of a failed trial, and so its gradients.
        loop.optimizers -= {o for o in loop.optimizers if not all_finite(self._guard.gradients(o))}
        self._diagnosis.tape.clear()
        self._empty_means.forget()
        self._guard.diagnoses = self._validations_diagnosed = 0

    def on_forward(self, forward: Forward) -> None:
        if self._loop.undoable:
            self._guard.end_own_step()
        self._guard.check_manual_update()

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
        if loop.undoable:
            self._guard.end_own_step()
        loop.accumulates_bad = bool(loop.suspect or loop.skips) and not all_finite(
            self._guard.gradients()
        )
        if not loop.accumulates_bad:
            self._guard.dismiss()

    def after_backward(self, backward: Backward) -> None:
        loop, weights = self._loop, self._guard.weights()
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
            self._guard.conclude(loop.rerun.evaluate(backward.loss, gradients))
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
            self._guard.protect_weights(optimizer)
        self._diagnosis.history, loop.has_stepped = self._histories[optimizer], True
        self._record_loss()
        if self.engine.state.closure:
            loop.is_probing = may_search(optimizer)

    def after_step(self, optimizer: Optimizer) -> None:
        loop, state = self._loop, self.engine.state
        loop.is_probing = False
        if state.timeline.job.steps <= _EARLY_STEPS and self.engine.sweep():
            self._diagnosis.history.keep_norms()
        if loop.undoable and loop.undoable.optimizer() is optimizer:
            self._guard.end_own_step()
            self.engine.stopper.stop_if_due()

    def before_batch(self, loader_pass: LoaderPass) -> None:
        loop, state = self._loop, self.engine.state
        self._guard.check_manual_update()
        if loop.terms:
            self._check_abandoned_terms(is_last=False)
        elif state.calls.awaits_backward and not (loop.suspect or loop.rerun):
            self._check_skipped_step()
        self._diagnosis.tape.clear()
        if loop.rerun and loop.rerun.may_go_on(loader_pass):
            self.engine.repeat_step(loop.rerun.batch_to_serve())
        elif loop.rerun:
            self._guard.conclude(loop.rerun.fallback)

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
        if self._loop.undoable:  # the optimizer has refused the gradients by raising
            self._guard.end_own_step(has_failed=True)
        self._guard.close()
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
        self._guard.close()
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
            self._guard.suspect(loss, backward.stack)
        elif loop.skips == MAX_SKIPS and not loop.accumulates_bad:
            self._guard.report_endless_skips(backward.stack)
        if not loop.optimizers:  # the script updates the weights itself
            if loop.suspect:
                modules = self.engine.state.calls.learning_modules()
                loop.suspect.modules = list(map(weakref.ref, modules))
            self._record_loss()
            loop.has_stepped = True
        self._diagnosis.tape.clear()
        if loop.suspect or loop.rerun:
            self._empty_means.forget()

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
        self._guard.warn(PendingFinding(Finding("loss-diverged", message), loop.loss_stack))

    def _check_skipped_step(self) -> None:
        """No backward pass came, and the loss is the script's own. It may have seen a NaN."""
        if self._experiments.is_lost:
            return
        if list(nan_locals(list(stacks.live_frames()), losses_only=True)):
            self._guard.warn(self._guard.diagnose_loss(stacks.capture()), SKIPPED)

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
            self._guard.warn(PendingFinding(finding, state.calls.latest.stack))

    def _check_abandoned_terms(self, is_last: bool) -> None:
        """A model returned loss terms, and no backward pass followed."""
        loop = self._loop
        abandoned, loop.terms = loop.terms, None
        if abandoned is None or loop.rerun or all_finite(abandoned[0]):
            return
        pending = self._guard.diagnose_loss(abandoned[1])
        if is_last:
            self._guard.submit(pending)
        else:
            self._guard.warn(pending, SKIPPED)

    def _check_validation_losses(self, call: Call, losses: Sequence[Tensor]) -> None:
        losses = list(map(internals.local_values, filter(internals.has_values, losses)))
        loop = self._loop
        if not losses or loop.suspect or loop.rerun or self._validations_diagnosed >= MAX_DIAGNOSES:
            return

        def check(values: list[Any]) -> None:
            if all(map(math.isfinite, values)):
                return
            self._validations_diagnosed += 1
            pending = self._diagnosis.by_rerunning(calls=[call])
            # A mean over no values is often handled, and is reported elsewhere if it is not.
            if pending and pending.finding.rule != "empty-reduction":
                self._guard.warn(pending, _UNLEARNED)

        self.read(losses, check)
