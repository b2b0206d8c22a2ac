"""Where each thread is in its training step."""

import ctypes
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from detsan.sanitizer import internals
from detsan.sanitizer.attribution.batches import ServedBatch
from detsan.sanitizer.attribution.finder import SampleFinder
from detsan.sanitizer.attribution.naming import SampleNames
from detsan.sanitizer.engine.pending import PendingFinding
from detsan.sanitizer.recording.calls import Call, CallLog
from detsan.sanitizer.recording.stacks import Stack
from detsan.sanitizer.recording.sweeps import TrialCounter
from detsan.sanitizer.recording.timeline import Timeline, Totals
from detsan.sanitizer.runtime.schedule import is_due

T = TypeVar("T")
Read = tuple[Sequence[Any], Callable[[list[Any]], None]]


class StepState:
    """The state of one training loop. Checks read it, and only the engine writes it."""

    def __init__(self, totals: Totals, trials: TrialCounter, names: SampleNames) -> None:
        self.timeline = Timeline(totals, trials)
        self.calls = CallLog()
        self.finder = SampleFinder(self.timeline, names)
        self.is_sampled = True
        self.samples_update = True  # under accumulation, a batch of the next update was sampled
        self.sampled_until = 0  # a check wants every step before this one
        self.in_backward = False
        self.failed = False  # an error was found in this step, whether or not the user ignores it
        self.rules: set[str] = set()  # of this step's findings, ignored ones too
        self.closure: Callable[[], Any] | None = None  # runs the step again, during `before_step`
        self.repeat: ServedBatch | None = None  # to be served in place of the next batch
        self.load_error: int | None = None  # the id of the latest exception from a loader
        # While we run the user's code again: what the checks found, and did not report.
        self.rerun_findings: list[PendingFinding] | None = None
        self.reads: list[Read] = []
        self.has_deferred = False  # a check has values to hand over in `before_read`
        self.streams = internals.Streams()
        self.later: deque[Callable[[], None]] = deque()
        self._scratch: dict[type, Any] = {}

    @property
    def is_busy(self) -> bool:
        """Whether a module call is part of something that has already begun."""
        return self.calls.running is not None or self.in_backward or self.rerun_findings is not None

    def calls_to_blame(self) -> list[Call]:
        """Return this step's calls. After a loop there are none: its last would match by chance."""
        is_over = self.calls.is_expired and self.finder.batches.newest is None
        return [] if is_over else self.calls.of_step()

    def begin_step(self) -> None:
        """Decide whether the checks that need not see every step run in this one."""
        timeline = self.timeline
        self.is_sampled = timeline.steps < self.sampled_until or is_due(timeline.position)
        self.samples_update |= self.is_sampled

    def release(self) -> bool:
        """Let go of what the script has finished with. Returns whether that includes the step."""
        current, calls = self.timeline.current, self.calls
        is_open = current is not None and current.is_open
        if is_open and not self.is_sampled:
            return False
        self.timeline.release_datasets(even_unused=calls.has_lost_models)
        if self.is_busy or is_open:
            return False
        self.finder.batches.release()
        if calls.has_lost_models or not calls.awaits_backward:
            calls.release()
        return not calls.awaits_backward

    def scratch(self, kind: type[T]) -> T:
        """A check's own record of this loop's step, which is made as `kind()` on first use."""
        record: T | None = self._scratch.get(kind)
        return self._scratch.setdefault(kind, kind()) if record is None else record


class ThreadRecord(threading.local):
    state: StepState | None = None
    is_loading = False  # a dataset's own code is running
    first_batch: ServedBatch | None = None  # fetched before the thread had a state
    first_optimizer: Stack | None = None  # where one was built before that


class States:
    """A thread gets its own state when it begins a module call or a backward pass.

    Other threads work for one of those: DataParallel's replicas, autograd's threads, prefetchers.
    """

    def __init__(self) -> None:
        self.names = SampleNames()
        self.thread = ThreadRecord()
        self._of_parents: list[list[StepState]] = []
        self.reset()

    def reset(self) -> None:
        self.totals, self._trials = Totals(), TrialCounter()
        self.by_thread: dict[threading.Thread, StepState] = {}
        self.thread.first_batch = self.thread.first_optimizer = None
        self.latest = self._new()  # the one that trained last

    def before_fork(self) -> None:
        """Keep every state alive in the child, where freeing a CUDA tensor may abort."""
        self._of_parents.append(list(self.by_thread.values()))

    def after_fork_in_parent(self) -> None:
        del self._of_parents[-1:]

    def keep_forever(self) -> None:
        """Never free these states. After a CUDA error, torch aborts if a pinned batch is freed."""
        self.keep_alive(list(self.by_thread.values()))

    @staticmethod
    def keep_alive(value: object) -> None:
        """Never free this value, not even as Python exits."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))

    def current(self) -> StepState:
        return self.thread.state or self._busy() or self.latest

    def for_call(self) -> StepState:
        return self.thread.state or self._busy() or self._new()

    def for_backward(self) -> StepState:
        self.latest = self.thread.state or self._new()
        return self.latest

    @contextmanager
    def acting_for(self, state: StepState) -> Iterator[None]:
        """Let this thread finish the work of another."""
        previous, self.thread.state = self.thread.state, state
        try:
            yield
        finally:
            self.thread.state = previous

    def _busy(self) -> StepState | None:
        return next((state for state in list(self.by_thread.values()) if state.is_busy), None)

    def _new(self) -> StepState:
        state = self.thread.state = StepState(self.totals, self._trials, self.names)
        self.by_thread[threading.current_thread()] = state
        state.timeline.note_origin(self.thread.first_optimizer or [])
        if batch := self.thread.first_batch:
            state.timeline.current, self.thread.first_batch = batch.loader_pass, None
            state.timeline.follow(batch.loader_pass)
            state.finder.batches.keep(batch)
        return state
