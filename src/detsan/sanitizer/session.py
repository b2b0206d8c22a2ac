"""A session: it installs the engine and the checks, and removes every hook again."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import ClassVar

from detsan import plugins
from detsan.crashlogs import exceptions
from detsan.errors import DetsanError, SanitizerError, mark_reported
from detsan.findings import Policy, Report
from detsan.sanitizer import internals
from detsan.sanitizer.bundles.saving import BundleSaver
from detsan.sanitizer.checks import CHECKS
from detsan.sanitizer.checks.trace import TraceCheck
from detsan.sanitizer.engine.check import Check
from detsan.sanitizer.engine.engine import Engine
from detsan.sanitizer.engine.events import Failure
from detsan.sanitizer.engine.loaders import LoaderEvents
from detsan.sanitizer.engine.loads import LoadEvents
from detsan.sanitizer.engine.pending import PendingFinding
from detsan.sanitizer.engine.reporter import Reporter, TrainerReporter
from detsan.sanitizer.engine.stopper import Stopper
from detsan.sanitizer.engine.training import TrainingEvents
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.timeline import StepInfo
from detsan.sanitizer.rehearsal.loops import Rehearsal
from detsan.sanitizer.runtime.journal import Journal
from detsan.sanitizer.runtime.settings import Settings
from detsan.sanitizer.runtime.versions import watch_imports

_EXTENSIONS = (
    "mmcv._ext",
    "detectron2._C",
    "maskrcnn_benchmark._C",
    "MultiScaleDeformableAttention",
)
_MAX_CHAIN = 16


class Session:
    active: ClassVar["Session | None"] = None

    def __init__(self, settings: Settings, journal: Journal | None = None) -> None:
        save = BundleSaver(journal).save if settings.bundles else None
        self.engine = Engine(settings, Reporter(settings.policy, journal, save))
        self._rehearsal = Rehearsal(self.engine) if settings.scratch else None

    @property
    def report(self) -> Report:
        return self.engine.reporter.report

    @property
    def is_stopping(self) -> bool:
        return self.engine.stopper.cause is not None

    def start(self) -> None:
        engine, Session.active = self.engine, self
        checks = self._begin_trial() if engine.settings.is_trial else None
        training = TrainingEvents(engine, self._rehearsal)
        sources = {
            "which sample is at fault": LoaderEvents(engine, self._rehearsal).watch_loaders,
            "module calls, and so where a NaN comes from": training.watch_modules,
            "losses and gradients": training.watch_backward,
            "optimizer steps": training.watch_optimizers,
            "loads of weights": LoadEvents(engine).watch_loads,
        }
        for what, install in sources.items():
            with engine.if_available(what):
                install()
        internals.watch_graph_trees(engine.patches)
        engine.add(checks or [*CHECKS, *plugins.load_plugins("checks")])
        if engine.settings.previews:
            from detsan.sanitizer.previews.batches import PreviewCheck

            engine.add([PreviewCheck])
        unseen = "operators' arguments, once this old torch had begun to compile"
        engine.kernels.yield_to_compilers(
            engine.patches, lambda: engine.reporter.cannot_see(unseen)
        )
        if self._rehearsal:
            self._rehearsal.install()
        engine.write_progress()

    def _begin_trial(self) -> list[type[Check]]:
        """Put the trial with ideal outputs in the place of the rehearsal. Returns its checks."""
        from detsan.sanitizer.ideal.trial import IdealOutputsTrial

        trial = IdealOutputsTrial(self.engine)
        trial.init_state()
        trial.start()
        self.engine.hooks.add(trial)
        self._rehearsal = trial.loops
        return [TraceCheck]

    def warn_of_library_bugs(self) -> None:
        """For `sanitize`. Under `detsan run` the runtime does this, with or without torch."""
        watch_imports(lambda bug: self.engine.submit(PendingFinding(bug)), self.engine.patches)

    def failed(self, error: BaseException) -> None:
        """An exception is ending the run."""
        engine = self.engine
        with engine.shield():
            failure = self._failure_of(error) if isinstance(error, Exception) else None
            if failure and failure.finding and failure.finding.rule == "device-error":
                engine.fail(failure)  # first, since nothing more can be read
            if any(isinstance(each, KeyboardInterrupt) for each in _chain(error)):
                engine.emit("on_interrupt")
            self._settle()
            if isinstance(error, SystemExit) and error.code:
                self.exiting(stacks.frames_of(error.__traceback__))
            elif failure and not self.is_stopping:
                engine.fail(failure)
            # An operator's check raises before the cause and the sample are known.
            if isinstance(error, SanitizerError) and (cause := engine.stopper.cause):
                error.args, error.finding = (str(cause),), cause

    def exiting(self, frames: list[FrameType]) -> None:
        """The script is exiting with a failing status, perhaps because it has seen a NaN."""
        with self.engine.shield():
            self._settle()
            if not self.is_stopping:
                self.engine.fail(Failure(frames))

    def finish(self) -> None:
        """Check what is still open, and fill in the report's summary. The hooks stay."""
        engine, states = self.engine, self.engine.states
        with states.acting_for(states.latest), engine.shield():
            self._settle()
            engine.end_passes(even_open=True)
            engine.emit("finish")
            self._note_blind_spots()
            if states.totals.batches or states.totals.steps:
                engine.write_progress()
        self.summarize()

    def summarize(self) -> None:
        reporter = self.engine.reporter
        reporter.flush()
        reporter.report.summary |= {
            **self.engine.states.totals.counts(),
            "assumed": list(dict.fromkeys(reporter.assumptions.values())),
            "not_seen": reporter.blind_spots,
        }

    def close(self) -> None:
        self.engine.close()
        Session.active = None

    def _settle(self) -> None:
        self.engine.drain(self.engine.state)
        self.engine.drain_other_threads(only_ended=False)

    def _failure_of(self, error: Exception) -> Failure | None:
        """None for an exception that is no defect, or whose defect is already reported."""
        chain, kinds = list(_chain(error)), exceptions.kinds_of(error)
        if (
            self.is_stopping
            or any(isinstance(each, SanitizerError | DetsanError) for each in chain)
            or "SignalException" in kinds  # how torchrun takes Ctrl-C and SIGTERM
        ):
            return None
        return Failure(
            stacks.frames_of(error.__traceback__),
            error,
            exceptions.finding_for_exception(kinds, str(error)),
            is_secondary=exceptions.is_secondary(kinds, str(error)),
            is_from_loader=any(id(each) == self.engine.state.load_error for each in chain),
        )

    def _note_blind_spots(self) -> None:
        unseen = list(plugins.failures)
        if internals.has_compiled_code():
            unseen.append("operators and targets inside torch.compile's graphs")
        loaded = {name for name in _EXTENSIONS if name in sys.modules}
        if extensions := sorted(loaded | internals.extension_namespaces()):
            unseen.append(f"the operators of {', '.join(extensions)}")
        for what in unseen:
            self.engine.reporter.cannot_see(what)


