"""The engine: it calls the checks' hooks, reads the device for them, and acts on their findings."""

import threading
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import islice
from typing import Any

from torch import nn

from detsan.crashlogs.exceptions import finding_for_exception
from detsan.errors import SanitizerError
from detsan.findings import Finding, Location
from detsan.sanitizer import internals
from detsan.sanitizer.attribution.batches import ServedBatch
from detsan.sanitizer.engine.check import Check
from detsan.sanitizer.engine.events import Failure
from detsan.sanitizer.engine.hooks import Hooks
from detsan.sanitizer.engine.pending import PendingFinding
from detsan.sanitizer.engine.reporter import Reporter
from detsan.sanitizer.engine.state import States, StepState
from detsan.sanitizer.engine.stopper import Stopper
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.readback import read_values
from detsan.sanitizer.recording.sweeps import loop_between
from detsan.sanitizer.recording.timeline import Totals
from detsan.sanitizer.recording.weights import Origins
from detsan.sanitizer.runtime.journal import Journal
from detsan.sanitizer.runtime.patches import Patches
from detsan.sanitizer.runtime.settings import Settings
from detsan.sanitizer.runtime.signals import is_from_signal_handler

_MAX_JOURNALED_INDICES = 64


class Engine:
    def __init__(self, settings: Settings, reporter: Reporter) -> None:
        self.settings = settings
        # A caller with its own policy, such as the trainer, replaces these two while it runs.
        self.reporter, self.stopper = reporter, Stopper(settings.on_error, reporter)
        self.main_reporter = reporter
        self.states = States()
        self.hooks = Hooks()
        self.origins = Origins()
        self.patches = Patches()
        self.kernels = internals.Kernels(self.own_failure)
        self.inner_modules: set[int] = set()  # by id, since every module call looks here
        self.watches_helpers = False
        self._inner_watchers: Counter[int] = Counter()
        self.error_count = 0  # before the user's policy
        self.is_closed = self.is_device_dead = False
        self._earlier_checks: dict[type[Check], Check] = {}
        self._earlier_totals = Totals()
        self._lock = threading.RLock()
        self._shield = _Shield(self.own_failure)

    @property
    def journal(self) -> Journal | None:
        """The way to the other processes. `detsan train` has none."""
        return self.main_reporter.journal

    @property
    def is_launched(self) -> bool:
        """Whether `detsan run` has started this process, and watches all the others too."""
        return self.journal is not None and self.journal.has_launcher

    @property
    def has_run_to_end(self) -> bool:
        """In `finish`: whether training is over, and was neither cut short nor only paused."""
        return not (self.settings.scratch or self.settings.is_interactive or self.stopper.cause)

    @property
    def is_under_trainer(self) -> bool:
        """Whether `detsan train` is running, which checks each sample as it loads it."""
        return self.hooks.is_under_trainer

    def take_over(self, earlier: "Engine") -> None:
        """Close another engine, and go on from it with fresh checks. Call it before they start.

        Only what is known of the weights, and the process's totals, pass on. It is a new engine, so
        that a wrapper of the old one, which a mock may put back, stays idle.
        """
        self.origins, self._earlier_totals = earlier.origins, earlier.process_totals()
        self._earlier_checks = earlier._earlier_checks | {type(c): c for c in earlier.hooks.checks}
        self.kernels.take_over(earlier.kernels)
        self.is_device_dead = earlier.is_device_dead
        earlier.close()

    def process_totals(self) -> Totals:
        """The totals of this engine, and of those that it has taken over from."""
        return self._earlier_totals + self.states.totals

    # Checks and their hooks

    def add(self, kinds: Iterable[type[Check]]) -> None:
        """Build and start these checks. Each hook is called in this order."""
        for kind in kinds:
            with self.shield(), self.if_available(kind.covers or kind.__name__):
                check = kind(self)
                check.init_state()
                check.start()
                if earlier := self._earlier_checks.pop(kind, None):
                    check.take_over(earlier)
                self.hooks.add(check)

    def emit(self, name: str, *args: Any) -> None:
        state, tables = self.states.thread.state or self.states.current(), self.hooks
        hooks = (tables.in_sampled_step if state.is_sampled else tables.in_steady_step)[name]
        if not hooks:
            return
        with internals.unobserved():
            for hook in hooks:
                try:
                    hook(*args)
                except SanitizerError:
                    raise
                except Exception as error:
                    self.own_failure(error)

    def watch_inner(self, *modules: nn.Module) -> Callable[[], None]:
        """Emit `on_inner_forward` for these submodules, until the returned function is called."""
        self._inner_watchers.update(map(id, modules))
        self.inner_modules.update(map(id, modules))
        endings = [weakref.finalize(module, self._unwatch, id(module)) for module in modules]

        def stop() -> None:
            for end in endings:
                end()

        return stop

    def _unwatch(self, module_id: int) -> None:
        self._inner_watchers[module_id] -= 1
        if not self._inner_watchers[module_id]:
            del self._inner_watchers[module_id]
            self.inner_modules.discard(module_id)

    def end_passes(self, even_open: bool = False) -> None:
        """Emit `on_pass_end` for the passes that have ended since the last time."""
        for loader_pass in self.state.timeline.take_ended_passes(even_open):
            self.emit("on_pass_end", loader_pass)

    # The state of the step

    @property
    def state(self) -> StepState:
        return self.states.thread.state or self.states.current()

    @property
    def is_watching(self) -> bool:
        """False while we rerun the user's code, while a CUDA graph is built, and at the end."""
        if self.is_closed or self.state.rerun_findings is not None:
            return False
        if is_capturing := internals.is_capturing():
            self.reporter.cannot_see("what CUDA graphs replay")
        return not is_capturing

    @property
    def is_loading(self) -> bool:
        """Whether a dataset's own code is running in this thread."""
        return self.states.thread.is_loading

    @contextmanager
    def rerunning(self) -> Iterator[list[PendingFinding]]:
        """Run the user's code unwatched. A bad kernel is still stopped, and the list says why."""
        state = self.state
        outer, state.rerun_findings = state.rerun_findings, []
        try:
            yield state.rerun_findings
        finally:
            state.rerun_findings = outer

    def repeat_step(self, batch: ServedBatch | None) -> None:
        """From `before_batch`: serve this batch again, in place of the next one."""
        self.state.repeat = batch

    def flush(self) -> None:
        """Read what the checks have asked for, in one transfer per device, and hand it out."""
        state = self.state
        if not (state.reads or state.has_deferred or state.streams.are_in_use):
            return
        if self.is_device_dead or internals.is_capturing():
            return
        with self.shield():
            state.streams.wait()
        if state.has_deferred:
            state.has_deferred = False
            self.emit("before_read")
        if not state.reads:
            return
        reads, state.reads = state.reads, []
        with self.shield():
            wanted = [tensor for tensors, _ in reads for tensor in tensors]
            values = iter(read_values(wanted, self.settings.checks == "deferred"))
            for tensors, then in reads:
                arrays = list(islice(values, len(tensors)))
                with self._shield:
                    then(arrays)

    def run_later(self) -> None:
        """Do the work that had to wait for a place where the model may be run again."""
        later = self.state.later
        while later:
            with self.shield():
                later.popleft()()

    def drain(self, state: StepState) -> None:
        """Read and report all that is waiting in this state, whose loop has ended."""
        with self.states.acting_for(state):
            state.calls.running = None
            self.flush()
            if state.reads:  # a check may need a second read, once it has the values of its first
                self.flush()
            self.run_later()

    def sweep(self) -> Location | None:
        """The line of the loop in which the current job is one trial, if it is one."""
        job, call = self.state.timeline.job, self.state.calls.latest
        if job.is_rebuilt or call is None or self.is_under_trainer:
            return None
        return loop_between(job.origin, call.stack)

    def end_trial(self) -> None:
        """A sweep has gone on to its next trial. Report the last one, whose error ends with it."""
        self.drain(self.state)
        self.emit("on_trial_end")
        self.state.calls.is_expired = True
        if internals.world_size() == 1:  # the other ranks may still be waiting in that trial
            self.stopper.end_trial()

    def drain_other_threads(self, only_ended: bool) -> None:
        by_thread = self.states.by_thread
        for thread, state in list(by_thread.items()):
            has_ended = not thread.is_alive() and by_thread.pop(thread, None) is not None
            if has_ended or not (only_ended or state.is_busy):
                self.drain(state)

    def safe_point(self, flush: bool = False) -> None:
        """A place in the training loop at which findings are completed and the run may stop."""
        if flush:
            self.flush()
        if self.state.later:
            self.run_later()
        if self.stopper.cause:
            self.stopper.stop_if_due()

    def release(self, state: StepState) -> None:
        """Keep only the dataset and the device memory that the script keeps, once its loop is over.

        While a loop runs, each step displaces what was kept of the one before. Nothing displaces
        the last.
        """
        if not self.is_device_dead and state.release():
            with self.states.acting_for(state):
                self.emit("on_release")

    def after_deletion(self) -> None:
        """A model or a loader's iterator is gone. This may be called in any thread.

        An exception also deletes the iterator, in the middle of a step that must be explained.
        """
        for state in list(self.states.by_thread.values()):
            if state.calls.has_lost_models or state.timeline.is_between_steps:
                self.release(state)

    def write_progress(self) -> None:
        """Tell the launcher where the run is, since nothing else is left after a kill."""
        if (journal := self.journal) and journal.has_launcher:
            state, totals = self.state, vars(self.process_totals())
            batch = state.finder.batches.newest
            keys = batch.keys[:_MAX_JOURNALED_INDICES] if batch else ()
            indices = [key for key in keys if type(key) is int]
            journal.progress({**totals, **state.timeline.step_info(), "batch": indices})

    # Findings

    def report(self, finding: Finding, stack: stacks.Stack | None = None) -> None:
        """Submit a finding that has no sample. By default it is at the user's current line."""
        self.submit(PendingFinding(finding, stack or _outside_hook(stacks.capture())))

    def submit(self, pending: PendingFinding) -> None:
        state = self.state
        with self._lock:
            state.rules.add(pending.finding.rule)
            if pending.finding.severity == "error":
                state.failed = True
                self.error_count += 1
            finding = self.reporter.place(pending.finding, pending.stack)
            if finding is None:
                return
            is_last = self.stopper.stops(finding)
            finding = self.reporter.record(finding, pending, state.timeline, is_last, self.shield)
            if is_last:
                self.stopper.stop_for(finding, pending)

    def submit_cause(self, symptom: PendingFinding) -> None:
        """Submit the cause of this finding if a check knows it, and otherwise the finding."""
        for hook in self.hooks.in_sampled_step["find_cause"]:
            with self.shield():
                cause = hook(symptom)
                if cause and self.reporter.place(cause.finding, cause.stack):
                    self.submit(cause)
                    return
        self.submit(symptom)

    def fail(self, failure: Failure) -> None:
        """Emit `on_failure`. A device's error comes back at every later use, and counts once."""
        if failure.finding and failure.finding.rule == "device-error":
            if self.is_device_dead:
                return
            self.is_device_dead = True
            self.states.keep_forever()
        self.emit("on_failure", failure)

    def hold(self, finding: Finding | None, is_secondary: bool = False) -> None:
        """Journal an error that is still being traced, in case the process dies. None ends that."""
        state = self.state
        state.failed |= finding is not None and finding.severity == "error"
        self.reporter.hold(finding, state.timeline, is_secondary)

    # Our own failures

    def shield(self) -> AbstractContextManager[None]:
        """In this block, a bug in one of our checks becomes a note, and never ends the run.

        The script's modes do not see the block, and it may wait for a device even if the script
        has forbidden that for its own code.
        """
        return self._unobserved_shield() if internals.is_observed() else self._shield

    @contextmanager
    def _unobserved_shield(self) -> Iterator[None]:
        with internals.unobserved(), self._shield:
            yield

    @contextmanager
    def if_available(self, what: str) -> Iterator[None]:
        """If this torch lacks what the block needs, say that `what` is not checked."""
        try:
            yield
        except internals.Unavailable as reason:
            self.reporter.cannot_see(f"{what} ({reason})")

    def own_failure(self, error: Exception) -> None:
        """Report an exception in one of our checks. A device's error is the script's, not ours.

        So is what its signal handler has raised inside the check, which is raised again.
        """
        if is_from_signal_handler(error):
            raise error
        if self.is_device_dead:
            return
        finding = finding_for_exception([type(error).__name__], str(error))
        if finding.rule == "device-error":  # our read was the first to wait for the failed kernel
            self.fail(Failure(stacks.frames_of(error.__traceback__), error, finding))
            return
        summary = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        evidence = {"traceback": "".join(traceback.format_exception(error))}
        self.report(Finding("check-failed", summary, evidence=evidence))

    # The end

    def forked(self) -> None:
        """Forget what the parent has seen, and what it has yet to check."""
        self._lock = threading.RLock()
        self.states.reset()
        for reporter in {self.reporter, self.main_reporter}:
            reporter.forked()
        self.stopper.resume()
        for check in self.hooks.checks:
            self.states.keep_alive(dict(vars(check)))
            if type(check).init_state is not Check.init_state:
                check.resume_hooks()
                with self.shield():
                    check.init_state()

    def close(self) -> None:
        self.is_closed = True
        self.patches.close()
        self.kernels.close()
        self.states.reset()


class _Shield:
    """It is entered a dozen times per step, which is too often for a generator."""

    def __init__(self, failed: Callable[[Exception], None]) -> None:
        self._failed = failed

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception) or isinstance(error, SanitizerError):
            return False
        self._failed(error)
        return True


def _outside_hook(stack: stacks.Stack) -> stacks.Stack:
    """Drop the frames of the running hook: a plugin's would count as the user's."""
    callers = Engine.emit.__code__, Engine.flush.__code__
    return next((stack[n:] for n, (code, _) in enumerate(stack) if code in callers), stack)
