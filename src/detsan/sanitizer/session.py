"""One spell of watching: every hook put in place, and every hook taken away again."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import ClassVar

from detsan.findings import Report
from detsan.runtime.journal import Journal
from detsan.runtime.patches import Patches
from detsan.runtime.settings import Settings
from detsan.runtime.versions import watch_imports
from detsan.sanitizer import internals
from detsan.sanitizer.attribution.finder import SampleFinder
from detsan.sanitizer.bundles.saving import BundleSaver
from detsan.sanitizer.checks.operators.guard import Guard
from detsan.sanitizer.engine.engine import Context
from detsan.sanitizer.engine.events import Loop
from detsan.sanitizer.engine.hooks import Checks
from detsan.sanitizer.engine.loaders import LoaderEvents
from detsan.sanitizer.engine.pending import PendingFinding
from detsan.sanitizer.engine.rehearsal import Rehearsal
from detsan.sanitizer.engine.reporter import Reporter
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.calls import CallLog
from detsan.sanitizer.recording.timeline import StepInfo, Timeline

_EXTENSIONS = (
    "mmcv._ext",
    "detectron2._C",
    "maskrcnn_benchmark._C",
    "MultiScaleDeformableAttention",
)


class Session:
    active: ClassVar["Session | None"] = None

    def __init__(self, settings: Settings, journal: Journal | None = None) -> None:
        timeline, calls = Timeline(), CallLog()
        reporter = Reporter(settings, timeline, journal, BundleSaver(journal).save)
        kernels = internals.Kernels(reporter.own_failure)
        guard = Guard(
            kernels,
            "eager" if reporter.debugs else settings.checks,  # the debugger needs the frame alive
            violated=lambda violation: self._checks.violations.receive(violation),
            failed=reporter.own_failure,
            current_call=lambda: calls.running,
        )
        self._context = Context(timeline, calls, SampleFinder(timeline), reporter, kernels, guard)
        self._checks: Checks = Checks(self._context)
        self._rehearsal = Rehearsal(timeline) if settings.scratch else None
        self._loop = Loop(self._context, self._checks, self._rehearsal)
        self._patches = Patches()
        self.reporter = reporter

    @property
    def report(self) -> Report:
        return self.reporter.report

    def start(self) -> None:
        context, checks, loop = self._context, self._checks, self._loop
        Session.active = self
        self._patches.callback(context.kernels.close)
        loaders = LoaderEvents(context, loop)
        parts: dict[str, Callable[[Patches], None]] = {
            "operators' arguments": context.guard.install,
            "the targets of torchvision's detectors": checks.detectors.install,
            "which sample is at fault": loaders.install,
            "module calls, so the birthplace of a NaN": loop.watch_modules,
            "losses and gradients": loop.watch_backward,
            "optimizer steps": loop.watch_optimizers,
            "loss terms that are capped": lambda _: checks.caps.install(),
        }
        for what, install in parts.items():
            try:
                install(self._patches)
            except internals.Unavailable as reason:
                self.reporter.cannot_see(f"{what} ({reason})")
        unseen = "operators' arguments, once this old torch had begun to compile"
        context.kernels.yield_to_compilers(self._patches, lambda: self.reporter.cannot_see(unseen))
        checks.diagnosis.tape.install()
        checks.terms.install()
        checks.shapes.install(self._patches)
        if self._rehearsal:
            self._rehearsal.install(self._patches)
        loop.write_progress()

    def warn_of_library_bugs(self) -> None:
        """Under `detsan run` the launcher's guest does this, with or without torch."""
        watch_imports(lambda bug: self.reporter.submit(PendingFinding(bug)), self._patches)

    def join_trainer(self, position: Callable[[], StepInfo]) -> None:
        """For a trainer that counts its own steps, and judges each sample as it loads it."""
        self.reporter.position = position
        self._checks.detectors.has_checked = True

    def failed(self, error: BaseException) -> None:
        """An exception is ending the run."""
        with self.reporter.shield():
            self._settle()
            self._checks.numerics.finish()
            if isinstance(error, StopIteration) and self._rehearsal:
                return
            if isinstance(error, Exception):
                self._checks.failures.ended_by(error)
            elif isinstance(error, SystemExit) and error.code:
                self.exiting(stacks.frames_of(error.__traceback__))

    def exiting(self, frames: list[FrameType]) -> None:
        """The script is leaving with a failing status, perhaps because it has seen a NaN."""
        with self.reporter.shield():
            self._settle()
            if self.reporter.stopping is None:
                self.reporter.submit_if_any(self._checks.numerics.cause_of_ending(frames))

    def finish(self) -> None:
        """Judge what is still open, and sum up. The hooks stay."""
        context, checks, timeline = self._context, self._checks, self._context.timeline
        with self.reporter.shield():
            self._settle()
            checks.numerics.finish()
            checks.failures.survived()
            if self.reporter.stopping is None:
                checks.end_step(for_good=context.finder.batches.newest is not None)
            checks.ranks.finish()
            self._note_blind_spots()
        self.reporter.flush()
        if timeline.batches or timeline.steps:
            self._loop.write_progress()
        self.report.summary |= {**timeline.counts(), "not_seen": self.reporter.blind_spots}

    def close(self) -> None:
        self._context.watching = False
        self._patches.close()
        self._context.calls.clear()
        self._context.finder.batches.clear()
        self._context.timeline.release()
        Session.active = None

    def forked(self) -> None:
        """What the parent has seen, and has yet to judge, is not the child's."""
        journal = self.reporter.journal
        self.reporter.forked(journal and Journal(journal.folder))
        self._context.timeline.forked()
        self._context.guard.forget()
        self._checks.forget()

    def _settle(self) -> None:
        self._context.calls.running = None
        self._context.guard.flush()
        self._checks.violations.settle()

    def _note_blind_spots(self) -> None:
        if internals.has_compiled_code():
            self.reporter.cannot_see("operators and targets inside torch.compile's graphs")
        loaded = {name for name in _EXTENSIONS if name in sys.modules}
        if extensions := sorted(loaded | internals.extension_namespaces()):
            self.reporter.cannot_see(f"the operators of {', '.join(extensions)}")


@contextmanager
def sanitize(settings: Settings) -> Iterator[Session]:
    """Watch a block. Inside another session, as under `detsan run`, that one's settings hold."""
    if Session.active:
        yield Session.active
        return
    session = Session(settings)
    try:
        session.start()
        session.warn_of_library_bugs()
        try:
            yield session
        except BaseException as error:
            session.failed(error)
            raise
        finally:
            session.finish()
    finally:
        session.close()
    session.reporter.raise_if_stopping()


def _after_fork() -> None:
    if Session.active:
        Session.active.forked()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
