"""The result of checking one dataset, and the findings of the run that come from it."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath

from detsan.findings import Finding, Location, Policy, Report, counted

CAUSE = "annotation"  # the key of a finding's evidence that names the record behind it

_EXAMPLES = 3
_IMAGES_OR_LABELS = re.compile(r"(jpeg|png)?(images?|imgs?)|labels?", re.IGNORECASE)
_BAD_INDEX = ("label-out-of-range", "box-center-on-edge", "box-outside-image")
_BAD_NUMBER = ("box-degenerate", "box-not-finite")
# For a rule of the run, the other rules whose records can cause it.
_CAUSES = {
    "index-out-of-bounds": _BAD_INDEX,
    "index-negative": _BAD_INDEX,
    "non-finite-value": _BAD_NUMBER,
    "non-finite-gradient": _BAD_NUMBER,
    "box-degenerate": ("box-outside-image", "polygon-degenerate", "mask-empty"),
    "box-center-on-edge": ("box-outside-image",),
    "box-outside-image": ("box-center-on-edge", "box-units"),
    "mask-empty": ("polygon-degenerate",),
    "uncaught-exception": ("annotation-syntax", "polygon-degenerate", *_BAD_INDEX, *_BAD_NUMBER),
}


@dataclass(frozen=True)
class BadRecord:
    """One faulty annotation, or one line of a label file."""

    rule: str
    message: str
    location: Location
    image: str  # its path, or only its name if the folder is unknown; "" if it has no image

    def __str__(self) -> str:
        return f"{self.location.nearby()}: {self.message}"


@dataclass(frozen=True)
class Result:
    source: str  # the file or folder that was checked
    label_folders: list[str]  # the real paths of the folders whose label files were read
    warnings: list[Finding]  # about the whole dataset
    records: list[BadRecord]  # only the first ones of each rule
    counts: dict[str, int]  # of all the bad records, by rule

    def to_json(self) -> str:
        warnings = [warning.to_dict() for warning in self.warnings]
        return json.dumps(vars(self) | {"warnings": warnings}, default=vars)

    @classmethod
    def from_json(cls, text: bytes) -> "Result":
        values = json.loads(text)
        warnings = list(map(Finding.from_dict, values["warnings"]))
        records = [
            BadRecord(**record | {"location": Location(**record["location"])})
            for record in values["records"]
        ]
        return cls(**values | {"warnings": warnings, "records": records})


def add_to_report(report: Report, results: Sequence[Result], policy: Policy) -> None:
    """Give the run's findings their causes, then add the warnings and the note."""
    records = [record for result in results for record in result.records]
    causes = set()
    for position, finding in enumerate(report.findings):
        if cause := _find_cause(finding, records):
            causes.add(cause)
            report.findings[position] = _with_cause(finding, cause)
    report.findings += warnings_of(results, policy)
    if note := _note(results, causes, policy):
        report.findings.append(note)
    report.summary["annotations"] = [_nearby(result.source) for result in results]


def warnings_of(results: Sequence[Result], policy: Policy) -> list[Finding]:
    warnings = policy.apply(warning for result in results for warning in result.warnings)
    return [replace(w, location=w.location and w.location.nearby()) for w in warnings]


def name_sources(paths: Sequence[str | PurePath]) -> str:
    names = ", ".join(map(_nearby, paths[:_EXAMPLES]))
    return f"{names} and {len(paths) - _EXAMPLES:,} more" if len(paths) > _EXAMPLES else names


def _nearby(path: str | PurePath) -> str:
    return Location(str(path)).nearby().file


def _find_cause(finding: Finding, records: Sequence[BadRecord]) -> BadRecord | None:
    """The record that probably caused a finding of the run.

    It must be in the finding's image, and of a kind that can cause the finding. If the image is
    unknown, it must be the only record that breaks the finding's own rule.
    """
    same_rule = [record for record in records if record.rule == finding.rule]
    images = [_image_key(sample.file) for sample in finding.samples if sample.file]
    if not images:
        return same_rule[0] if len(same_rule) == 1 and finding.samples else None
    related = [record for record in records if record.rule in _CAUSES.get(finding.rule, ())]
    for record in same_rule + related:
        key = _image_key(record.image)
        if key and any(all(a == b for a, b in zip(key, image, strict=False)) for image in images):
            return record
    return None


def _with_cause(finding: Finding, record: BadRecord) -> Finding:
    return replace(
        finding,
        notes=(*finding.notes, f"The likely cause is in the annotations, at {record}."),
        evidence={**finding.evidence, CAUSE: str(record)},
    )


def _note(results: Sequence[Result], causes: set[BadRecord], policy: Policy) -> Finding | None:
    """One note for all the bad records, except the `causes` of other findings."""
    counts = sum((Counter(result.counts) for result in results), Counter[str]())
    counts -= Counter(record.rule for record in causes)
    ranked = {rule: count for rule, count in counts.most_common() if policy.wants(rule)}
    records = [r for result in results for r in result.records if r not in causes]
    by_rule = [[record for record in records if record.rule == rule] for rule in ranked]
    # One example of each rule comes before a second example of any.
    examples = [group[n] for n in range(_EXAMPLES) for group in by_rule if n < len(group)]
    if not examples:
        return None
    first = examples[0]
    source = next(result.source for result in results if first in result.records)
    kinds = ", ".join(f"{count:,} {rule}" for rule, count in ranked.items())
    return Finding(
        first.rule,
        f"the annotations have {counted(sum(ranked.values()), 'fault')} in single records: {kinds}",
        severity="note",
        location=first.location.nearby(),
        notes=tuple(map(str, examples[:_EXAMPLES])),
        why="Your loader may skip these records. No finding of this run was traced to them.",
        help=f"To list them, run `detsan check {_nearby(source)}`.",
        evidence={"records": ranked},
    )


def _image_key(path: str) -> tuple[str, ...]:
    """An image's stem, then its nearest folder that is not just called images or labels."""
    if not path:
        return ()
    folders = [part for part in PurePath(path).parent.parts if part != ".."]
    named = [folder for folder in folders if not _IMAGES_OR_LABELS.fullmatch(folder)]
    return (PurePath(path).stem, *named[-1:])
