"""Findings about inferred targets that wait before they are reported.

Their step may still fail with an error that says more, and later batches may show another
convention.
"""

from dataclasses import dataclass

from detsan.sanitizer.checks.targets.inferred import InferredTargets
from detsan.sanitizer.engine.pending import PendingFinding
from detsan.targets import BoxConvention


@dataclass
class _Held:
    pending: PendingFinding
    source: InferredTargets
    convention: BoxConvention | None  # None if the finding is true in every convention

    @property
    def is_decided(self) -> bool:
        return self.convention is None or self.source.is_settled

    @property
    def is_true(self) -> bool:
        if self.convention is None:
            return True
        return self.source.are_boxes and self.convention == self.source.inference.convention


class HeldFindings:
    def __init__(self) -> None:
        self._of_step: list[_Held] = []
        self._of_run: list[_Held] = []

    def add(self, pending: PendingFinding, source: InferredTargets) -> None:
        is_certain = pending.finding.rule == "box-not-finite"
        convention = None if is_certain else source.inference.convention
        self._of_step.append(_Held(pending, source, convention))

    def release(self, step_failed: bool, is_last: bool) -> list[PendingFinding]:
        """At the end of a step: the findings that are now ready to be reported."""
        if not (self._of_step or self._of_run):
            return []
        waiting = self._of_run if step_failed else self._of_run + self._of_step
        self._of_step = []
        self._of_run = [held for held in waiting if not (held.is_decided or is_last)]
        return [held.pending for held in waiting if (held.is_decided or is_last) and held.is_true]
