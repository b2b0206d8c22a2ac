"""Explaining a failed command from its stderr, when no check has found the cause."""

import io
import signal
from collections.abc import Sequence
from dataclasses import replace

from detsan.crashlogs import Scan, diagnose, read_lines
from detsan.findings import Finding, Report
from detsan.sanitizer.launcher.children import is_handled
from detsan.sanitizer.launcher.stderr import Stderr
from detsan.sanitizer.runtime.journal import FAILED_REHEARSAL, ProcessRecord

_UNEXPLAINED = "uncaught-exception"
_PLACE = ("location", "origin", "stack", "phase", "epoch", "step", "rank")
_SIGNAL_BASE = 128  # a shell adds the signal's number to this
STOPPED_BY_USER = {
    status
    for number in (signal.SIGINT, signal.SIGTERM)
    for status in (-number, _SIGNAL_BASE + number)
}


def explain_failure(
    status: int, stderr: Stderr, report: Report, processes: Sequence[ProcessRecord]
) -> list[Finding]:
    """The likely causes of the failure that the report does not have yet.

    A script may print an error that it has handled, and later choose to exit with a failing
    status. That is not a crash.
    """
    if (
        not status
        or status in STOPPED_BY_USER
        or any(FAILED_REHEARSAL in process.entries for process in processes)
        or any(e.rule != _UNEXPLAINED for e in report.errors)
    ):
        return []
    has_raised = any(p.has_raised and not is_handled(p, status) for p in processes)
    has_crashed = bool(report.errors or not 0 < status <= _SIGNAL_BASE or has_raised)
    if not has_crashed and report.summary["steps"]:  # the sanitizer would have seen it
        return []
    causes = _causes_in(stderr, status)
    with_samples = {finding.rule for finding in report.findings if finding.samples}
    if any(cause.rule in with_samples - {_UNEXPLAINED} for cause in causes):
        return []  # a warning has already reported it, with its samples
    keep_unexplained = not report.errors and (has_crashed or not report.summary["processes"])
    return [cause for cause in causes if keep_unexplained or cause.rule != _UNEXPLAINED]


def put_first(causes: list[Finding], report: Report) -> list[Finding]:
    """Add the causes to the report, before the errors that they explain, and return them.

    If stderr does not give the first one a line, it gets the line and the step of the first error.
    """
    errors = report.errors
    if causes and errors and causes[0].location is None:
        place = {name: getattr(errors[0], name) for name in _PLACE}
        causes = [replace(causes[0], **place), *causes[1:]]
    position = report.findings.index(errors[0]) if errors else len(report.findings)
    report.findings[position:position] = causes
    return causes


def _causes_in(stderr: Stderr, status: int) -> list[Finding]:
    # Add the signal's name, as a shell does: the process itself often prints nothing.
    ending = f"\n{signal.strsignal(-status)}\n" if status < 0 else ""
    text, lines_before = stderr.tail()
    lines = read_lines(io.BytesIO(text + ending.encode()), "stderr")
    scan = Scan()
    scan.read(line._replace(number=line.number + lines_before) for line in lines)
    return [finding for finding in diagnose(scan, was_watched=True) if finding.severity == "error"]
