"""Which rules are reported, and with what severity."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import get_args

from detsan.errors import DetsanError
from detsan.findings.finding import Finding
from detsan.findings.rules import RULES, Severity
from detsan.findings.wording import require_choice, suggestion


@dataclass(frozen=True)
class Policy:
    """Filters findings and overrides their severity.

    A selector is a rule name or its first words: `box` means every `box-...` rule.
    If `select` and `ignore` both match a rule, the longer selector wins, and `ignore` on a tie.
    """

    select: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    severity: Mapping[str, Severity] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for selector in (*self.select, *self.ignore, *self.severity):
            if not any(matches(selector, rule) for rule in RULES):
                raise DetsanError(f"no rule is named {selector!r}.{suggestion(selector, RULES)}")
        for selector, severity in self.severity.items():
            require_choice(f"the severity of {selector}", severity, get_args(Severity))

    def wants(self, rule: str) -> bool:
        selected, ignored = _longest(self.select, rule), _longest(self.ignore, rule)
        if self.select and not selected:
            return False
        return not ignored or len(selected) > len(ignored)

    def apply(self, findings: Iterable[Finding]) -> list[Finding]:
        """Return the selected findings, with the user's severity overrides applied."""
        return [self._with_severity(finding) for finding in findings if self.wants(finding.rule)]

    def _with_severity(self, finding: Finding) -> Finding:
        selector = _longest(self.severity, finding.rule)
        return replace(finding, severity=self.severity[selector]) if selector else finding


def matches(selector: str, rule: str) -> bool:
    return rule == selector or rule.startswith(selector.rstrip("-") + "-")


def _longest(selectors: Iterable[str], rule: str) -> str:
    return max((s for s in selectors if matches(s, rule)), key=len, default="")
