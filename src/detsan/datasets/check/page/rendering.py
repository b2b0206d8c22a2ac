"""Renders the page's content to an HTML file."""

import os
from collections import Counter
from pathlib import Path

from detsan.datasets.check.faults import severity_rank
from detsan.datasets.check.page.content import Content
from detsan.findings import Finding, Location, Report
from detsan.pages.charts import size_histogram
from detsan.pages.html import Card, write_template

_MAX_CLASSES = 100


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
        flagged=sorted(content.cards, key=_card_order),
        findings=report.findings,
        coverage=coverage,
        rules=_rules(report.findings),
        classes=classes[:_MAX_CLASSES],
        classes_left_out=len(classes[_MAX_CLASSES:]),
        sizes=size_histogram(content.sides_px),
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
