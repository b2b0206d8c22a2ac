"""One watched test, and whether its findings fail it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from itertools import takewhile
from types import TracebackType

from detsan.errors import SanitizerError
from detsan.findings import Finding, Report
from detsan.findings.display import as_text
from detsan.findings.policy import matches
from detsan.findings.rules import Severity
from detsan.sanitizer.recording.sweeps import is_runner
from detsan.sanitizer.runtime.ownership import owner_of
from detsan.sanitizer.runtime.patches import Patches
from detsan.sanitizer.runtime.settings import Settings
from detsan.sanitizer.session import Session
from detsan.sanitizer.testing.expectations import Expectations

# The runner shows a test's exception. Only a cause that a check finds for it is worth a finding.
ALWAYS_IGNORED = "uncaught-exception"
_TRIES_BEFORE_KILL = 10_000  # a kill would take the other tests with it


@dataclass(frozen=True)
class Verdict:
    failure: str = ""  # if not empty, the test fails with this text in place of any exception
    passes: bool = False  # its exception is one that it expects
    others: Sequence[Finding] = ()  # the findings that are neither expected nor in `failure`


class WatchedTest:
    def __init__(self, failing: Sequence[Severity], expect: Sequence[str] = ()) -> None:
        """`failing` has the severities that fail it. It must give the rules of `expect`."""
        self._failing, self._expect = failing, expect
        self._undo = Patches()

    @classmethod
    def under(cls, run: Settings) -> "WatchedTest":
        """A test that has not asked to be watched fails only where a script would stop."""
        return cls(() if run.on_error == "report" else ("error",))

    def begin(self, watching: AbstractContextManager[Report]) -> None:
        self.report = self._undo.enter_context(watching)
        assert Session.active is not None
        engine = self._engine = Session.active.engine
        # An outer block may span many tests.
        self._earlier = list(self.report.findings)
        self._shows, engine.main_reporter.shows = engine.main_reporter.shows, False
        engine.stopper.tries_before_kill = _TRIES_BEFORE_KILL
        self.expectations = Expectations(engine, self._undo)

    def is_expected(self, finding: Finding) -> bool:
        is_named = any(matches(selector, finding.rule) for selector in self._expect)
        return is_named or self.expectations.has_caught(finding)

    def end(self, error: BaseException | None) -> Verdict:
        """Stop watching. `error` is what the test raised."""
        engine, traceback = self._engine, error.__traceback__ if error else None
        try:
            self.expectations.end_test()
            with suppress(SanitizerError):  # the report has it
                self._undo.__exit__(type(error) if error else None, error, traceback)
            return self._judge(error)
        finally:
            engine.main_reporter.shows, engine.main_reporter.is_muted = self._shows, False
            engine.stopper.resume()
            if error:
                error.__traceback__ = without_our_frames(traceback)

    def _judge(self, error: BaseException | None) -> Verdict:
        found = [finding for finding in self.report.findings if finding not in self._earlier]
        unexpected = [finding for finding in found if not self.is_expected(finding)]
        cause = self._engine.stopper.cause
        is_our_stop = cause is not None and isinstance(error, SanitizerError | SystemExit)
        if error and not is_our_stop:
            return Verdict(others=unexpected)
        failing = [finding for finding in unexpected if finding.severity in self._failing]
        texts = [*map(described, failing)]
        if failing and all(finding.severity == "warning" for finding in failing):
            texts.append("detsan: a warning fails this test, because it is strict")
        texts += [
            f"detsan: expected {selector}, and found {_rules_of(found) or 'nothing'}"
            for selector in self._expect
            if not any(matches(selector, finding.rule) for finding in found)
        ]
        others = [finding for finding in unexpected if finding not in failing]
        return Verdict("\n\n".join(texts), is_our_stop and not texts, others)


def described(finding: Finding) -> str:
    """The finding in full, and the user's calls that led to it, in place of a traceback."""
    in_test = takewhile(lambda place: not is_runner(place.file), reversed(finding.stack))
    callers = [place for place in in_test if owner_of(place.file) == "user"][1:]
    lines = [f"  from: {place.nearby()}" for place in callers]
    return "\n".join([as_text(lambda terminal: terminal.finding(finding)), *lines])


def without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    """Unlink the frames of our wrappers, in place."""
    kept = []
    while traceback:
        if owner_of(traceback.tb_frame.f_code.co_filename) != "sanitizer":
            kept.append(traceback)
        traceback = traceback.tb_next
    for outer, inner in zip(kept, [*kept[1:], None], strict=False):
        outer.tb_next = inner
    return kept[0] if kept else None


def _rules_of(findings: list[Finding]) -> str:
    return ", ".join(dict.fromkeys(finding.rule for finding in findings))
