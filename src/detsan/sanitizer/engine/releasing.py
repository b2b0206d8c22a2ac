"""Letting go of a loop's dataset and device memory when the loop is over.

While a loop runs, each step displaces what was kept of the one before. Nothing displaces the last.
"""

from detsan.sanitizer.engine.engine import Engine
from detsan.sanitizer.engine.state import StepState


def release(engine: Engine, state: StepState) -> None:
    """Keep only what the script keeps, unless its loop goes on."""
    if engine.is_device_dead:
        return
    current, calls = state.timeline.current, state.calls
    state.timeline.release_datasets(even_unused=calls.has_lost_models)
    if state.is_busy or (current and current.is_open):
        return
    state.finder.batches.release()
    if calls.has_lost_models or not calls.awaits_backward:
        calls.release()
    if not calls.awaits_backward:
        with engine.states.acting_for(state):
            engine.emit("on_release")


def after_deletion(engine: Engine) -> None:
    """A model or a loader's iterator is gone. This may be called in any thread.

    An exception also deletes the iterator, in the middle of a step that must still be explained.
    """
    for state in list(engine.states.by_thread.values()):
        if state.calls.has_lost_models or state.timeline.is_between_steps:
            release(engine, state)
