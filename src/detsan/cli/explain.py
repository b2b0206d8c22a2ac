"""`detsan explain`."""

import sys
from typing import Annotated

import typer

from detsan.findings import find_rule
from detsan.findings.rules import GROUPS
from detsan.findings.terminal import Terminal


def explain(
    rule: Annotated[
        str | None, typer.Argument(metavar="[RULE]", help="Leave it out to list every rule.")
    ] = None,
) -> None:
    """Describe a rule: the defect, why it matters and how to mend it."""
    if rule:
        Terminal(sys.stdout).rule(find_rule(rule))
        return
    for group, rules in GROUPS.items():
        print(group)
        for listed in rules:
            print(f"  {listed.name:<26}{listed.summary}")
