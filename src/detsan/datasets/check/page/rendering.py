"""Renders the page's content to an HTML file."""

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from detsan.datasets.check.faults import severity_rank
from detsan.datasets.check.page.content import Card, Content
from detsan.detection.targets.objects import Floats
from detsan.findings import Finding, Location, Report
from detsan.pages.html import write_template

_MAX_CLASSES = 100


@dataclass(frozen=True)
class _Bin:
    label: str
    count: int
    share: float  # of the tallest


def write_page(path: Path, report: Report, content: Content, coverage: str, root: Path) -> None:
    def place(location: Location | None) -> str:
        return str(location or "").removeprefix(os.path.join(root, ""))

    classes = sorted(content.class_counts.items(), key=lambda item: -sum(item[1].values()))
    write_template(
        path,
        "datasets/check/page/page.html",
        title=content.title,
        place=place,
        content=content,
        cards=sorted(content.cards, key=_card_order),
        findings=report.findings,
        coverage=coverage,
        rules=_rules(report.findings),
        classes=classes[:_MAX_CLASSES],
        classes_left_out=len(classes[_MAX_CLASSES:]),
        largest_class=max([1, *(sum(counts.values()) for _, counts in classes)]),
        splits=list(dict.fromkeys(split for _, counts in classes for split in counts)),
        sizes=_histogram(content.sides_px),
    )


def _card_order(card: Card) -> tuple[int, str]:
    return min(map(severity_rank, card.findings), default=0), card.name


def _rules(findings: list[Finding]) -> list[tuple[str, str, int]]:
    """Return each rule with its highest severity and its count, in the report's order."""
    counts: Counter[str] = Counter()
    for finding in findings:
        counts[finding.rule] += finding.count
    highest = {finding.rule: finding.severity for finding in reversed(findings)}
    return [(rule, highest[rule], count) for rule, count in counts.items()]


def _histogram(sides_px: Floats) -> list[_Bin]:
    """Count sizes on a log scale, with two bins per doubling."""
    if not len(sides_px):
        return []
    steps = np.floor(2 * np.log2(sides_px)).clip(-2, 28).astype(int)
    first = steps.min() // 2 * 2
    counts = np.bincount(steps - first).tolist()
    edges = 2 ** ((first + np.arange(len(counts))) / 2)
    return [
        _Bin(f"{edge:.0f}" if edge >= 1 else "<1", count, count / max(counts))
        for edge, count in zip(edges, counts, strict=True)
    ]
