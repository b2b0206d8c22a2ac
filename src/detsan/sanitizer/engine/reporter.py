"""From an pending to a finding that is recorded, printed once, and acted on."""

import re
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from types import FrameType

from detsan.errors import SanitizerError
from detsan.findings import Finding, Location, Report
from detsan.findings.finding import MAX_SAMPLES, merge_repeat
from detsan.findings.policy import matches
from detsan.findings.terminal import Terminal
from detsan.runtime.journal import HELD, Entry, Journal, wait_for_cause
from detsan.runtime.ownership import choose_location
from detsan.runtime.settings import Settings
from detsan.sanitizer.attribution.result import Attribution
from detsan.sanitizer.engine.pending import PendingFinding
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.timeline import StepInfo, Timeline

_SUPPRESSION = re.compile(r"#\s*detsan:\s*ignore\b(?:\[([^\]]*)\])?")
_MAX_BLAMES = 2 * MAX_SAMPLES

SaveBundle = Callable[[Finding, PendingFinding, Attribution], str | None]


class Reporter:
    def __init__(
        self, settings: Settings, timeline: Timeline, journal: Journal | None, save: SaveBundle
    ) -> None:
        self.settings = settings
        self.journal = journal
        self.report = Report()
        self.blind_spots: list[str] = []
        self.stopping: Finding | None = None  # the error that ends the run
        # A trainer that counts its own epochs and steps gives them here.
        self.position: Callable[[], StepInfo] = StepInfo
        self._timeline = timeline
        self._save = save
        self._entries: dict[str, Entry] = {}
        self._holding = False
        self._blames: dict[str, int] = {}
        self._lock = threading.RLock()

    def place(self, finding: Finding, stack: stacks.Stack) -> Finding | None:
        """The finding with its lines and the user's severity, or None if they do not want it."""
        frames = finding.stack or stacks.resolve(stack)
        location, library = choose_location(frames)
        if _suppressed(finding.rule, location):
            return None
        finding = replace(
            finding, location=location, origin=finding.origin or library, stack=frames
        )
        return next(iter(self.settings.policy.apply([finding])), None)

    @property
    def debugs(self) -> bool:
        return self.settings.on_error == "pdb"

    def knows(self, placed: Finding) -> bool:
        return _key(placed) in self._entries

    def stops(self, finding: Finding) -> bool:
        return finding.severity == "error" and self.settings.on_error != "report"

    def submit(self, pending: PendingFinding) -> Finding | None:
        finding = self.place(pending.finding, pending.stack)
        if finding is None:
            return None
        key = _key(finding)
        with self._lock:
            first = self._entries.get(key)
            blame = self._blame(pending, key, self.stops(finding))
            step_info = pending.step_info or blame.step_info or self._timeline.step_info()
            finding = replace(
                finding,
                samples=blame.samples[:MAX_SAMPLES],
                notes=(*finding.notes, *blame.notes),
                evidence={**finding.evidence, **blame.evidence},
                **(step_info | self.position()),
            )
            if first:
                self._record_repeat(first, finding)
            else:
                finding = self._record_new(key, finding, pending, blame)
            if self.stops(finding) and self.stopping is None:
                self.stopping = finding
                if pending.is_secondary and self.journal:
                    wait_for_cause(self.journal.folder, pending.patience_s)
                elif self.debugs:
                    _debug(pending.frame or stacks.user_frame())
        return finding

    def submit_if_any(self, pending: PendingFinding | None) -> None:
        if pending:
            self.submit(pending)

    def raise_if_stopping(self) -> None:
        if self.stopping:
            raise SanitizerError(str(self.stopping), self.stopping) from None

    def hold(self, finding: Finding | None, is_secondary: bool = False) -> None:
        """Journal a finding that is still being looked into, in case we die; None ends that."""
        was_holding, self._holding = self._holding, finding is not None
        if self.journal is None or not (was_holding or finding):
            return
        if finding is None:
            self.journal.withdraw(HELD)
        else:
            finding = replace(finding, **self._timeline.step_info())
            self.journal.record(Entry(HELD, finding, time.time(), is_secondary))

    def cannot_see(self, what: str) -> None:
        if what not in self.blind_spots:
            self.blind_spots.append(what)
            if self.journal:
                self.journal.blind_spot(what)

    @contextmanager
    def shield(self) -> Iterator[None]:
        """A bug in one of our checks becomes a note, and never ends the user's run."""
        try:
            yield
        except SanitizerError:
            raise
        except Exception as error:
            self.own_failure(error)

    def own_failure(self, error: Exception) -> None:
        summary = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        evidence = {"traceback": "".join(traceback.format_exception(error))}
        self.submit(
            PendingFinding(Finding("check-failed", summary, evidence=evidence), stacks.capture())
        )

    def flush(self) -> None:
        """Bring the journal's counts up to date."""
        for entry in list(self._entries.values()):
            if self.journal and entry.finding.count > 1:
                self.journal.record(entry)

    def forked(self, journal: Journal | None) -> None:
        """The parent's findings are not the child's."""
        self.journal, self.report, self.stopping = journal, Report(), None
        self._entries, self._lock = {}, threading.RLock()

    def _blame(self, pending: PendingFinding, key: str, is_last: bool) -> Attribution:
        self._blames[key] = self._blames.get(key, 0) + 1
        if self._blames[key] > _MAX_BLAMES:
            return Attribution()
        try:
            blame = pending.blame()
            return (
                replace(blame, samples=blame.confirmed()) if is_last and blame.confirmed else blame
            )
        except Exception as error:
            self.own_failure(error)
            return Attribution()

    def _record_new(
        self, key: str, finding: Finding, pending: PendingFinding, blame: Attribution
    ) -> Finding:
        self._store(Entry(key, finding, pending.time, pending.is_secondary))
        if finding.severity == "error" and self.settings.bundles and not pending.is_secondary:
            with self.shield():
                finding = replace(finding, saved=self._save(finding, pending, blame))
                self._store(Entry(key, finding, pending.time))
        # Only the launcher can tell whether an echo has a cause elsewhere.
        if self.journal is None or (not pending.is_secondary and self.journal.folder.claim(key)):
            with suppress(OSError, ValueError):  # stderr may be closed
                Terminal(sys.stderr).finding(finding)
        return finding

    def _record_repeat(self, first: Entry, again: Finding) -> None:
        finding = merge_repeat(first.finding, again)
        # Journalling each doubling keeps the file small however often a finding repeats.
        doubled = finding.count.bit_length() > first.finding.count.bit_length()
        grown = finding.samples != first.finding.samples
        self._store(replace(first, finding=finding), journal=doubled or grown)

    def _store(self, entry: Entry, journal: bool = True) -> None:
        self._entries[entry.key] = entry
        in_order = sorted(self._entries.values(), key=lambda known: known.time)
        self.report.findings[:] = [known.finding for known in in_order]
        if journal and self.journal:
            self.journal.record(entry)


def _key(finding: Finding) -> str:
    """Each library's bug is a finding of its own, though none has a line."""
    place = finding.location or finding.evidence.get("library")
    return f"{finding.rule} {finding.severity} {place}"


def _suppressed(rule: str, location: Location | None) -> bool:
    comment = _SUPPRESSION.search(stacks.source_at(location))
    if comment is None:
        return False
    selectors = (comment[1] or "").replace(",", " ").split()
    return not selectors or any(matches(selector, rule) for selector in selectors)


def _debug(frame: FrameType | None) -> None:
    import pdb

    if frame is not None:
        debugger = pdb.Pdb()
        debugger.reset()
        debugger.interaction(frame, None)
