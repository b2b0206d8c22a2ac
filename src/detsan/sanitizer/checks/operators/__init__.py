"""Turning a violation of an operator's precondition into a finding with its sample.

Finding the sample may run the model again, which cannot be done inside a kernel. So a violation
waits until the next safe point.
"""

import re
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from detsan.errors import SanitizerError
from detsan.sanitizer.attribution.finder import Attribution
from detsan.sanitizer.attribution.layout import Layout
from detsan.sanitizer.attribution.owners import (
    owners_by_image_index,
    owners_by_position,
    owners_of_index,
    owners_of_label,
)
from detsan.sanitizer.checks.operators.guard import Guard
from detsan.sanitizer.checks.operators.op_call import Violation
from detsan.sanitizer.engine.check import Check
from detsan.sanitizer.engine.events import Backward
from detsan.sanitizer.engine.pending import BadIndex, PendingFinding, Repro
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.calls import Call
from detsan.sanitizer.recording.rerun import NotRepeatableError, SoloMode, rerun
from detsan.sanitizer.runtime.signals import is_from_signal_handler

_MAX_WAITING = 64
# A cast turns NaN and infinity into the smallest integer on x86, and into either end on CUDA.
_NAN_AS_INTEGER = 2**31 - 1
_WRITTEN_OUT = re.compile(r"\[\s*(-?\d+\s*,\s*)*-\d+\s*(,\s*-?\d+\s*)*\]")  # such as [0, -1]
_CLAMPED = "The run continued with the value clamped into range."


class OperatorCheck(Check):
    """Checks the arguments of operators that index, sample or pool, before their kernels run."""

    covers = "operators' arguments"

    def start(self) -> None:
        self._guard = Guard(self.engine, self._receive)
        self._has_clamped = False
        self._guard.install()

    def before_backward(self, backward: Backward) -> None:
        self._guard.may_be_in_backward = True

    def after_backward(self, backward: Backward) -> None:
        self._guard.may_be_in_backward = False

    def after_warmup(self) -> None:
        """By now a model's own matcher or anchors would have shown a bad index."""
        self._guard.skips_safe_callers = True

    def before_read(self) -> None:
        if read := self._guard.take_deferred():
            self.read(*read)

    def _receive(self, violation: Violation) -> bool:
        """Return whether the operator should get safe values. Raises if it must not run at all."""
        engine, state, op = self.engine, self.engine.state, violation.range_check.op
        if state.rerun_findings is not None:
            state.rerun_findings.append(self._pending(violation))
            if violation.finding.severity == "error":
                raise SanitizerError(str(violation.finding))
            return False
        finding = engine.reporter.place(violation.finding, op.stack)
        if finding is None or _is_intended(violation):
            return False
        if op.in_backward and self._has_clamped:
            return True  # the backward pass of a fault that is already reported
        pending = self._pending(violation)
        if engine.is_loading and (sample := state.finder.names.being_loaded(stacks.live_frames())):
            finding = replace(finding, samples=(sample,))
            pending.attribute = partial(Attribution, (sample,))
            pending.bad_index, pending.may_be_nan = None, False
        stops = engine.stopper.stops(finding)
        if torch.utils.data.get_worker_info() is None:
            if not state.later and not engine.reporter.knows(finding):
                engine.hold(finding)
            if len(state.later) < _MAX_WAITING or violation.finding.severity == "error":
                state.later.append(partial(self._submit, pending))
        elif not stops:  # a worker has no safe point; its errors are sent with the exception
            engine.submit(pending)
        if stops and violation.in_kernel:
            engine.hold(finding)
            raise SanitizerError(str(finding), finding)
        clamps = finding.rule != "index-negative"
        self._has_clamped |= clamps
        return clamps

    def _submit(self, pending: PendingFinding) -> None:
        engine = self.engine
        if engine.stopper.cause is None:  # what follows an error is only its consequence
            engine.submit_cause(pending)
        if not engine.state.later:
            engine.hold(None)
        if self._has_clamped and engine.stopper.cause is None:
            self._guard.guard_backward_too()

    def _pending(self, violation: Violation) -> PendingFinding:
        finding, range_check = violation.finding, violation.range_check
        op, precondition, stopper = range_check.op, range_check.precondition, self.engine.stopper
        if stopper.goes_on and finding.severity == "error" and precondition.repairs:
            finding = replace(finding, notes=(_CLAMPED,))
        pending = PendingFinding(
            finding,
            op.stack,
            partial(self._attribute, violation),
            repro=Repro(
                "operator", {"operator": op.name, "rule": finding.rule}, (op.given, op.kwargs)
            ),
            frame=stacks.user_frame() if stopper.debugs else None,
            may_be_nan=not abs(violation.value) < _NAN_AS_INTEGER,
        )
        is_index = finding.rule == "index-out-of-bounds" and precondition.source
        if is_index and range_check.values is not None:
            pending.bad_index = BadIndex(range_check.values, int(range_check.high) + 1)
        return pending

    def _attribute(self, violation: Violation) -> Attribution:
        """Find the samples that caused the violation, trying the strongest evidence first."""
        state, range_check = self.engine.state, violation.range_check
        finder = state.finder
        inside = range_check.op.call
        call = inside or state.calls.latest
        given, offending = range_check.values, violation.offending()
        if range_check.precondition.rule == "roi-batch-index":
            return finder.unknown(finder.batch_of(call))
        recurs = partial(self._recurs, violation)
        if given is None or offending is None:
            found = finder.by_rerunning(inside, partial(recurs, inside)) if inside else None
            return found or finder.unknown(finder.batch_of(call))
        source = range_check.precondition.source

        def derived(layout: Layout) -> set[int]:
            if source is None:
                return set()
            size, sides = int(range_check.high) + 1, layout.image_sides()
            return owners_of_index(layout, given, offending, size, sides)

        def suggested(layout: Layout) -> set[int]:
            if source == "label":
                return owners_of_label(layout, given[offending], int(range_check.high) + 1)
            return set() if source else owners_by_position(layout, offending)

        def placed(layout: Layout) -> set[int]:
            owners = set()
            if source == "label":
                owners = owners_by_position(layout, offending)
            elif source == "index":
                owners = owners_by_image_index(layout, range_check.op.given, offending)
            return owners if len(owners) < layout.size or layout.size == 1 else set()

        calls = [inside] if inside else state.calls_to_blame()
        return (
            finder.in_one_batch(calls, derived, "the offending value")
            or (inside and finder.by_rerunning(inside, partial(recurs, inside)))
            or finder.in_one_batch(calls, suggested, "the offending value")
            or finder.in_one_batch(calls, placed, "the place of the offending value")
            or finder.unknown(finder.batch_of(call))
        )

    def _recurs(self, violation: Violation, call: Call, inputs: Any) -> bool:
        with self.engine.rerunning() as seen:
            try:
                rerun(call, inputs, SoloMode())
            except Exception as error:  # mostly the guard's own, which TorchScript may have wrapped
                if isinstance(error, NotRepeatableError) or is_from_signal_handler(error):
                    raise
        wanted = violation.range_check.op.name, violation.finding.rule
        return any((p.finding.evidence["operator"], p.finding.rule) == wanted for p in seen)


def _is_intended(violation: Violation) -> bool:
    """Whether a negative index is intended: in a backward pass, or written as a literal."""
    op = violation.range_check.op
    return violation.finding.rule == "index-negative" and (
        op.in_backward or bool(_WRITTEN_OUT.search(stacks.source_at(stacks.place_of(op.stack))))
    )
