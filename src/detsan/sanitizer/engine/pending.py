"""A finding on its way to the reporter, with what is needed to complete it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

from torch import Tensor

from detsan.findings import Finding
from detsan.sanitizer.attribution.finder import Attribution
from detsan.sanitizer.recording.stacks import Stack
from detsan.sanitizer.recording.timeline import StepInfo


@dataclass(frozen=True)
class Repro:
    """What reproduces a finding: an operator's arguments, or a contract's images and targets."""

    kind: str  # "operator", "non-finite" or "contract"
    details: dict[str, Any]  # JSON values
    inputs: Any  # a tree of tensors


@dataclass(frozen=True)
class BadIndex:
    """An index that runs past an axis."""

    values: Tensor  # all of the index, the valid entries too
    size: int


@dataclass
class PendingFinding:
    finding: Finding
    stack: Stack = field(default_factory=list)
    attribute: Callable[[], Attribution] = Attribution  # a function, as it may run the model again
    step_info: StepInfo | None = None  # None for the current step
    repro: Repro | None = None
    frame: FrameType | None = None  # kept only for the debugger
    # For `find_cause`: the value that an operator refused, where it may have been made elsewhere.
    bad_index: BadIndex | None = None
    may_be_nan: bool = False
    is_provisional: bool = False  # repeating the step may show an earlier place
    is_secondary: bool = False  # probably the result of another process's failure
    patience_s: float = 0  # how long a secondary finding waits for its cause to be reported
    time: float = field(default_factory=time.time)

    def changed(self, note: str | None = None, **fields: Any) -> "PendingFinding":
        """A copy whose finding has these fields, and one more note."""
        notes = (*self.finding.notes, *filter(None, [note]))
        return replace(self, finding=replace(self.finding, notes=notes, **fields))

    def pinned(self, now: StepInfo) -> "PendingFinding":
        """A copy with its samples and its step fixed, to be reported after later batches."""
        attribution = self.attribute()
        return replace(self, attribute=lambda: attribution, step_info=attribution.step_info or now)
