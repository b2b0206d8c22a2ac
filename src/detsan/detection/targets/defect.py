"""What a target rule returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from detsan.detection.targets.objects import Integers
from detsan.findings import RULES, Certainty, Finding, Severity


@dataclass(frozen=True)
class Defect:
    """A rule and the rows that break it. Depending on the rule, rows are objects or images."""

    rule: str
    rows: Integers
    describe: Callable[[int], str]  # the message for one row; lazy, as there may be a million
    severity: Severity | None = None  # in a live run; None means the rule's default
    certainty: Certainty = "proven"
    why: str = ""
    help: str = ""

    def finding(self, row: int, **fields: Any) -> Finding:
        """The finding for one row. The caller adds the place and the sample."""
        own: dict[str, Any] = {
            "severity": self.severity or RULES[self.rule].severity,
            "certainty": self.certainty,
            "why": self.why,
            "help": self.help,
        }
        return Finding(self.rule, self.describe(row), **(own | fields))
