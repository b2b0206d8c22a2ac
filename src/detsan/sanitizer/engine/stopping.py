"""Ending a run at its first error, even one that catches every exception."""

import os
import sys

from detsan.sanitizer.engine.reporter import Reporter

_POLITE_TRIES = 3


class Stopper:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._tries = 0

    def stop_if_due(self) -> None:
        if self._reporter.stopping is None:
            return
        self._tries += 1
        if self._tries <= _POLITE_TRIES:
            self._reporter.raise_if_stopping()
        # A process that we did not start may be a notebook's kernel, and is never killed.
        if self._tries > 2 * _POLITE_TRIES and self._reporter.journal:
            end_process(self._reporter)
        raise SystemExit(1)


def end_process(reporter: Reporter) -> None:
    """At once, from any thread, whatever the main thread is blocked in."""
    try:
        reporter.flush()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(1)
