"""Findings about inferred targets that wait before they are reported.

Their step may still fail with an error that says more, and later batches may show another
convention, or that the defect is what this trainer does with every sample.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

from detsan.sanitizer.checks.targets.inferred import InferredTargets, Suspicion
from detsan.sanitizer.engine.pending import PendingFinding


@dataclass
class _Held:
    pending: PendingFinding
    suspicion: Suspicion
    source: InferredTargets


class HeldFindings:
    def __init__(self) -> None:
        self._of_step: list[_Held] = []
        self._of_run: list[_Held] = []

    def __bool__(self) -> bool:
        return bool(self._of_step or self._of_run)

    def add(self, pending: PendingFinding, suspicion: Suspicion, source: InferredTargets) -> None:
        """`pending` must be pinned. Most suspicions are dropped, and those keep no tensors."""
        blame = replace(pending.attribute(), batch=None, shown=None)
        if source.severity_of(suspicion) != "warning":
            blame = replace(blame, confirmed=None)
        self._of_step.append(_Held(replace(pending, attribute=lambda: blame), suspicion, source))

    def drop_step(self) -> None:
        self._of_step = []

    def release(self, errors: Collection[str], is_last: bool) -> list[PendingFinding]:
        """At the end of a step: the findings that are now ready to be reported.

        `errors` has the rules of the errors so far if this step has failed, and is otherwise empty.
        """
        of_step, self._of_step = self._of_step, []
        if errors:  # of this step, only a warning that may be the error's cause is worth reading
            said = {*errors, "box-not-finite"}
            of_step = [h for h in of_step if h.suspicion.finding.rule not in said]
            of_step = [h for h in of_step if h.source.severity_of(h.suspicion) == "warning"]
        waiting, self._of_run = self._of_run + of_step, []
        ready: dict[str, PendingFinding] = {}
        for held in waiting:
            if not (is_last or held.source.is_settled or held.suspicion.is_certain):
                self._of_run.append(held)
            elif severity := held.source.severity_of(held.suspicion):
                # A model and its criterion may get the same targets.
                key = f"{held.pending.finding.rule} {held.pending.step_info}"
                if key not in ready or severity == "warning":
                    ready[key] = held.pending.changed(severity=severity)
        return [_confirmed(pending) if is_last else pending for pending in ready.values()]


def _confirmed(pending: PendingFinding) -> PendingFinding:
    """The run is over, so samples may be loaded again to see if a collate function moved them."""
    blame = pending.attribute()
    if pending.finding.severity != "warning" or not (confirmed := blame.confirmed):
        return pending
    return replace(pending, attribute=lambda: replace(blame, samples=confirmed()))
