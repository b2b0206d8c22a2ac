"""Choosing which of a scan's failures to report, and with what severity."""

from dataclasses import replace
from functools import partial

from detsan.crashlogs import tracebacks
from detsan.crashlogs.causes import causes_of
from detsan.crashlogs.failure import Failure
from detsan.crashlogs.report import findings_of, run_command
from detsan.crashlogs.scan import Scan
from detsan.crashlogs.signatures import NON_FINITE_LOSS, Role
from detsan.findings import Finding


def diagnose(scan: Scan, was_watched: bool = False) -> list[Finding]:
    """Return the causes of the crash, the most likely first, and then the warnings.

    A run that `was_watched` is not advised to try `detsan run`.
    """
    report = partial(findings_of, scan=scan, run=None if was_watched else run_command(scan))
    findings = [finding for crash in _crashes(scan) for finding in report(crash, "error")]
    survived = [] if findings else [f for f in scan.failures if f.survived and f.trace]
    for failure in scan.failures:
        causes = causes_of(failure, scan)
        if failure.role is Role.WARNING and causes:
            findings += report(failure, "warning")[:1]
        elif failure.role is Role.CAUSE and failure in survived:
            is_lasting = causes and not causes[0].cause.is_transient
            findings += report(failure, "warning" if is_lasting else "note")[:1]
    return sorted(findings, key=lambda finding: finding.severity == "note")


def _crashes(scan: Scan) -> list[Failure]:
    """The first real failure. If it is unknown, an earlier NaN loss is listed before it."""
    non_finite = [
        Failure(line, NON_FINITE_LOSS, {}) for line in scan.losses.lines_showing("non-finite")
    ]
    fatal = [failure for failure in scan.failures if not failure.survived]
    primary = [failure for failure in fatal if failure.role in (Role.CAUSE, Role.ASYNC)]
    if definite := [failure for failure in primary if not failure.is_mention]:
        first = _with_its_traceback(_first_real(definite, scan), scan)
        return [first] if causes_of(first, scan) else [*non_finite, first]

    for position, failure in enumerate(fatal):
        if failure.role is Role.STOP:  # later errors come from the shutdown
            fatal = fatal[:position]
            break
    symptoms = [failure for failure in fatal if failure.role is Role.SYMPTOM]
    secondary = [failure for failure in fatal if failure.role is Role.SECONDARY]
    # A process did die, so the losses after its traceback were only flushed late.
    flushed = [
        replace(failure, steps_after=0)
        for failure in reversed(scan.failures)
        if secondary
        and failure.role is Role.CAUSE
        and tracebacks.starts_at_entry_point(failure.stack)
    ]
    known = [failure for failure in primary if causes_of(failure, scan)]
    return [*non_finite, *known, *symptoms, *flushed, *primary, *secondary][:1]


def _first_real(failures: list[Failure], scan: Scan) -> Failure:
    """The first failure that was not handled, or the first known exception of its chain."""
    # Libraries print errors and then recover. Those errors are rarely in the table.
    first = next((f for f in failures if not f.steps_after or causes_of(f, scan)), failures[0])
    if first.role is Role.ASYNC:  # buffering can put the kernel's own line anywhere
        return next((failure for failure in scan.failures if failure.is_kernel_assert), first)
    link: Failure | None = first
    while link and not (link.role is Role.CAUSE and causes_of(link, scan)):
        link = link.raised_next
    return link or first


def _with_its_traceback(failure: Failure, scan: Scan) -> Failure:
    """Give a kernel's assertion the traceback of the error that was raised later."""
    if not failure.is_kernel_assert:
        return failure
    traces = (other.trace for other in scan.failures if other.role is Role.ASYNC and other.trace)
    return replace(failure, trace=next(traces, ()), steps_after=0)
