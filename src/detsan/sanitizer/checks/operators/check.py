"""From a breach of an operator's precondition to a finding with its sample.

A kernel is no place to run a model again, so a breach waits until the next safe point.
"""

import math
import re
from collections import deque
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from detsan.errors import SanitizerError
from detsan.sanitizer.attribution import values
from detsan.sanitizer.attribution.layout import Layout
from detsan.sanitizer.attribution.result import Attribution
from detsan.sanitizer.checks.nonfinite.diagnosis import Diagnosis
from detsan.sanitizer.checks.operators.op_call import Violation
from detsan.sanitizer.engine.engine import Context
from detsan.sanitizer.engine.pending import PendingFinding, Repro
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.calls import Call, NotRepeatableError, SoloMode, rerun

_MAX_WAITING = 64
_NAN_AS_INTEGER = (-(2**63), -(2**31))
_WRITTEN_OUT = re.compile(r"\[\s*(-?\d+\s*,\s*)*-\d+\s*(,\s*-?\d+\s*)*\]")  # such as [0, -1]
_REPAIRED = "The run went on with the value clamped into range."


class OperatorCheck:
    def __init__(self, context: Context, diagnosis: Diagnosis) -> None:
        self._context, self._diagnosis = context, diagnosis
        self._waiting: deque[Violation] = deque()
        self._has_repaired = False

    def receive(self, violation: Violation) -> bool:
        """False if the operator is to be left alone. Raises where the kernel must not run."""
        context, op = self._context, violation.range_check.op
        finding = context.reporter.place(violation.finding, op.stack)
        if finding is None or self._is_meant(violation):
            return False
        if op.in_backward and self._has_repaired:
            return True  # the gradient of a fault that is already known
        if context.loading:
            violation.loading = context.finder.names.being_loaded(stacks.live_frames())
            finding = replace(finding, samples=tuple(filter(None, [violation.loading])))
        if context.reporter.debugs:
            violation.frame = stacks.user_frame()
        stops = context.reporter.stops(finding)
        if torch.utils.data.get_worker_info() is None:
            if not self._waiting and not context.reporter.knows(finding):
                context.reporter.hold(finding)
            self._queue(violation)
        elif not stops:  # a worker reaches no safe point; its errors leave with the exception
            context.reporter.submit(self._pending(violation))
        if stops and violation.in_kernel:
            context.reporter.hold(finding)
            raise SanitizerError(str(finding), finding)
        self._has_repaired |= finding.rule != "index-negative"
        return finding.rule != "index-negative"

    def settle(self) -> None:
        """Report what has come in. After an error that stops the run, the rest is its wake."""
        if not self._waiting:
            return
        reporter = self._context.reporter
        while self._waiting:
            violation = self._waiting.popleft()
            if reporter.stopping is None:
                with reporter.shield():
                    reporter.submit(self._cause_of(violation) or self._pending(violation))
        reporter.hold(None)
        if self._has_repaired and reporter.stopping is None:
            self._context.guard.guard_backward_too()

    def forget(self) -> None:
        self._waiting.clear()

    def _queue(self, violation: Violation) -> None:
        if len(self._waiting) < _MAX_WAITING or violation.finding.severity == "error":
            self._waiting.append(violation)

    def _is_meant(self, violation: Violation) -> bool:
        """A negative index is ordinary in the gradient of a read, and where it is spelled out."""
        op = violation.range_check.op
        return violation.finding.rule == "index-negative" and (
            op.in_backward or bool(_WRITTEN_OUT.search(stacks.source_at(stacks.place_of(op.stack))))
        )

    def _cause_of(self, violation: Violation) -> PendingFinding | None:
        """A NaN that reaches an operator was born somewhere else."""
        suspect = not math.isfinite(violation.value) or violation.value in _NAN_AS_INTEGER
        if violation.loading or not suspect:
            return None
        return self._diagnosis.of_violation(violation)

    def _pending(self, violation: Violation) -> PendingFinding:
        finding, op = violation.finding, violation.range_check.op
        goes_on = self._context.reporter.settings.on_error == "report"
        if goes_on and finding.severity == "error" and violation.range_check.precondition.repairs:
            finding = replace(finding, notes=(_REPAIRED,))
        return PendingFinding(
            finding,
            op.stack,
            partial(self._blame, violation),
            repro=Repro("operator", {"operator": op.name}, (op.given, op.kwargs)),
            frame=violation.frame,
        )

    def _blame(self, violation: Violation) -> Attribution:
        """The strongest evidence first."""
        if violation.loading:
            return Attribution((violation.loading,))
        finder, range_check = self._context.finder, violation.range_check
        inside = range_check.op.call
        call = inside or self._context.calls.latest
        given, offending = range_check.values, violation.offending()
        if given is None or offending is None or range_check.precondition.rule == "roi-batch-index":
            return finder.unknown(finder.batch_of(call))
        source = range_check.precondition.source

        def derived(layout: Layout) -> set[int]:
            size, sides = int(range_check.high) + 1, layout.image_sides()
            return (
                values.owners_of_index(layout, given, offending, size, sides) if source else set()
            )

        def suggested(layout: Layout) -> set[int]:
            if source == "label":
                return values.owners_of_label(layout, given[offending], int(range_check.high) + 1)
            return set() if source else values.owners_by_position(layout, offending)

        def placed(layout: Layout) -> set[int]:
            owners = set()
            if source == "label":
                owners = values.owners_by_position(layout, offending)
            elif source == "index":
                owners = values.owners_by_image_index(layout, range_check.op.given, offending)
            return owners if len(owners) < layout.size or layout.size == 1 else set()

        calls = [inside] if inside else self._context.calls.of_step()
        return (
            finder.in_one_batch(calls, derived, "the offending value")
            or (inside and finder.by_rerunning(inside, partial(self._recurs, violation, inside)))
            or finder.in_one_batch(calls, suggested, "the offending value")
            or finder.in_one_batch(calls, placed, "the place of the offending value")
            or finder.unknown(finder.batch_of(call))
        )

    def _recurs(self, violation: Violation, call: Call, inputs: Any) -> bool:
        with self._context.investigating() as seen:
            try:
                rerun(call, inputs, SoloMode())
            except NotRepeatableError:
                raise
            except Exception:
                pass  # the guard's own stop, as it is or as TorchScript rewords it
        name, rule = violation.range_check.op.name, violation.finding.rule
        return any((v.range_check.op.name, v.finding.rule) == (name, rule) for v in seen)
