"""The suppression file, which lists accepted findings. Annotation files cannot hold comments."""

import glob
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import msgspec
import numpy as np

from detsan.datasets import Dataset, text
from detsan.datasets.check.faults import Fault
from detsan.datasets.check.inspection import Inspection
from detsan.errors import DetsanError
from detsan.files import write_atomically
from detsan.findings import RULES, Finding, Policy
from detsan.findings.policy import matches

FORMAT = 1

RuleAndFile = tuple[str, str]  # a rule, and the file that breaks it


class Suppression(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    rule: str  # a name or a prefix
    file: str = "*"  # a pattern for the image, or for the annotation file if there is no image
    reason: str = ""


class _Document(msgspec.Struct):
    format: int
    suppressions: list[Suppression]


class Suppressions:
    """Filters findings, and tracks which entries were used and which findings had no entry."""

    def __init__(self, path: Path | None = None, entries: Iterable[Suppression] = ()) -> None:
        self._path, self._entries = path, list(entries)
        self._exact: dict[RuleAndFile, Suppression] = {}
        self._patterns: dict[str, list[Suppression]] = defaultdict(list)
        for entry in self._entries:
            for rule in (rule for rule in RULES if matches(entry.rule, rule)):
                self._exact[rule, entry.file] = entry
                if any(character in entry.file for character in "*?["):
                    self._patterns[rule].append(entry)
        self._used: set[Suppression] = set()
        self._uncovered: set[RuleAndFile] = set()
        self.count = 0

    @classmethod
    def read(cls, path: Path) -> "Suppressions":
        try:
            document = text.read_json(path)
            version = document.get("format") if isinstance(document, dict) else None
            if isinstance(version, int) and version > FORMAT:
                raise DetsanError(f"{path} was written by a newer detsan; upgrade to read it")
            entries = msgspec.convert(document, _Document).suppressions
        except (msgspec.ValidationError, text.InvalidSyntaxError) as error:
            raise DetsanError(f"{path} is not a suppression file: {error}") from error
        try:
            Policy(ignore=tuple({entry.rule for entry in entries}))
        except DetsanError as error:
            raise DetsanError(f"{path}: {error}") from error
        entries = [msgspec.structs.replace(e, file=e.file.replace("\\", "/")) for e in entries]
        return cls(path, entries)

    def unused(self, policy: Policy) -> list[Suppression]:
        """Return the entries that matched nothing, except for rules that were not selected."""
        return [
            entry
            for entry in self._entries
            if entry not in self._used
            and any(matches(entry.rule, rule) and policy.wants(rule) for rule in RULES)
        ]

    def write(self, findings: Iterable[Finding], root: Path, unused: Iterable[Suppression]) -> int:
        """Add the errors and warnings, remove the unused entries, and return the entry count."""
        assert self._path is not None
        faults = (finding for finding in findings if finding.severity != "note")
        named = {(finding.rule, file) for finding in faults for file in _files_of(finding, root)}
        stale = set(unused)
        entries = [entry for entry in self._entries if entry not in stale]
        # A leak names two images, but only one of them is looked up.
        new = sorted(named & self._uncovered)
        entries += [Suppression(rule, glob.escape(file)) for rule, file in new]
        lines = [json.dumps(msgspec.to_builtins(entry), ensure_ascii=False) for entry in entries]
        listed = ",".join(f"\n  {line}" for line in lines)  # one per line, for readable diffs
        try:
            write_atomically(self._path, f'{{"format": {FORMAT}, "suppressions": [{listed}\n]}}\n')
        except OSError as error:
            raise DetsanError(f"cannot write {self._path}: {error.strerror}") from error
        return len(entries)

    def filter_inspection(self, inspection: Inspection) -> Inspection:
        if self._path is None:
            return inspection
        faults = (self._filter_fault(inspection.dataset, fault) for fault in inspection.faults)
        left = tuple(fault for fault in faults if len(fault.defect.rows))
        others = self.filter_findings(inspection.others, inspection.dataset.root)
        return replace(inspection, faults=left, others=tuple(others))

    def filter_findings(self, findings: Iterable[Finding], root: Path) -> Iterator[Finding]:
        for finding in findings:
            covered = [self._covers(finding.rule, file) for file in _files_of(finding, root)]
            if not any(covered):
                yield finding
            elif not all(covered):
                kept = zip(finding.samples, covered, strict=True)
                yield replace(finding, samples=tuple(sample for sample, gone in kept if not gone))

    def _filter_fault(self, dataset: Dataset, fault: Fault) -> Fault:
        images, files = fault.images(dataset), dataset.images.file
        covered = [n for n in np.unique(images) if self._covers(fault.defect.rule, files[n])]
        rows = fault.defect.rows[~np.isin(images, covered)]
        return replace(fault, defect=replace(fault.defect, rows=rows))

    def _covers(self, rule: str, file: str) -> bool:
        patterns = (entry for entry in self._patterns[rule] if fnmatchcase(file, entry.file))
        entry = self._exact.get((rule, file)) or next(patterns, None)
        if entry:
            self._used.add(entry)
            self.count += 1
        else:
            self._uncovered.add((rule, file))
        return entry is not None


def _files_of(finding: Finding, root: Path) -> list[str]:
    if finding.samples:
        return [sample.file or f"{sample.dataset}[{sample.index}]" for sample in finding.samples]
    file = finding.location.file if finding.location else root
    return [Path(os.path.relpath(file, root)).as_posix()]
