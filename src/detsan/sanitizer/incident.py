"""A finding on its way to the reporter, with what is needed to complete it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from detsan.findings import Finding
from detsan.sanitizer.attribution.blame import Blame
from detsan.sanitizer.stacks import Stack
from detsan.sanitizer.timeline import Moment


@dataclass(frozen=True)
class Exhibit:
    """What reproduces a finding: an operator's arguments, or a contract's images and targets."""

    kind: str  # "operator", "non-finite" or "contract"
    details: dict[str, Any]  # JSON values
    inputs: Any  # a tree of tensors


@dataclass
class Incident:
    finding: Finding
    stack: Stack = field(default_factory=list)
    blame: Callable[[], Blame] = Blame  # a function, as it may run the model again
    moment: Moment | None = None  # None for now
    exhibit: Exhibit | None = None
    frame: FrameType | None = None  # kept only for the debugger
    is_provisional: bool = False  # repeating the step may show an earlier place
    is_secondary: bool = False  # probably the result of another process's failure
    patience_s: float = 0  # how long an echo waits for its cause to be reported
    time: float = field(default_factory=time.time)
