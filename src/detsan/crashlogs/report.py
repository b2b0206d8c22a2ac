"""Turning a failure into findings, with the lines to quote and the command to run next."""

import re
import shlex
from dataclasses import replace
from pathlib import PureWindowsPath

from detsan.crashlogs import tracebacks
from detsan.crashlogs.causes import CauseMatch, causes_of
from detsan.crashlogs.failure import Failure
from detsan.crashlogs.lines import Line
from detsan.crashlogs.scan import Scan
from detsan.crashlogs.signatures import Cause, Role, index_evidence
from detsan.findings import RULES, Finding, Severity

_MAX_CAUSES = 3
_QUOTED_WIDTH = 180
_MESSAGE = re.compile(r"Assertion `|\b[\w.]{1,60}(?:Error|Warning): |One or more|Watchdog")
_SITE = re.compile(r'(?<=["\u201c])[^"\u201d]{1,300}?-packages(?=[/\\])')
_MXNET_WAITS = ("asnumpy", "asscalar", "wait_to_read", "waitall")
_ASYNCHRONOUS = (
    "This error is asynchronous: the traceback shows where it was noticed, not where it happened."
)
_LESS_LIKELY = "This is a less likely cause of the same failure."
_UNEXPLAINED = "uncaught-exception"


def findings_of(failure: Failure, severity: Severity, scan: Scan, run: str | None) -> list[Finding]:
    """Return one finding per cause. Only the first locates and quotes the failure.

    `run` is the command that would watch this training.
    """
    matches = causes_of(failure, scan)[:_MAX_CAUSES]
    unknown = Cause(_UNEXPLAINED, f"unknown failure: {_shortened(failure.line.text)}")
    first, *others = (
        _finding(match, failure, severity, run) for match in matches or [CauseMatch(unknown, [])]
    )

    place = f"{failure.line.source}:{failure.line.number}"
    notes = [
        f"{place}: {_shortened(failure.line.text)}" if matches else f"at {place}",
        *first.notes,
    ]
    if _is_asynchronous(failure):
        notes.append(_ASYNCHRONOUS)
    if failure.survived:
        notes.append("Training continued after this.")
    own = tracebacks.user_frames(failure.stack)
    first = replace(
        first,
        certainty="likely" if matches else "proven",
        location=own[-1] if own else None,
        rank=failure.line.rank,
        notes=tuple(notes),
    )
    return [first, *(replace(other, notes=(_LESS_LIKELY, *other.notes)) for other in others)]


def _finding(match: CauseMatch, failure: Failure, severity: Severity, run: str | None) -> Finding:
    cause = match.cause
    lines = list(dict.fromkeys([failure.line, *match.clues]))
    why = "It matches no known defect of detector training." if cause.rule == _UNEXPLAINED else ""
    return Finding(
        cause.rule,
        cause.message,
        severity=severity,
        certainty="likely",
        why=cause.why or why,
        help=cause.help or _next_step(cause, run),
        stack=failure.stack,
        notes=tuple(_quoted(line, failure.line.source) for line in lines[1:]),
        evidence={
            "lines": [line._asdict() for line in lines],
            "asynchronous": _is_asynchronous(failure),
            **index_evidence(failure.line.text, failure.numbers),
        },
    )


def _is_asynchronous(failure: Failure) -> bool:
    waits = any(frame.function in _MXNET_WAITS for frame in failure.stack)
    return failure.role is Role.ASYNC or failure.is_kernel_assert or waits


def _next_step(cause: Cause, run: str | None) -> str:
    if cause.rule == _UNEXPLAINED:
        if run is None:
            return "Read the command's own output, above."
        return f"If it fails during training, {run} shows the step and the batch."
    check = "`detsan check DATASET`" if cause.in_dataset else None
    commands = ", then ".join(filter(None, [check, run]))
    return RULES[cause.rule].help + (f" Next: {commands}" if commands else "")


def run_command(scan: Scan) -> str:
    """The command that would watch this training. Any traceback may give the script's name."""
    for failure in sorted(scan.failures, key=lambda failure: failure.survived):
        for frame in tracebacks.user_frames(failure.stack)[:1]:
            if tracebacks.is_notebook(frame):
                return "training inside `with detsan.sanitize():`"
            path = PureWindowsPath(frame.file)  # it takes either separator
            if frame.function == "<module>" and path.suffix == ".py":
                return f"`detsan run {shlex.quote(path.name if path.root else path.as_posix())}`"
    return "`detsan run SCRIPT`"


def _quoted(line: Line, source: str) -> str:
    place = f"line {line.number}" if line.source == source else f"{line.source}:{line.number}"
    return f"{place}: {_shortened(_SITE.sub('...', line.text))}"


def _shortened(text: str) -> str:
    """Cut a long line, dropping first any progress bar, path or kernel name before the message."""
    text = " ".join(text.split())
    if len(text) > _QUOTED_WIDTH and (start := _MESSAGE.search(text)) and start.start():
        text = "... " + text[start.start() :]
    if len(text) <= _QUOTED_WIDTH:
        return text
    tail = _QUOTED_WIDTH // 3  # where a message gives its value
    return f"{text[: _QUOTED_WIDTH - tail]} ... {text[-tail:]}"
