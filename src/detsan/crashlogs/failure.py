"""One error message in a log, with its traceback and what happened after it."""

import re
from dataclasses import dataclass
from functools import cached_property

from detsan.crashlogs import tracebacks
from detsan.crashlogs.lines import Line
from detsan.crashlogs.signatures import Role, Signature
from detsan.findings import Location

_KERNEL_ASSERT = re.compile(r"Assertion |` failed\.")


@dataclass
class Failure:
    line: Line
    signature: Signature | None
    numbers: dict[str, float]
    trace: tuple[Line, ...] = ()
    is_raised: bool = False  # an exception's own line, and not any line with the same words
    is_before_training: bool = False
    steps_after: int = 0  # losses that the same log printed later
    raised_next: "Failure | None" = None  # the following exception of a chain

    @cached_property
    def stack(self) -> tuple[Location, ...]:
        return tracebacks.stack_of(self.trace)

    @property
    def role(self) -> Role:
        if not self.signature or (self.signature.role is Role.WARNING and self.trace):
            return Role.CAUSE
        return self.signature.role

    @property
    def is_mention(self) -> bool:
        """Whether it may be only advice, a setting or a handled error with a crash's words."""
        if not self.signature:
            return not self.trace
        return not (self.is_raised or self.signature.is_printed)

    @property
    def is_kernel_assert(self) -> bool:
        return (
            not self.is_raised
            and not self.is_mention
            and bool(_KERNEL_ASSERT.search(self.line.text))
        )

    @property
    def survived(self) -> bool:
        """Whether training continued after it, going by the losses printed later."""
        if self.is_mention:
            return self.steps_after >= (3 if "Error: " in self.line.text else 1)
        # Buffered output can put a few losses after the error that ended them.
        may_be_caught = self.is_before_training or not tracebacks.starts_at_entry_point(self.stack)
        return self.steps_after >= (3 if self.is_raised and may_be_caught else 10)
