"""A broken rule, with the rows that broke it and what training does about them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from detsan.datasets import Dataset
from detsan.findings import Finding, Severity
from detsan.targets import Defect

# Up to this many repeats of a rule are told one by one; more have one cause, and are one finding.
_MOST_APART = 10
_MOST_PLACES = 100
_ONE_CAUSE = ("box-format", "box-units", "mask-merged")
_SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")


@dataclass(frozen=True)
class Fault:
    defect: Defect
    table: Literal["images", "objects"]  # whose rows the defect holds
    left_out: bool = True

    def findings(self, dataset: Dataset) -> Iterator[Finding]:
        rows = self.defect.rows
        if len(rows) <= _MOST_APART:
            yield from (self._finding(dataset, row) for row in rows)
            return
        images = rows if self.table == "images" else np.unique(dataset.objects.image[rows])
        first = [self._finding(dataset, row) for row in rows[:_MOST_PLACES]]
        yield replace(_merge(first), count=len(rows), samples=tuple(map(dataset.sample, images)))

    def _finding(self, dataset: Dataset, row: int) -> Finding:
        if self.table == "images":
            location, sample = dataset.locate_image(row), dataset.sample(row)
        else:
            location, sample = (
                dataset.locate_object(row),
                dataset.sample(dataset.objects.image[row]),
            )
        return self.defect.finding(row, location=location, samples=(sample,))


def condense(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Join the repeats that have one cause, and put errors first."""
    groups = defaultdict(list)
    for finding in findings:
        groups[finding.severity, finding.rule, finding.help].append(finding)
    condensed: list[Finding] = []
    for (severity, rule, _), group in groups.items():
        apart = severity != "note" and rule not in _ONE_CAUSE and len(group) <= _MOST_APART
        condensed += group if apart or len(group) == 1 else [_merge(group)]
    return tuple(sorted(condensed, key=lambda finding: _SEVERITIES.index(finding.severity)))


def _merge(group: list[Finding]) -> Finding:
    """The first finding, with the count, the samples and the first places of them all."""
    places = [
        place
        for finding in group[:_MOST_PLACES]
        for place in finding.evidence.get("places", [str(finding.location or finding.samples[0])])
    ]
    return replace(
        group[0],
        count=sum(finding.count for finding in group),
        samples=tuple(dict.fromkeys(sample for finding in group for sample in finding.samples)),
        evidence={"places": places[:_MOST_PLACES]},
    )
