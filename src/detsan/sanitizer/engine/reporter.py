"""Filtering, merging and recording findings."""

import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace

from detsan.findings import Finding, Policy, Report
from detsan.findings.display import show_finding
from detsan.findings.finding import MAX_SAMPLES, merge_repeat
from detsan.findings.proofs import Proof
from detsan.sanitizer.attribution.finder import Attribution
from detsan.sanitizer.engine.pending import PendingFinding
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.timeline import StepInfo, Timeline
from detsan.sanitizer.runtime.journal import HELD, Entry, Journal
from detsan.sanitizer.runtime.ownership import choose_location, is_suppressed

_MAX_ATTRIBUTIONS = 2 * MAX_SAMPLES  # per finding: each may run the model again

SaveBundle = Callable[[Finding, PendingFinding, Attribution], str | None]
Shield = Callable[[], AbstractContextManager[None]]


class Reporter:
    def __init__(
        self, policy: Policy, journal: Journal | None = None, save: SaveBundle | None = None
    ) -> None:
        self.journal = journal
        self.report = Report()
        self.blind_spots: list[str] = []
        self.assumptions: dict[str, str] = {}
        self.shows = True  # false in a test, whose runner captures stderr
        self.is_muted = False  # every rule is ignored, while a test expects its code to fail
        self._policy, self._save = policy, save
        self._entries: dict[str, Entry] = {}
        self.included: list[Finding] = []
        self._attributions: dict[str, int] = {}
        self._holding = False

    def place(self, finding: Finding, stack: stacks.Stack) -> Finding | None:
        """The finding with its lines and the user's severity, or None if the user ignores it."""
        finding = _located(finding, stack)
        if self.is_muted or is_suppressed(finding.rule, finding.location):
            return None
        return next(iter(self._policy.apply([finding])), None)

    @property
    def entries(self) -> Mapping[str, Entry]:
        return self._entries

    def knows(self, placed: Finding) -> bool:
        return _key(placed) in self._entries

    def record(
        self,
        placed: Finding,
        pending: PendingFinding,
        timeline: Timeline,
        is_last: bool,
        shield: Shield,
    ) -> Finding:
        """Add the finding's step and samples, and record it. `is_last` says that the run ends."""
        key, attribution = _key(placed), Attribution()
        self._attributions[key] = self._attributions.get(key, 0) + 1
        if self._attributions[key] <= _MAX_ATTRIBUTIONS:
            with shield():
                attribution = pending.attribute()
                if is_last and attribution.confirmed:
                    attribution = replace(attribution, samples=attribution.confirmed())
        step_info = pending.step_info or attribution.step_info or timeline.step_info()
        finding = replace(
            placed,
            samples=attribution.samples[:MAX_SAMPLES],
            notes=(*placed.notes, *attribution.notes),
            evidence={**placed.evidence, **attribution.evidence},
            **step_info,
        )
        if not self.keep(Entry(key, finding, pending.time, pending.is_secondary)):
            return finding
        if finding.severity == "error" and self._save and not pending.is_secondary:
            with shield():
                finding = replace(finding, saved=self._save(finding, pending, attribution))
                self._store(Entry(key, finding, pending.time))
        if self.shows:
            self._print(self._entries[key])
        return finding

    def keep(self, entry: Entry) -> bool:
        """Store a complete finding, or merge it with an earlier one. True if it is new."""
        first = self._entries.get(entry.key)
        if first is None:
            self._store(entry)
            return True
        finding = merge_repeat(first.finding, entry.finding)
        # Journalling each doubling keeps the file small however often a finding repeats.
        doubled = finding.count.bit_length() > first.finding.count.bit_length()
        grown = finding.samples != first.finding.samples
        self._store(replace(first, finding=finding), journal=doubled or grown)
        return False

    def hold(self, finding: Finding | None, timeline: Timeline, is_secondary: bool) -> None:
        was_holding, self._holding = self._holding, finding is not None
        if self.journal is None or not (was_holding or finding):
            return
        if finding is None:
            self.journal.withdraw(HELD)
        else:
            finding = replace(finding, **timeline.step_info())
            self.journal.record(Entry(HELD, finding, time.time(), is_secondary))

    def cannot_see(self, what: str) -> None:
        """Say in the run's last line that this is not checked."""
        if what not in self.blind_spots:
            self.blind_spots.append(what)
            if self.journal:
                self.journal.blind_spot(what)

    def prove(self, proof: Proof, replaces: bool = False) -> None:
        """Give a proof's result for the run's last lines, perhaps in place of an earlier one."""
        if self.journal:
            self.journal.proof(proof, replaces)

    def assume(self, text: str, key: str) -> None:
        """Say in the run's last line what a check assumed. A later call replaces the key's text."""
        if self.assumptions.get(key) != text:
            self.assumptions[key] = text
            if self.journal:
                self.journal.assumption(text, key)

    def include(self, findings: list[Finding]) -> None:
        """End the report with these findings of other processes, in place of any earlier ones."""
        self.included = findings
        in_order = sorted(self._entries.values(), key=lambda known: known.time)
        self.report.findings[:] = [*(known.finding for known in in_order), *findings]

    def flush(self) -> None:
        """Bring the journal's counts up to date."""
        for entry in list(self._entries.values()):
            if self.journal and entry.finding.count > 1:
                self.journal.record(entry)

    def forked(self) -> None:
        """Start a journal and a report for the child."""
        self.journal = self.journal and Journal(self.journal.folder, self.journal.has_launcher)
        self.report, self._entries, self.included = Report(), {}, []

    def _print(self, entry: Entry) -> None:
        # Only the launcher can tell whether a secondary error has its cause in another process.
        journal = self.journal
        if journal is None or (not entry.is_secondary and journal.folder.claim(entry.key)):
            show_finding(entry.finding)

    def _store(self, entry: Entry, journal: bool = True) -> None:
        self._entries[entry.key] = entry
        self.include(self.included)
        if journal and self.journal:
            self.journal.record(entry)


class TrainerReporter(Reporter):
    """For a trainer that counts its own steps, and skips those that have an error.

    The policy only chooses what is shown, so that ignoring a rule does not change the training.
    An outer session gets the findings too, with the errors as warnings, since they are handled.
    """

    def __init__(
        self, policy: Policy, position: Callable[[], StepInfo], outer: Reporter | None
    ) -> None:
        super().__init__(Policy())
        self._shown, self._position, self._outer = policy, position, outer

    def keep(self, entry: Entry) -> bool:
        shown = next(iter(self._shown.apply([entry.finding])), None)
        if shown is None:
            return False
        finding = replace(shown, **self._position())
        if self._outer:
            handled = replace(finding, severity="warning") if shown.severity == "error" else finding
            if placed := self._outer.place(handled, []):
                self._outer.keep(replace(entry, key=_key(placed), finding=placed))
                if self._outer.journal:
                    self._outer.journal.folder.claim(_key(placed))  # it is printed here
        return super().keep(replace(entry, finding=finding))


def _located(finding: Finding, stack: stacks.Stack) -> Finding:
    frames = finding.stack or stacks.resolve(stack)
    location, library = choose_location(frames)
    return replace(finding, location=location, origin=finding.origin or library, stack=frames)


def _key(finding: Finding) -> str:
    """Findings with one key are merged. Library bugs differ by library, and a sweep's by trial."""
    place = finding.location or finding.evidence.get("library")
    trial = finding.evidence.get("trial")
    return f"{finding.rule} {finding.severity} {place}" + ("" if trial is None else f" {trial}")
