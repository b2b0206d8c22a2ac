"""Deciding when bad steps or bad samples must stop a run."""

import math

from detsan.findings import Finding, counted
from detsan.training.loop.module import StepResult
from detsan.training.loop.state import RunState

_EXPLODED = 50.0  # times the usual loss
_UNSETTLED = 10.0  # times the usual loss: such weights are not saved
_MAX_BAD_STEPS = 6  # in a row
_MAX_OVERFLOWS = 40  # in a row: by then the fp16 loss scale is almost 0
_MIN_FAULTS_ALLOWED = 20
_FRACTION_OF_FAULTS_ALLOWED = 0.02
_SMOOTHING = 0.02


class HealthMonitor:
    """Follows the loss and counts faults. All ranks give it the same input, so they all agree."""

    def __init__(self, state: RunState, max_faults: int | None) -> None:
        self._state, self._max_faults = state, max_faults
        self._bad_steps = self._overflows = 0
        self.can_save = True  # whether these weights may replace the last checkpoint

    def update(self, step_result: StepResult) -> Finding | None:
        """Record one step. Return the error that must end the run, if there is one."""
        state = self._state
        state.samples += step_result.samples + step_result.set_aside
        state.set_aside += step_result.set_aside
        state.skipped += step_result.skipped and not step_result.overflowed
        self._overflows = self._overflows + 1 if step_result.overflowed else 0
        if step_result.samples and not step_result.overflowed:
            self._follow_loss(step_result)
        if self._bad_steps >= _MAX_BAD_STEPS or self._overflows >= _MAX_OVERFLOWS:
            steps, usual = max(self._bad_steps, self._overflows), state.usual_loss
            message = f"{steps} bad steps in a row: the loss is {step_result.loss:.3g}"
            if usual is not None:
                message += f", and it was about {usual:.3g}"
            remedy = "Lower --learning-rate, or pass --retries 2 to retry with a lower one."
            return Finding("loss-diverged", message, help=remedy)
        return self._too_many_faults()

    def _follow_loss(self, step_result: StepResult) -> None:
        usual = self._state.usual_loss
        growth = 1.0 if usual is None else step_result.loss / max(usual, 0.1)
        if step_result.skipped:
            growth = math.inf
        self._bad_steps = self._bad_steps + 1 if growth > _EXPLODED else 0
        self.can_save = growth < _UNSETTLED
        if self.can_save:
            self._state.usual_loss = (
                step_result.loss
                if usual is None
                else usual + _SMOOTHING * (step_result.loss - usual)
            )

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
