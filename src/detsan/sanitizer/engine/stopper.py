"""Deciding whether a finding ends the run, and ending it."""

import os
import sys
from types import FrameType

from detsan.errors import SanitizerError
from detsan.findings import Finding
from detsan.sanitizer.engine.pending import PendingFinding
from detsan.sanitizer.engine.reporter import Reporter
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.runtime.imports import own_imports
from detsan.sanitizer.runtime.journal import wait_for_cause
from detsan.sanitizer.runtime.settings import OnError

_TRIES = 3  # with each kind of exception, before the process is killed
_MAX_FAILED_TRIALS = 3  # in a row. A script that only retries would never end


class Stopper:
    def __init__(self, on_error: OnError, reporter: Reporter) -> None:
        self.cause: Finding | None = None  # the error that ends the run
        self.debugs = on_error == "pdb"
        self.goes_on = on_error == "report"
        self.tries_before_kill = 2 * _TRIES
        self._reporter = reporter
        self._tries = self._failed_trials = 0
        self._of_a_trial: Finding | None = None  # the first error that a sweep went on from

    def stops(self, finding: Finding) -> bool:
        return finding.severity == "error" and not self.goes_on

    def stop_for(self, finding: Finding, pending: PendingFinding) -> None:
        """Make the run end at its next safe point."""
        if self.cause:
            return
        self.cause, journal = finding, self._reporter.journal
        if pending.is_secondary and journal and journal.has_launcher:
            wait_for_cause(journal.folder, pending.patience_s)
        elif self.debugs:
            _debug(pending.frame or stacks.user_frame())

    def resume(self) -> None:
        """Let the process go on, since the error has ended only a part of it."""
        self.cause, self._of_a_trial, self._tries = None, None, 0

    def end_trial(self) -> None:
        self._failed_trials = self._failed_trials + 1 if self.cause else 0
        if self.cause and self._failed_trials < _MAX_FAILED_TRIALS:
            self.cause, self._of_a_trial, self._tries = None, self._of_a_trial or self.cause, 0

    def raise_if_due(self) -> None:
        if error := self.cause or self._of_a_trial:
            raise SanitizerError(str(error), error) from None

    def stop_if_due(self) -> None:
        if self.cause is None:
            return
        self._tries += 1
        if self._tries <= _TRIES:
            self.raise_if_due()
        # A process that we did not start may be a notebook's kernel, and is never killed.
        journal = self._reporter.journal
        if self._tries > self.tries_before_kill and journal and journal.has_launcher:
            self.end_process()
        raise SystemExit(1)

    def end_process(self) -> None:
        """Exit at once, from any thread, whatever the main thread is blocked in."""
        try:
            self._reporter.flush()
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(1)


def _debug(frame: FrameType | None) -> None:
    with own_imports():
        import pdb

    if frame is not None:
        debugger = pdb.Pdb()
        debugger.reset()
        debugger.interaction(frame, None)
