"""The rule catalogue as a page. `make docs` writes it to docs/rules.md."""

import textwrap

from detsan.findings.rules import GROUPS, Rule

_INTRODUCTION = """\
# Rules

<!-- Made from src/detsan/findings/rules by `make docs`. -->

One defect has one name, whichever command finds it. `detsan explain RULE` prints an entry.

| Severity | Meaning |
|---|---|
| error | Certain to crash, read foreign memory, hang or spoil the weights. It stops a live run |
| warning | Something trains wrongly. It never stops a run |
| note | Worth knowing, and perhaps meant |

Each entry gives the rule's usual severity in a live run. A check that knows more may give another:
`box-degenerate` is an error where the model refuses the box, and a rounding overshoot is a note.
[Settings](settings.md) tells how to select, ignore and regrade rules.
"""


def rule_reference() -> str:
    parts = [_INTRODUCTION]
    for group, rules in GROUPS.items():
        parts += [f"## {group}\n", *map(_entry, rules)]
    return "\n".join(parts)


def _entry(rule: Rule) -> str:
    paragraphs = (f"**{rule.severity.title()}.** {rule.summary} {rule.why}", rule.help)
    text = "\n\n".join(textwrap.fill(p, 100, break_on_hyphens=False) for p in paragraphs)
    return f"### {rule.name}\n\n{text}\n\n```text\n{rule.example}\n```\n"


if __name__ == "__main__":
    print(rule_reference(), end="")