@contextmanager
def sanitize_trainer(policy: Policy, position: Callable[[], StepInfo]) -> Iterator[Session]:
    """Watch a trainer that checks its own samples and skips bad steps. The run is never stopped.

    The trainer has its own report and policy, even inside another session.
    """
    outer = Session.active
    session = outer or Session(Settings(bundles=False))
    engine = session.engine
    before = engine.reporter, engine.stopper
    was_under_trainer = engine.is_under_trainer
    engine.reporter = TrainerReporter(policy, position, engine.reporter if outer else None)
    engine.stopper = Stopper("report", engine.reporter)
    engine.hooks.set_under_trainer(True)
    try:
        if outer is None:
            session.start()
            session.warn_of_library_bugs()
        yield session
    except BaseException as error:
        if outer is None:
            session.failed(error)
            mark_reported(error)
        raise
    finally:
        if outer:
            session.summarize()
            engine.reporter, engine.stopper = before
            engine.hooks.set_under_trainer(was_under_trainer)
        else:
            session.finish()
            session.close()


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(_MAX_CHAIN):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def _if_active(action: Callable[[Engine], None]) -> Callable[[], None]:
    return lambda: action(Session.active.engine) if Session.active else None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_if_active(lambda engine: engine.states.before_fork()),
        after_in_parent=_if_active(lambda engine: engine.states.after_fork_in_parent()),
        after_in_child=_if_active(Engine.forked),
    )
