"""When a run stops for its loss, and when its weights may be saved."""

import pytest

from detsan.training.loop.module import StepResult
from detsan.training.loop.state import HealthMonitor, RunState


def step(loss, *, skipped=False, overflowed=False):
    return StepResult(loss, skipped, overflowed, samples=2, set_aside=0, stop=0, terms={})


def rules(monitor, steps):
    return [error and error.rule for error in map(monitor.update, steps)]


@pytest.mark.parametrize("bad", [step(201.0), step(2.0, skipped=True)])
def test_six_bad_steps_in_a_row_stop_a_resumed_run(bad):
    monitor = HealthMonitor(RunState(usual_loss=2.0), max_faults=None)
    assert rules(monitor, [*[bad] * 5, step(2.0), *[bad] * 6]) == [None] * 11 + ["loss-diverged"]


def test_a_spike_is_not_saved_and_does_not_stop_the_run():
    state = RunState()
    monitor = HealthMonitor(state, max_faults=None)
    assert not any(rules(monitor, [step(2.0), *[step(199.0)] * 10]))
    assert (monitor.can_save, state.usual_loss) == (False, 2.0)
    monitor.update(step(3.0))
    assert monitor.can_save
    assert 2.0 < state.usual_loss < 3.0


def test_fp16_overflows_stop_the_run_only_when_the_loss_scale_is_used_up():
    monitor = HealthMonitor(RunState(), max_faults=0)
    overflows = [step(2.0, skipped=True, overflowed=True)] * 40
    assert rules(monitor, overflows) == [None] * 39 + ["loss-diverged"]
