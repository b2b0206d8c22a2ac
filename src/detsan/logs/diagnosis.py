"""From a scan to findings: the first real failure, and its causes with the likeliest first."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PureWindowsPath

from detsan.findings import RULES, Finding, Location
from detsan.logs.lines import Line
from detsan.logs.scan import Failure, Scan
from detsan.logs.signatures import LOST_LOSS, Cause, Role
from detsan.logs.tracebacks import own_frames, stack_of

_MOST_CAUSES = 3
_QUOTED_WIDTH = 180
_MESSAGE = re.compile(r"Assertion `|\b[\w.]{1,60}(?:Error|Warning): ")
_ASYNCHRONOUS = (
    "A GPU reports a failure late. The traceback shows where it surfaced, not where it happened."
)


def diagnose(scan: Scan) -> list[Finding]:
    findings = []
    if failure := _first_real(scan):
        findings += _explained(failure, scan)
    for other in scan.failures:
        if other.role is Role.WARNING:
            findings += [replace(f, severity="warning") for f in _explained(other, scan)]
    return findings


def _first_real(scan: Scan) -> Failure | None:
    failures = [failure for failure in scan.failures if failure.role is not Role.WARNING]
    fatal = [failure for failure in failures if not failure.survived]
    telling = [failure for failure in fatal if failure.role in (Role.CAUSE, Role.LATE)]
    if telling:
        first = telling[0]
        if first.role is Role.LATE:  # buffering can put the kernel's own line after the traceback
            return next((f for f in telling if _is_a_kernels(f)), first)
        return _most_telling_of_chain(first)
    if line := scan.losses.lost_since:
        return Failure(line, LOST_LOSS, {}, ())
    echoes = [failure for failure in fatal if failure.role is Role.ECHO]
    survived = [failure for failure in failures if failure.role is Role.CAUSE]
    return next(iter(echoes + survived), None)


def _is_a_kernels(failure: Failure) -> bool:
    return "Assertion" in failure.line.text and bool(failure.signature and not failure.trace)


def _most_telling_of_chain(first: Failure) -> Failure:
    link: Failure | None = first
    while link and not (link.signature and link.role is Role.CAUSE):
        link = link.raised_next
    return link or first


def _explained(failure: Failure, scan: Scan) -> list[Finding]:
    # A kernel's own line has no traceback: the error that surfaces later brings one.
    late = next((f for f in scan.failures if f.role is Role.LATE and f.trace), None)
    surfaced = failure.role is Role.LATE or (_is_a_kernels(failure) and late is not None)
    trace = failure.trace or (late.trace if surfaced and late else ())
    stack = stack_of(trace)
    own = own_frames(stack)
    findings: dict[str, Finding] = {}
    for cause, clues in _causes(failure, trace, scan):
        lines = list(dict.fromkeys([failure.line, *clues]))
        is_first = not findings
        notes = [_quoted(line, failure) for line in (lines if is_first else lines[1:])]
        finding = Finding(
            cause.rule,
            cause.message,
            severity="warning" if failure.survived else "error",
            certainty="likely" if failure.signature else "proven",
            help=cause.help or _next_step(cause, own),
            location=own[-1] if own and is_first else None,
            stack=stack,
            rank=failure.line.rank if is_first else None,
            notes=(
                *notes,
                *[_ASYNCHRONOUS] * (surfaced and is_first),
                *["The training went on after this."] * failure.survived,
            ),
            evidence={"lines": [line._asdict() for line in lines], "asynchronous": surfaced},
        )
        findings.setdefault(cause.rule, finding)
    return list(findings.values())[:_MOST_CAUSES]


def _causes(
    failure: Failure, trace: tuple[Line, ...], scan: Scan
) -> Iterator[tuple[Cause, list[Line]]]:
    """The causes that fit, each with the lines that speak for it."""
    if not failure.signature:
        yield Cause("uncaught-exception", f"unknown failure: {_shortened(failure.line.text)}"), []
        return
    for cause in failure.signature.causes:
        if cause.when and not cause.when(**failure.numbers):
            continue
        clues = [_innermost(words, (*trace, failure.line)) for words in cause.given]
        if cause.loss:
            clues.append(scan.losses.showing(cause.loss))
        if all(clues):
            yield cause, [line for lines in clues for line in lines]
            if cause.settles:
                return


def _innermost(words: str, lines: tuple[Line, ...]) -> list[Line]:
    choices = words.lower().split("|")
    return [line for line in lines if any(c in line.text.lower() for c in choices)][-1:]


def _next_step(cause: Cause, own: list[Location]) -> str:
    is_main = own and own[0].function in (None, "<module>")
    script = PureWindowsPath(own[0].file).name if is_main else ""  # it takes either separator
    run = f"detsan run {shlex.quote(script) if script.endswith('.py') else 'SCRIPT'}"
    command = f"`detsan check DATASET`, then `{run}`" if cause.in_files else f"`{run}`"
    return f"{RULES[cause.rule].help} Next: {command}"


def _quoted(line: Line, failure: Failure) -> str:
    is_named = line is failure.line or line.source != failure.line.source
    place = f"{line.source}:{line.number}" if is_named else f"line {line.number}"
    return f"{place}: {_shortened(line.text)}"


def _shortened(text: str) -> str:
    """A bar, a path or a kernel's signature may come before the words that matter."""
    if len(text) > _QUOTED_WIDTH and (start := _MESSAGE.search(text)) and start.start():
        text = "... " + text[start.start() :]
    return text if len(text) <= _QUOTED_WIDTH else text[:_QUOTED_WIDTH] + " ..."
