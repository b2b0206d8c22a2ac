"""Explaining a failed command from its stderr, where no check has named the cause."""

import io
import signal
from collections.abc import Sequence

from detsan.findings import Finding, Report
from detsan.launcher.stderr import Stderr
from detsan.logs import Scan, diagnose, read_lines
from detsan.runtime.journal import ProcessRecord

_UNEXPLAINED = "uncaught-exception"
_BY_SIGNAL = 128  # a shell adds the signal's number to this
_ASKED_TO_STOP = {
    status
    for number in (signal.SIGINT, signal.SIGTERM)
    for status in (-number, _BY_SIGNAL + number)
}


def explain_failure(
    status: int, stderr: Stderr, report: Report, processes: Sequence[ProcessRecord]
) -> list[Finding]:
    """The likely causes that the report leaves to be told.

    A script may print an error that it has handled, and later exit with a failing status of its
    own accord. That is no crash.
    """
    if not status or status in _ASKED_TO_STOP or any(e.rule != _UNEXPLAINED for e in report.errors):
        return []
    has_crashed = bool(
        report.errors or not 0 < status <= _BY_SIGNAL or any(p.has_raised for p in processes)
    )
    if not has_crashed and report.summary["steps"]:  # the sanitizer would have seen it
        return []
    causes = _causes_in(stderr, status)
    with_samples = {finding.rule for finding in report.findings if finding.samples}
    if any(cause.rule in with_samples - {_UNEXPLAINED} for cause in causes):
        return []  # a warning has said more already
    is_unknown_news = not report.errors and (has_crashed or not report.summary["processes"])
    return [cause for cause in causes if is_unknown_news or cause.rule != _UNEXPLAINED]


def _causes_in(stderr: Stderr, status: int) -> list[Finding]:
    # As a shell would, say which signal it was: the process itself often says nothing.
    ending = f"\n{signal.strsignal(-status)}\n" if status < 0 else ""
    text, lines_before = stderr.tail()
    lines = read_lines(io.BytesIO(text + ending.encode()), "stderr")
    scan = Scan()
    scan.read(line._replace(number=line.number + lines_before) for line in lines)
    return [finding for finding in diagnose(scan, was_watched=True) if finding.severity == "error"]
