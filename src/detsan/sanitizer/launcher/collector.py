"""What is found outside the watched processes: in the annotation files, and by the proofs."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace

from detsan.findings import Finding, Report
from detsan.findings.display import show_finding
from detsan.findings.proofs import DATA, LEARNING, Proof, ProofResult, one_per_stage
from detsan.findings.terminal import Terminal
from detsan.sanitizer.launcher.annotations import (
    CAUSE,
    AnnotationChecker,
    add_to_report,
    warnings_of,
)
from detsan.sanitizer.launcher.proofs import TraceJudge
from detsan.sanitizer.runtime.journal import read_journals
from detsan.sanitizer.runtime.ownership import is_suppressed
from detsan.sanitizer.runtime.settings import Settings
from detsan.sanitizer.runtime.shared_folder import SharedFolder
from detsan.sanitizer.trace import TraceResult


class Collector:
    """Runs the workers of a run or of a block, and shows each of their findings once."""

    def __init__(self, folder: SharedFolder, settings: Settings, is_guest: bool = False) -> None:
        """A guest runs in the script's own process, which may have read its annotations unseen."""
        self.annotations = AnnotationChecker(folder, is_guest)
        self.trace = TraceJudge(folder, is_guest)
        self.pictures: dict[str, list[str]] = {}  # of each proof, by its stage
        self._folder, self._settings = folder, settings
        self._shown: set[str] = set()

    def poll(self) -> list[Finding]:
        """Keep the workers going, without waiting. Returns their findings so far."""
        self.annotations.poll()
        self.trace.poll()
        warnings = warnings_of(self.annotations.results, self._settings.policy)
        self._show(warnings)
        return warnings + self._findings_of(self.trace.result)

    def finish(self, report: Report, wait: bool, is_rehearsal: bool = False) -> None:
        """Let the workers end, and add their findings to those of the watched processes."""
        self.annotations.finish(wait)
        report.summary["not_seen"] += self.annotations.not_seen()
        count = len(report.findings)
        checker = self.annotations
        add_to_report(report, checker.results, self._settings.policy, checker.earlier)
        self._show(report.findings[count:])
        for finding in report.findings:
            if cause := finding.evidence.get(CAUSE):
                Terminal(sys.stderr).status(f"the likely cause of {finding.rule} is at {cause}")
        self.trace.finish(wait, is_rehearsal)
        if self.trace.result:
            _drop_guesses(report, self.trace.result)
        report.findings += self._findings_of(self.trace.result)

    def add_proofs(self, report: Report, learning: ProofResult | None = None) -> None:
        """Give the report the result of each stage. `learning` is that of a rehearsal's trial."""
        trace = self.trace.result
        results: Sequence[ProofResult] = [each for each in (trace, learning) if each]
        report.findings += self._findings_of(learning)
        proofs = [result.proof for result in results]
        proofs += [proof for process in read_journals(self._folder) for proof in process.proofs]
        has_learned = any((each.stage, each.status) == (LEARNING, "ok") for each in proofs)
        if trace and trace.are_targets_encoded and has_learned:
            text = "the loader encodes its targets, and they decode to the objects of the files"
            proofs.append(Proof(DATA, "ok", text))
        if not self._settings.traces:
            proofs.append(Proof(DATA, "not made", "the trace is turned off"))
        report.summary["proofs"] = [vars(proof) for proof in one_per_stage(proofs)]
        self.pictures = {result.proof.stage: result.pictures for result in results}

    def begin_anew(self) -> None:
        """Forget what has been reported, as for a notebook's next cell."""
        self.annotations.begin_anew()
        self.trace.begin_anew()
        self._shown.clear()

    def close(self) -> None:
        self.annotations.close()
        self.trace.close()

    def _findings_of(self, result: ProofResult | None) -> list[Finding]:
        """Return a proof's findings, and show the new ones."""
        if result is None:
            return []
        findings = [
            replace(finding, pictures=tuple(result.pictures))
            for finding in self._settings.policy.apply(result.findings)
            if not is_suppressed(finding.rule, finding.location)
        ]
        for finding in findings:  # more samples may change its message
            self._show_once(finding, f"{finding.rule} {finding.phase} {finding.location}")
        return findings

    def _show(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self._show_once(finding, str(finding))

    def _show_once(self, finding: Finding, key: str) -> None:
        if key not in self._shown:
            self._shown.add(key)
            show_finding(finding)


def _drop_guesses(report: Report, trace: TraceResult) -> None:
    """Remove what statistics have suggested about preprocessing, where the trace has decided."""
    proven = {finding.evidence.get("difference") for finding in trace.findings}
    for guess in [f for f in report.findings if f.evidence.get("difference") in trace.decided]:
        report.findings.remove(guess)
        if (difference := guess.evidence["difference"]) not in proven:
            text = f"withdrew {guess.rule}: the files show the same {difference} on both sides"
            Terminal(sys.stderr).status(text)
