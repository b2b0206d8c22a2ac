"""What the catalogue holds for each rule."""

from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning", "note"]


@dataclass(frozen=True)
class Rule:
    """A named defect. Names are public: never rename or reuse one."""

    name: str
    severity: Severity  # the usual one in a live run; a check that knows more may give another
    summary: str
    why: str
    help: str
    example: str
