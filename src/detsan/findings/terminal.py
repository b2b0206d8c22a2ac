"""Printing findings and rules to a terminal, or as annotations for CI."""

import linecache
import os
import re
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TextIO, get_args

from detsan.findings.coverage import coverage_line
from detsan.findings.finding import Finding, Location, Report
from detsan.findings.proofs import Proof
from detsan.findings.rules import Rule, Severity
from detsan.findings.wording import counted

_WIDTH = 100
_LABEL_WIDTH = 6
_SAMPLES_SHOWN = 5
_SEVERITIES = get_args(Severity)
_STYLES = {"error": "1;31", "warning": "1;33", "note": "1;36", "strong": "1", "frame": "1;34"}
_COMMAND = re.compile(r"`detsan [^`]{1,60}`")
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


class Terminal:
    """Prints to one stream, in color if it is a terminal or color is forced."""

    def __init__(
        self, stream: TextIO | None, quotes_source: bool = True, may_color: bool = True
    ) -> None:
        self._stream = stream
        self._quotes_source = quotes_source
        self._color = may_color and stream is not None and _wants_color(stream)

    def finding(self, finding: Finding) -> None:
        self._write(self._in_full(finding))

    def interject(self, finding: Finding) -> None:
        """Print a finding on a new line, since the script's progress bar may have left one open."""
        self._write(["", *self._in_full(finding)])

    def concise(self, finding: Finding) -> None:
        place = f"{_escaped(str(finding.location.nearby()))}: " if finding.location else ""
        samples = f" ({_escaped(str(finding.samples[0]))})" if finding.samples else ""
        self._write([f"{place}{self._headline(finding)}{samples}"])

    def tally(self, findings: Sequence[Finding]) -> None:
        """Print one line of counts, and where to read more."""
        worst = min(findings, key=lambda each: _SEVERITIES.index(each.severity), default=None)
        self.status(
            tally(findings) + (f". For more, run `detsan explain {worst.rule}`" if worst else "")
        )

    def last_lines(self, report: Report) -> None:
        """Print what a watched run has found, proven and not seen."""
        # Findings were printed as they happened, perhaps hours ago and without their counts.
        for finding in report.findings:
            self.concise(finding)
        self.tally(report.findings)
        for proof in report.summary["proofs"]:
            self.status(str(Proof(**proof)))
        self.status(coverage_line(report.summary))

    def line(self, text: str) -> None:
        self._write([_escaped(text)])

    def annotation(self, finding: Finding) -> None:
        """Print a finding as a GitHub Actions annotation."""
        self._emit(without_markers(_escaped(_annotation(finding))) + "\n")

    def status(self, text: str) -> None:
        self._write([f"{self._styled('detsan:', 'strong')} {_escaped(text)}"])

    def failure(self, text: str) -> None:
        lines = "\n".join(map(_escaped, text.splitlines()))
        self._write([f"{self._styled('error:', 'error')} {lines}"])

    def rule(self, rule: Rule) -> None:
        name = self._styled(f"{rule.severity}[{rule.name}]", rule.severity)
        lines = [
            f"{name}: {rule.summary}",
            "",
            *self._labeled("why", rule.why),
            *self._labeled("help", rule.help),
        ]
        if rule.example:
            lines += ["", self._styled("Example", "strong"), textwrap.indent(rule.example, "    ")]
        self._write(lines)

    def _in_full(self, finding: Finding) -> list[str]:
        return [self._headline(finding), *self._place(finding), *self._details(finding), ""]

    def _headline(self, finding: Finding) -> str:
        name = self._styled(f"{finding.severity}[{finding.rule}]", finding.severity)
        certainty = "likely, " if finding.certainty == "likely" else ""
        repeats = f" ({finding.count:,} times)" if finding.count > 1 else ""
        return f"{name}: {self._styled(certainty + _escaped(finding.message), 'strong')}{repeats}"

    def _place(self, finding: Finding) -> Iterator[str]:
        step_info = describe_step(finding)
        where = [str(finding.location.nearby())] if finding.location else []
        where += [f"({step_info})"] if step_info else []
        if where:
            yield f"  {self._styled('-->', 'frame')} {_escaped(' '.join(where))}"
        if finding.location and self._quotes_source:
            yield from self._excerpt(finding.location)

    def _excerpt(self, location: Location) -> Iterator[str]:
        source = source_line(location)
        if source:
            margin = " " * len(str(location.line))
            yield self._styled(f"{margin} |", "frame")
            yield f"{self._styled(f'{location.line} |', 'frame')}     {source}"
            yield self._styled(f"{margin} |", "frame")

    def _details(self, finding: Finding) -> Iterator[str]:
        if finding.origin:
            source = source_line(finding.origin)
            place = finding.origin.in_package()
            yield from self._labeled("origin", f"{place}{source and ': '}{source}")
        for sample in finding.samples[:_SAMPLES_SHOWN]:
            yield from self._labeled("sample", str(sample))
        if len(finding.samples) > _SAMPLES_SHOWN:
            yield from self._labeled("", f"and {len(finding.samples) - _SAMPLES_SHOWN:,} more")
        for note in finding.notes:
            yield from self._labeled("note", note)
        yield from self._labeled("why", finding.why)
        yield from self._labeled("help", finding.help)
        if finding.saved:
            yield from self._labeled("saved", f"{finding.saved} (for `detsan replay`)")

    def _labeled(self, label: str, text: str) -> Iterator[str]:
        indent = _LABEL_WIDTH + 2
        # A command stays on one line, so that it can be copied.
        joined = _COMMAND.sub(lambda found: found[0].replace(" ", "\0"), _escaped(text))
        wrapped = textwrap.wrap(
            joined, _WIDTH - indent, break_long_words=False, break_on_hyphens=False
        )
        lines = [line.replace("\0", " ") for line in wrapped]
        head = self._styled(f"{label:>{_LABEL_WIDTH}}:", "strong") if label else " " * (indent - 1)
        for number, line in enumerate(lines):
            yield f"{head} {line}" if number == 0 else " " * indent + line

    def _styled(self, text: str, style: str) -> str:
        return f"\x1b[{_STYLES[style]}m{text}\x1b[0m" if self._color else text

    def _write(self, lines: list[str]) -> None:
        # One write, so that the findings of several processes do not interleave.
        self._emit(_without_commands("\n".join(lines) + "\n"))

    def _emit(self, text: str) -> None:
        if self._stream is None:  # sys.stderr is None if the process started with it closed
            return
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        self._stream.flush()


