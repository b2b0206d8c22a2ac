"""Watching a whole process, from its import of torch to whichever way it ends."""

import atexit
import sys
import time
import weakref
from functools import partial
from multiprocessing.process import BaseProcess
from typing import Any

from detsan.crashlogs import exceptions
from detsan.errors import DetsanError, SanitizerError
from detsan.sanitizer import internals
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.rehearsal.loops import is_caused_by_cut, note_failed_cut
from detsan.sanitizer.runtime.imports import when_imported
from detsan.sanitizer.runtime.journal import Entry, Journal
from detsan.sanitizer.runtime.patches import Function, Patches
from detsan.sanitizer.runtime.settings import Settings
from detsan.sanitizer.runtime.signals import PendingExit, uncaught_exception
from detsan.sanitizer.session import Session
from detsan.sanitizer.testing.suite import Suite
from detsan.sanitizer.testing.watched import without_our_frames
from detsan.sanitizer.testing.with_unittest import watch_unittest

_OUR_FAILURE = 2  # the exit status when the fault is not the script's


def watch_process(settings: Settings, journal: Journal) -> None:
    suite, patches = Suite(settings, journal), Patches()  # never undone
    suite.start()
    _Endings(suite).install(patches)
    when_imported("unittest", partial(watch_unittest, suite, patches))
    when_imported("pytest", lambda _: _watch_pytest(suite, patches))


def _watch_pytest(suite: Suite, patches: Patches) -> None:
    from detsan.sanitizer.testing.with_pytest import watch_pytest

    watch_pytest(suite, patches)


class _Endings:
    def __init__(self, suite: Suite) -> None:
        self._suite = suite
        self._has_failed = self._has_ended = False
        self._latest_exit: weakref.ref[PendingExit] | None = None

    @property
    def _session(self) -> Session:
        return self._suite.session

    def install(self, patches: Patches) -> None:
        patches.wrap(sys, "excepthook", self._on_exception)
        patches.wrap(sys, "exit", self._on_exit)
        patches.wrap(BaseProcess, "run", self._on_child)
        atexit.register(self._at_exit)

    def _fail(self, error: BaseException) -> None:
        if not self._has_failed:
            self._has_failed = True
            if is_caused_by_cut(self._session.engine, error):
                note_failed_cut(self._session.engine, error)
            elif not self._leave_to_launcher(error):
                self._session.failed(error)

    def _leave_to_launcher(self, error: BaseException) -> bool:
        """Record the exception of a child that has done no work, without printing or debugging it.

        Its parent may only be asking whether a package works, and may be reading its stderr.
        """
        engine, kinds = self._session.engine, [kind.__name__ for kind in type(error).__mro__]
        if (
            not (engine.journal and engine.journal.parent and isinstance(error, Exception))
            or isinstance(error, SanitizerError | DetsanError)
            or self._session.is_stopping
            or engine.state.timeline.has_begun
            or engine.state.load_error
            or internals.world_size() > 1
            or "SignalException" in kinds
            or exceptions.is_secondary(kinds, str(error))
        ):
            return False
        finding = exceptions.finding_for_exception(kinds, str(error))
        if not exceptions.may_be_a_probe(finding):
            return False
        with engine.shield():
            if placed := engine.reporter.place(finding, stacks.of_traceback(error.__traceback__)):
                engine.reporter.keep(Entry(f"child {placed.location}", placed, time.time()))
        return True

    def _exit_was_not_caught(self, pending: PendingExit) -> None:
        was_overruled = self._latest_exit is None  # by a later sys.exit(0)
        if self._has_ended or self._has_failed or was_overruled:
            return
        if pending.error:
            self._fail(pending.error)
        else:
            self._has_failed = True
            self._session.exiting(pending.frames)

    def _on_exception(self, original: Function) -> Function:
        def hook(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
            self._fail(error)
            if is_caused_by_cut(self._session.engine, error):
                raise SystemExit(_OUR_FAILURE)
            # Our own stop has been printed as a finding, and its traceback would add nothing.
            if not (self._session.is_stopping and SanitizerError.__name__ in f"{kind}{error}"):
                error.__traceback__ = without_our_frames(traceback)
                original(kind, error, error.__traceback__)

        return hook

    def _on_exit(self, original: Function) -> Function:
        """Hydra, click and torch's own spawn catch an exception, print it and exit."""

        def leave(status: Any = None, /) -> None:
            self._latest_exit = None
            if status:
                # The traceback keeps this frame, and so `pending`, which must not refer back to it.
                pending = PendingExit(list(stacks.live_frames())[1:], self._exit_was_not_caught)
                self._latest_exit = weakref.ref(pending)
            original(status)

        return leave

    def _on_child(self, original: Function) -> Function:
        """A forked child leaves without running `atexit`."""

        def run(process: BaseProcess) -> None:
            try:
                original(process)
            except Exception as error:
                self._fail(error)
                raise
            except SystemExit as leaving:
                if leaving.code and (pending := self._latest_exit and self._latest_exit()):
                    self._exit_was_not_caught(pending)
                raise
            finally:
                self._suite.finish()

        return run

    def _at_exit(self) -> None:
        if error := uncaught_exception():  # the script may have replaced the hook for exceptions
            self._fail(error)
        pending = self._latest_exit and self._latest_exit()
        if pending and not pending.has_script_returned:
            self._exit_was_not_caught(pending)
        self._has_ended = True
        self._suite.finish()
        self._session.close()  # Python kernels must not outlive the interpreter
