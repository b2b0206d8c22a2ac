"""Repeating a failed step through the script's own loop, traced.

This reaches a loss that is computed outside any module. The run is ending anyway, and its
gradients are dropped meanwhile, so the weights stay as they were.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from detsan.sanitizer.attribution.batches import Batch
from detsan.sanitizer.context import Context
from detsan.sanitizer.incident import Incident
from detsan.sanitizer.numerics.diagnosis import Diagnosis
from detsan.sanitizer.numerics.trace import Trace
from detsan.sanitizer.timeline import Pass

_MAX_STEPS = 3  # a script that prefetches works on the batch a step after it is served


class Retrial:
    def __init__(
        self,
        context: Context,
        diagnosis: Diagnosis,
        fallback: Incident,
        batch: Batch | None,
        notes: tuple[str, ...] = (),
    ) -> None:
        """With no batch, the steps that come anyway are traced."""
        self._notes = notes
        self.fallback = fallback  # what to report if the value does not come back
        self._context, self._diagnosis, self._batch = context, diagnosis, batch
        self._served = False
        self._steps = 0
        self._trace = Trace(alone=False)
        self._trace.start()

    def run_now(self, step: Callable[[], Any]) -> None:
        self._served = True
        if self._batch:
            self._batch.random.restore()
        step()

    def may_go_on(self, loader_pass: Pass) -> bool:
        """Not into validation."""
        if self._batch is None:
            return loader_pass is self._context.timeline.current
        return loader_pass.loader is self._batch.loader_pass.loader

    def batch_to_serve(self) -> Batch | None:
        if self._served or self._batch is None:
            return None
        self._served = True
        self._batch.random.restore()
        return self._batch

    def judge(self, loss: Tensor | None, gradients: list[Tensor]) -> Incident | None:
        """After a backward pass: what to report, or None to try one more step."""
        self._steps += 1
        origin = self._trace.origin_among([*([] if loss is None else [loss]), *gradients])
        if origin is None:
            return self.fallback if self._steps >= _MAX_STEPS else None
        self.end()
        call = next(iter(self._context.calls.learning), None)
        incident = self._diagnosis.explain(origin, call)
        if incident is None:
            return self.fallback
        severity = self.fallback.finding.severity
        notes = (*incident.finding.notes, *self._notes)
        incident.finding = replace(incident.finding, severity=severity, notes=notes)
        incident.moment, incident.frame = self.fallback.moment, self.fallback.frame
        return incident

    def end(self) -> None:
        self._trace.stop()