def tally(findings: Sequence[Finding]) -> str:
    """Return the counts, as in "1 error, 2 warnings"."""
    counts = Counter(finding.severity for finding in findings)
    parts = (counted(counts[level], level) for level in _SEVERITIES if counts[level])
    return ", ".join(parts) or "no findings"


def _wants_color(stream: TextIO) -> bool:
    if os.environ.get("NO_COLOR"):
        return False
    if os.environ.get("FORCE_COLOR"):
        return True
    return hasattr(stream, "isatty") and stream.isatty() and os.environ.get("TERM") != "dumb"


def _escaped(text: str) -> str:
    """Escape control characters, so that a name in the user's data cannot control the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda found: ascii(found.group())[1:-1], text)


def describe_step(finding: Finding) -> str:
    counters = {"epoch": finding.epoch, "step": finding.step, "rank": finding.rank}
    parts = [finding.phase] if finding.phase not in (None, "train") else []
    parts += [f"{name} {value}" for name, value in counters.items() if value is not None]
    return ", ".join(map(str, parts))


def source_line(location: Location) -> str:
    if location.line is None:
        return ""
    source = linecache.getline(location.file, location.line).strip()
    return _escaped(source if len(source) <= 2 * _WIDTH else source[: 2 * _WIDTH] + " ...")


_LEVELS = {"error": "error", "warning": "warning", "note": "notice"}
_IN_TEXT = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_IN_PROPERTIES = _IN_TEXT | str.maketrans({":": "%3A", ",": "%2C"})
_COMMAND_AT_START = re.compile(r"^([^\S\n]*):(?=:)", re.MULTILINE)
# GitHub's ##[, Azure's ##vso[ and TeamCity's ##teamcity[ work anywhere in a line.
_MARKER = re.compile(r"#(?=(?:vso|teamcity)?\[)(?<=##)", re.IGNORECASE)


def _without_commands(text: str) -> str:
    """Escape whatever a CI runner would take for a command, since names come from users' files."""
    return _COMMAND_AT_START.sub(r"\1\\u003a", without_markers(text))


def without_markers(text: str) -> str:
    """Escape the commands that work inside a line. JSON keeps its meaning."""
    return _MARKER.sub(r"\\u0023", text)


def _annotation(finding: Finding) -> str:
    place = finding.location.nearby() if finding.location else None
    properties = {"title": finding.rule, "file": place and place.file, "line": place and place.line}
    listed = ",".join(
        f"{key}={str(value).translate(_IN_PROPERTIES)}"
        for key, value in properties.items()
        if value
    )
    details = [place and place.record, *finding.samples[:1]]
    details += [f"{finding.count:,} times"] * (finding.count > 1)
    about = "; ".join(str(detail) for detail in details if detail)
    text = f"{finding.message} ({about})" if about else finding.message
    return f"::{_LEVELS[finding.severity]} {listed}::{text.translate(_IN_TEXT)}"
