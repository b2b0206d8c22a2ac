"""Telling the launcher where the run is, since nothing else is left after a crash or a kill."""

from detsan.sanitizer.engine.engine import Engine

_MAX_INDICES = 64


def write_progress(engine: Engine) -> None:
    if journal := engine.journal:
        state = engine.state
        batch = state.finder.batches.newest
        indices = [key for key in batch.keys[:_MAX_INDICES] if type(key) is int] if batch else []
        totals = vars(engine.states.totals)
        journal.progress({**totals, **state.timeline.step_info(), "batch": indices})
