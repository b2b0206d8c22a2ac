"""The rule catalogue. `detsan explain RULE` and docs/rules.md are made from it."""

from detsan.errors import DetsanError
from detsan.findings.rules import boxes, images, labels, masks, numerics, operators, setup
from detsan.findings.rules.rule import Rule, Severity
from detsan.findings.wording import suggestion

__all__ = ["GROUPS", "RULES", "Rule", "Severity", "find_rule"]

GROUPS: dict[str, tuple[Rule, ...]] = {
    "Boxes": boxes.RULES,
    "Labels": labels.RULES,
    "Targets and masks": masks.RULES,
    "Images and files": images.RULES,
    "Operators": operators.RULES,
    "Numerics": numerics.RULES,
    "Set-up": setup.RULES,
}

RULES: dict[str, Rule] = {rule.name: rule for group in GROUPS.values() for rule in group}


def find_rule(name: str) -> Rule:
    if name not in RULES:
        raise DetsanError(f"no rule is named {name!r}.{suggestion(name, RULES)}")
    return RULES[name]
