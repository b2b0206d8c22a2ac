"""The rule reference as Markdown. `make docs` writes it to docs/rules.md."""

import textwrap

from detsan.findings.rules import GROUPS, Rule

_INTRODUCTION = """\
# What does this finding mean?

<!-- Generated from src/detsan/findings/rules by `make docs`. -->

One defect has one name, whichever command finds it. `detsan explain RULE` prints an entry.

| Severity | Meaning |
|---|---|
| error | Certain to crash, read invalid memory, hang or corrupt the weights. It stops a live run |
| warning | The model trains incorrectly. It never stops a run |
| note | Worth knowing, and possibly intended |

Each entry gives the rule's usual severity in a live run. A check that knows more may give another:
`box-degenerate` is an error if the model rejects the box, and a box that is outside the image only
by rounding is a note. [Settings](settings.md) explains how to select rules, ignore them, and change
their severity.
"""


def rule_reference() -> str:
    parts = [_INTRODUCTION]
    for group, rules in GROUPS.items():
        parts += [f"## {group}\n", *map(_entry, rules)]
    return "\n".join(parts)


def _entry(rule: Rule) -> str:
    paragraphs = (f"**{rule.severity.title()}.** {rule.summary} {rule.why}", rule.help)
    text = "\n\n".join(textwrap.fill(p, 100, break_on_hyphens=False) for p in paragraphs)
    example = f"\n```text\n{rule.example}\n```\n" if rule.example else ""
    return f"### {rule.name}\n\n{text}\n{example}"


if __name__ == "__main__":
    print(rule_reference(), end="")
