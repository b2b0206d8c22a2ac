"""The declaration of one rule."""

from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning", "note"]


@dataclass(frozen=True)
class Rule:
    """A named defect, with the text that its findings and `detsan explain` show.

    Names are public: never rename or reuse one.
    """

    name: str
    severity: Severity  # the usual one in a live run; a check that knows more may give another
    summary: str
    why: str
    help: str
    example: str = ""
    # `detsan train` leaves out the objects or images that break the rule.
    drops_data: bool = False
    # Boxes of a fair size that lie inside their image and fit their mask never break the rule.
    fast_path_may_skip: bool = False
