"""The progress of a run, and when bad steps or bad samples must stop it."""

import math

import msgspec

from detsan.divergence import LossTrend
from detsan.findings import Finding, counted
from detsan.training.loop.module import StepResult

_MAX_OVERFLOWS = 40  # in a row: by then the fp16 loss scale is almost 0
_MIN_FAULTS_ALLOWED = 20
_FRACTION_OF_FAULTS_ALLOWED = 0.02


class RunState(msgspec.Struct):
    """Stored as "progress" in last.ckpt, so the field names must not change."""

    epoch: int = 0  # the epoch of the next batch
    batch: int = 0  # finished batches of that epoch, per rank
    step: int = 0  # optimizer steps, skipped ones included
    awaits_validation: bool = False
    best: dict[str, float] = {}  # the scores of best.ckpt, and its epoch
    min_scores: list[float] | None = None  # by label, from the latest validation
    validations_since_best: int = 0
    samples: int = 0
    set_aside: int = 0  # skipped samples
    skipped: int = 0  # skipped steps
    usual_loss: float | None = None
    retries: int = 0
    rate_share: float = 1.0  # multiplies the learning rate; lowered at each retry

    @property
    def current_epoch(self) -> int:
        """The epoch to report. An epoch lasts until its validation ends."""
        return self.epoch - (self.batch == 0 and self.awaits_validation)


class HealthMonitor:
    """Follows the loss and counts faults. All ranks give it the same input, so they all agree."""

    def __init__(self, state: RunState, max_faults: int | None) -> None:
        self._state, self._max_faults = state, max_faults
        self._trend = LossTrend(state.usual_loss)
        self._overflows = 0

    @property
    def can_save(self) -> bool:
        """Whether the current weights may replace the last checkpoint."""
        return not self._trend.is_spike

    def update(self, step_result: StepResult) -> Finding | None:
        """Record one step. Return the error that must end the run, if there is one."""
        state = self._state
        state.samples += step_result.samples + step_result.set_aside
        state.set_aside += step_result.set_aside
        state.skipped += step_result.skipped and not step_result.overflowed
        self._overflows = self._overflows + 1 if step_result.overflowed else 0
        if step_result.samples and not step_result.overflowed:
            # A skipped step is bad even if its loss is finite: its gradients may not be.
            self._trend.add(math.inf if step_result.skipped else step_result.loss)
            state.usual_loss = self._trend.usual
        if self._trend.has_diverged or self._overflows >= _MAX_OVERFLOWS:
            steps, usual = max(self._trend.exploded_steps, self._overflows), state.usual_loss
            message = f"{steps} bad steps in a row: the loss is {step_result.loss:.3g}"
            if usual is not None:
                message += f", and it was about {usual:.3g}"
            remedy = "Lower --learning-rate, or pass --retries 2 to retry with a lower one."
            return Finding("loss-diverged", message, help=remedy)
        return self._too_many_faults()

    def _too_many_faults(self) -> Finding | None:
        state = self._state
        allowed = self._max_faults
        if allowed is None:
            allowed = max(_MIN_FAULTS_ALLOWED, int(_FRACTION_OF_FAULTS_ALLOWED * state.samples))
        if state.set_aside + state.skipped <= allowed:
            return None
        message = (
            f"{counted(state.set_aside, 'sample')} and {counted(state.skipped, 'step')} "
            f"were skipped, out of {counted(state.samples, 'sample')} seen"
        )
        return Finding("too-many-faults", message)
