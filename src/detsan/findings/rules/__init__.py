"""The rule registry: detsan's own rules, and those that other packages add."""

from collections.abc import Iterator, Mapping
from functools import cache

from detsan.errors import DetsanError
from detsan.findings.rules import (
    boxes,
    data,
    evaluation,
    images,
    keypoints,
    labels,
    learning,
    masks,
    numerics,
    operators,
    setup,
    yolo,
)
from detsan.findings.rules.rule import Rule, Severity
from detsan.findings.wording import suggestion
from detsan.plugins import load_plugins

__all__ = ["GROUPS", "RULES", "Rule", "Severity", "find_rule"]

GROUPS: dict[str, tuple[Rule, ...]] = {
    "Boxes": boxes.RULES,
    "Labels": labels.RULES,
    "Targets and masks": masks.RULES,
    "Keypoints": keypoints.RULES,
    "Images and files": images.RULES,
    "YOLO datasets": yolo.RULES,
    "Operators": operators.RULES,
    "Numerics": numerics.RULES,
    "Learning": learning.RULES,
    "Data loading": data.RULES,
    "Evaluation": evaluation.RULES,
    "Set-up": setup.RULES,
}

_OWN = {rule.name: rule for group in GROUPS.values() for rule in group}


class _Registry(Mapping[str, Rule]):
    """Rules by name. Finding plugins is slow, so they load only once our own rules run out."""

    def __getitem__(self, name: str) -> Rule:
        return _OWN.get(name) or _added()[name]

    def __iter__(self) -> Iterator[str]:
        yield from _OWN
        yield from _added()

    def __len__(self) -> int:
        return len(_OWN) + len(_added())


RULES: Mapping[str, Rule] = _Registry()


def find_rule(name: str) -> Rule:
    if name not in RULES:
        raise DetsanError(f"no rule is named {name!r}.{suggestion(name, RULES)}")
    return RULES[name]


@cache
def _added() -> dict[str, Rule]:
    return {rule.name: rule for rule in load_plugins("rules") if rule.name not in _OWN}
