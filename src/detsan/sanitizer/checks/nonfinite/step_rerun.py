"""Repeating a failed step through the script's own loop, traced.

This reaches a loss that is computed outside any module. The run is ending anyway, and its
gradients are dropped meanwhile, so the weights stay as they were.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from detsan.sanitizer.attribution.batches import ServedBatch
from detsan.sanitizer.checks.nonfinite.diagnosis import Diagnosis
from detsan.sanitizer.checks.nonfinite.trace import Trace
from detsan.sanitizer.engine.engine import Engine
from detsan.sanitizer.engine.pending import PendingFinding
from detsan.sanitizer.recording.timeline import LoaderPass

_MAX_STEPS = 3  # a script that prefetches works on the batch a step after it is served


class StepRerun:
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
