"""A thread in each rank that compares its collectives with the other ranks', through files.

It reads torch's flight recorder and sends nothing itself. While collectives keep finishing, it
looks only at the recorder's counters. Reading the entries queries CUDA events, so the thread rests
while a CUDA graph is captured.
"""

import json
import sys
import threading
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from detsan.files import write_atomically
from detsan.findings import Finding, Severity
from detsan.sanitizer import internals
from detsan.sanitizer.checks.ranks.state import (
    Collective,
    RankState,
    find_mismatch,
    latest,
    read_states,
)
from detsan.sanitizer.engine.check import Check, sampled
from detsan.sanitizer.engine.events import Backward, Failure, Served
from detsan.sanitizer.engine.pending import PendingFinding
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.timeline import StepInfo
from detsan.sanitizer.runtime.ownership import choose_location

_POLL_S = 1.0
_STALLED_S = 3.0
_LONG_WAIT_S = 40.0
_WAIT_FOR_PEER_S = 4.0  # how long to wait for the reason after a peer disconnects
_RANKS_SHOWN = 8


class RankCheck(Check):
    """Reports ranks that run different collectives, and so hang."""

    def init_state(self) -> None:
        self._folder: Path | None = None
        self._groups: dict[str, list[int]] = {}
        self._done = threading.Event()
        self._published: tuple[Any, float] = (None, 0.0)
        self._started = time.time()

    @sampled
    def on_batch(self, served: Served) -> None:
        self._start_if_distributed()

    @sampled
    def before_backward(self, backward: Backward) -> None:
        self._start_if_distributed()

    def _start_if_distributed(self) -> None:
        if self._folder or internals.world_size() == 1:
            return
        reporter = self.engine.reporter
        if self.engine.journal is None or not self.engine.is_launched:
            reporter.cannot_see("the other ranks, which only `detsan run` can compare")
            return
        try:
            internals.collective_counters()
        except internals.Unavailable as reason:
            reporter.cannot_see(f"whether the ranks run the same collectives ({reason})")
            return
        self._folder = self.engine.journal.folder.live / "ranks" / internals.job_name()
        self._rank, self._world = self.engine.states.latest.timeline.rank(), internals.world_size()
        self._groups = internals.group_members()
        captures = internals.Captures(self.engine.patches)
        threading.Thread(target=self._watch, args=[captures], name="detsan", daemon=True).start()

    def on_failure(self, failure: Failure) -> None:
        """After a connection closes, report a divergence if the other rank ended normally."""
        if self._folder is None or not (failure.error and failure.is_secondary):
            return
        self._done.set()
        self._publish(stacks.of_traceback(failure.error.__traceback__))
        deadline = time.monotonic() + _WAIT_FOR_PEER_S
        while not self._compare(self._states()) and time.monotonic() < deadline:
            time.sleep(0.2)

    def finish(self) -> None:
        if self._folder and not self._done.is_set():
            self._done.set()
            self._publish([], has_left=not self.engine.reporter.report.errors)
            if not internals.collective_counters().groups:
                reason = "torch's flight recorder holds none of their collectives"
                self.engine.reporter.cannot_see(
                    f"whether the ranks run the same collectives ({reason})"
                )

    def _watch(self, captures: internals.Captures) -> None:
        last_progress, last_position, since = None, None, time.monotonic()
        while not self._done.wait(_POLL_S):
            with self.engine.shield(), captures.postponed() as is_safe:
                if not is_safe:
                    continue
                states = self.engine.states
                position = states.totals.batches, states.latest.timeline.steps
                progress, waiting = _read_progress(position, is_moving=position != last_position)
                last_position = position
                if progress != last_progress:
                    last_progress, since = progress, time.monotonic()
                elif (stalled := time.monotonic() - since) >= _STALLED_S:
                    self._on_stall(progress, waiting, stalled)

    def _on_stall(self, progress: Any, waiting: bool, stalled: float) -> None:
        """Publish this rank's state if it or another rank is waiting, and compare the states."""
        assert self._folder is not None
        call = self._folder / "someone-waits"
        if not waiting and not (call.exists() and time.time() - call.stat().st_mtime < 3 * _POLL_S):
            return
        last_progress, last_time = self._published
        if progress != last_progress or time.time() - last_time > _LONG_WAIT_S / 4:
            self._published = progress, time.time()
            main = sys._current_frames().get(threading.main_thread().ident or 0)
            self._publish(stacks.of_frame(main), has_left=internals.world_size() == 1)
        if not waiting:
            return
        call.touch()
        states = self._states()
        if self._compare(states):
            if self.engine.stopper.cause:
                self.engine.stopper.end_process()
            self._done.set()
        elif _LONG_WAIT_S <= stalled < _LONG_WAIT_S + 2 * _POLL_S:
            self._note_wait(states)

    def _compare(self, states: list[RankState]) -> bool:
        mismatch = find_mismatch(states)
        if mismatch:
            self._report(mismatch.message, "error", mismatch.ranks[0], states)
        return mismatch is not None

    def _note_wait(self, states: list[RankState]) -> None:
        waiter = next((state for state in states if state.rank == self._rank), None)
        if waiter and waiter.waiting_in:
            message = (
                f"rank {waiter.rank} has waited {_LONG_WAIT_S:.0f} s in {waiter.waiting_in.name}"
            )
            self._report(message, "note", waiter, states)

    def _report(
        self, message: str, severity: Severity, first: RankState, states: list[RankState]
    ) -> None:
        """Report the finding from one rank only, since all ranks reach the same conclusion."""
        if self.engine.journal is None or not self.engine.journal.folder.claim(f"ranks {severity}"):
            return
        by_place = {(state.place, state.backward_passes): state for state in reversed(states)}
        distinct = sorted(by_place.values(), key=lambda state: state.rank)[:_RANKS_SHOWN]
        finding = Finding(
            "rank-divergence",
            message,
            severity,
            why="" if severity == "error" else "This is not a fault if another rank is only slow.",
            stack=first.stack,
            notes=tuple(state.describe() for state in distinct),
            evidence={"ranks": [_brief(state) for state in states]},
        )
        step_info = StepInfo(epoch=first.epoch, step=first.step, rank=first.rank)
        self.engine.submit(PendingFinding(finding, step_info=step_info))

    def _publish(self, stack: stacks.Stack, has_left: bool = False) -> None:
        assert self._folder is not None
        self._groups |= internals.group_members()
        history = internals.collective_history()
        frames, timeline = stacks.resolve(stack), self.engine.states.latest.timeline
        step_info = timeline.last_step_info()
        state = RankState(
            rank=self._rank or 0,
            time=time.time(),
            collectives=latest([Collective(*each) for each in history.collectives]),
            truncated=history.truncated,
            groups=self._groups,
            stack=frames,
            place=choose_location(frames)[0],
            epoch=step_info["epoch"],
            step=step_info["step"],
            backward_passes=timeline.steps,
            has_left=has_left,
        )
        with suppress(OSError):
            write_atomically(self._folder / f"{self._rank}.json", json.dumps(asdict(state)))

    def _states(self) -> list[RankState]:
        assert self._folder is not None
        states = read_states(self._folder, self._world, self._started)
        # An old state may be out of date, so treat its collectives as finished.
        return [s if time.time() - s.time < _LONG_WAIT_S / 2 else s.settled() for s in states]


def _read_progress(position: tuple[int, int], is_moving: bool) -> tuple[Any, bool]:
    """A value that changes while collectives keep finishing, and whether one is unfinished."""
    counters = internals.collective_counters()
    if not counters.is_frozen:
        return counters, counters.has_unfinished
    if is_moving:  # the entries are slow to read, so leave them while the loop advances
        return position, False
    collectives = internals.collective_history().collectives
    return (counters, collectives[-1:]), not all(each.finished for each in collectives)


def _brief(state: RankState) -> dict[str, Any]:
    return {
        "rank": state.rank,
        "location": state.place and asdict(state.place.nearby()),
        "step": state.step,
        "backward_passes": state.backward_passes,
    }
