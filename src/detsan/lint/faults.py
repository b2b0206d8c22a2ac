"""A broken rule, with the rows that broke it and what training does about them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

import numpy as np

from detsan.datasets import Dataset
from detsan.findings import Finding, Sample, Severity
from detsan.targets import Defect
from detsan.targets.objects import Flags, Integers

Table = Literal["images", "objects"]
Purpose = Literal["any", "boxes", "masks"]  # any tool's use of a dataset, or our own training

# Up to this many repeats of a rule are reported one by one. More are joined into one finding.
_MAX_APART = 10
_MAX_PLACES = 100
_ONE_CAUSE = ("box-format", "box-units", "mask-merged")
_PARTICULARS = re.compile(r"""'.*?'|".*?"|\S*[\d.]\S*""")  # what varies in messages of one kind


@dataclass(frozen=True)
class Fault:
    defect: Defect
    table: Table  # whose rows the defect holds
    left_out: bool = True  # whether training does without those rows
    one_cause: bool = False  # whether even a few rows are one finding
    twins: Mapping[int, int] = field(default_factory=dict)  # a second image, to name with a row

    def images(self, dataset: Dataset, rows: Integers | None = None) -> Integers:
        """The image of each of its rows, or of these among them."""
        rows = self.defect.rows if rows is None else rows
        return rows if self.table == "images" else dataset.objects.image[rows]

    def findings(self, dataset: Dataset) -> Iterator[Finding]:
        rows = self.defect.rows
        if len(rows) <= (1 if self.one_cause else _MAX_APART):
            yield from (self.finding(dataset, row) for row in rows)
            return
        first = [self.finding(dataset, row) for row in rows[:_MAX_PLACES]]
        yield replace(_merge(first), count=len(rows), samples=self._samples(dataset, rows))

    def finding(self, dataset: Dataset, row: int) -> Finding:
        locate = dataset.locate_image if self.table == "images" else dataset.locate_object
        samples = self._samples(dataset, np.array([row]))
        return self.defect.finding(row, location=locate(row), samples=samples)

    def _samples(self, dataset: Dataset, rows: Integers) -> tuple[Sample, ...]:
        images = self.images(dataset, rows).tolist()
        twins = [self.twins[image] for image in images] if self.twins else []
        return tuple(map(dataset.sample, dict.fromkeys(images + twins)))


def kept_rows(faults: Iterable[Fault], table: Table, count: int) -> Flags:
    """The rows of a table that no fault leaves out."""
    kept = np.ones(count, bool)
    for fault in faults:
        if fault.table == table and fault.left_out:
            kept[fault.defect.rows] = False
    return kept


def condense(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Join the repeats that have one cause, and put errors first."""
    groups = defaultdict(list)
    for finding in findings:
        key = finding.severity, finding.rule, finding.help, finding.why, _kind(finding)
        groups[key].append(finding)
    condensed: list[Finding] = []
    for (severity, rule, *_), group in groups.items():
        apart = severity != "note" and rule not in _ONE_CAUSE and len(group) <= _MAX_APART
        condensed += group if apart or len(group) == 1 else [_merge(group)]
    return tuple(sorted(condensed, key=severity_rank))


def severity_rank(finding: Finding) -> int:
    """A key that sorts errors first, and notes last."""
    return get_args(Severity).index(finding.severity)


def _kind(finding: Finding) -> str:
    """What tells two causes of one rule apart."""
    if finding.rule == "class-missing-from-split":  # each is about another pair of splits
        return finding.message
    # A thousand decimal commas must not hide one row that is cut short.
    return _PARTICULARS.sub("", finding.message) if finding.rule == "annotation-syntax" else ""


def _merge(group: list[Finding]) -> Finding:
    """The first finding, with the count, the samples and the first places of them all."""
    places = [
        place
        for finding in group[:_MAX_PLACES]
        for place in finding.evidence.get("places", [str(finding.location or finding.samples[0])])
    ]
    return replace(
        group[0],
        count=sum(finding.count for finding in group),
        samples=tuple(dict.fromkeys(sample for finding in group for sample in finding.samples)),
        evidence={"places": places[:_MAX_PLACES]},
    )
