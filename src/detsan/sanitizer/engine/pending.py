"""A finding on its way to the reporter, with what is needed to complete it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from detsan.findings import Finding
from detsan.sanitizer.attribution.result import Attribution
from detsan.sanitizer.recording.stacks import Stack
from detsan.sanitizer.recording.timeline import StepInfo


@dataclass(frozen=True)
class Repro:
    """What reproduces a finding: an operator's arguments, or a contract's images and targets."""

    kind: str  # "operator", "non-finite" or "contract"
    details: dict[str, Any]  # JSON values
    inputs: Any  # a tree of tensors


@dataclass
class PendingFinding:
    finding: Finding
    stack: Stack = field(default_factory=list)
    blame: Callable[[], Attribution] = Attribution  # a function, as it may run the model again
    step_info: StepInfo | None = None  # None for now
    repro: Repro | None = None
    frame: FrameType | None = None  # kept only for the debugger
    is_provisional: bool = False  # repeating the step may show an earlier place
    is_secondary: bool = False  # probably the result of another process's failure
    patience_s: float = 0  # how long an echo waits for its cause to be reported
    time: float = field(default_factory=time.time)
