"""Every check of a session, and the order in which they see a step."""

from typing import Any

from torch import Tensor

from detsan.sanitizer import internals
from detsan.sanitizer.attribution.batches import ServedBatch
from detsan.sanitizer.checks.exceptions import ExceptionCheck
from detsan.sanitizer.checks.losses.clamp import LossClampCheck
from detsan.sanitizer.checks.losses.terms import LossTermCheck, losses_in
from detsan.sanitizer.checks.nonfinite.check import NonFiniteCheck
from detsan.sanitizer.checks.nonfinite.diagnosis import Diagnosis
from detsan.sanitizer.checks.nonfinite.empty_mean import ShapeWatch
from detsan.sanitizer.checks.operators.check import OperatorCheck
from detsan.sanitizer.checks.ranks.check import RankCheck
from detsan.sanitizer.checks.setup import SetupCheck
from detsan.sanitizer.checks.targets.check import TargetCheck
from detsan.sanitizer.checks.targets.nonfinite_boxes import NonFiniteBoxCheck
from detsan.sanitizer.engine.engine import Context
from detsan.sanitizer.engine.stopping import Stopper
from detsan.sanitizer.recording import graph
from detsan.sanitizer.recording.calls import Call


class Checks:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.stopper = Stopper(context.reporter)
        self.diagnosis = Diagnosis(context)
        self.violations = OperatorCheck(context, self.diagnosis)
        self.detectors = TargetCheck(context, self.stopper.stop_if_due)
        self.lost_boxes = NonFiniteBoxCheck(context)
        self.shapes = ShapeWatch(context)
        self.numerics = NonFiniteCheck(context, self.diagnosis, self.shapes)
        self.terms = LossTermCheck(context)
        self.caps = LossClampCheck(context)
        self.setup = SetupCheck(context)
        self.ranks = RankCheck(context)
        self.failures = ExceptionCheck(context, self.numerics, self.ranks)

    def batch_served(self, batch: ServedBatch) -> None:
        self.setup.batch_served(batch)
        is_for_training = batch.loader_pass.epoch is not None
        if not (is_for_training and self.detectors.has_checked):  # or a contract will see it
            self.lost_boxes.batch_served(batch)
        self.ranks.start_if_distributed()

    def model_called(self, call: Call) -> None:
        self.setup.model_called(call)
        self.detectors.model_called(call)

    def model_returned(self, call: Call, output: Any) -> None:
        if not call.grad_enabled:
            self.numerics.validated(call, losses_in(output))
            self.lost_boxes.went_unnoticed([call])
            return
        if self.terms.awaits_verdict:
            self.end_step()
        self.terms.model_returned(output, call.stack)

    def before_backward(self, loss: Tensor | None, unscaled: Tensor | None) -> None:
        root = None if loss is None else loss.grad_fn
        top = graph.top_of(root)
        self.caps.before_backward(root, [node for node, holds_terms in top.items() if holds_terms])
        self.terms.before_backward(loss, unscaled, top)
        for call in self._context.calls.learning:
            self.setup.model_trained(call)
        if not self._context.timeline.steps:
            self.ranks.start_if_distributed()
            if not self.detectors.has_checked:
                self._note_unknown_model()

    def after_backward(self, loss: Tensor | None, scaled: bool) -> None:
        self.caps.after_backward(self.numerics.after_backward(loss, scaled, self.caps.flags()))
        self.diagnosis.tape.clear()
        if self.numerics.is_suspicious:
            self.shapes.forget()
        else:
            self.lost_boxes.went_unnoticed(self._context.calls.of_step())

    def end_step(self, for_good: bool = False) -> None:
        """`for_good` says that the script has ended here, and will take no other step."""
        if abandoned := self.terms.step_ended():
            self.numerics.step_abandoned(*abandoned, for_good)

    def before_batch(self) -> None:
        self.failures.survived()
        if self.terms.is_idle and self._context.calls.awaits_backward:
            self.numerics.step_skipped()
        self.end_step()

    def narrow(self) -> None:
        """Remove the hooks that the first steps have shown no need for."""
        self.diagnosis.tape.narrow()
        self.terms.narrow()
        self.caps.narrow()

    def forget(self) -> None:
        """In a forked child, to which the parent's open questions do not belong."""
        of_steps = (self.violations, self.numerics, self.terms, self.shapes)
        for check in (*of_steps, self.failures, self.ranks):
            check.forget()

    def _note_unknown_model(self) -> None:
        call = next(iter(self._context.calls.learning), None)
        name = type(internals.uncompiled(call.module)).__name__ if call else "the model"
        self._context.reporter.cannot_see(
            f"the boxes, labels and masks given to {name}, whose conventions detsan does not know"
        )
