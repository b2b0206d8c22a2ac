"""How the loss went, from the values that a training printed."""

import math
import re
from dataclasses import dataclass
from typing import Literal

from detsan.logs.lines import Line

Trend = Literal["rising", "huge from the start"]

_TOTAL = re.compile(
    r"""(?<![\w/.-])(?<!best\ )(?<!val\ )(?:total_|train[_/])?loss(?:_step)?['"]?\ ?[=:]?\ {0,4}
        (?:tensor\()?(nan\b|inf\b|\d{1,40}(?:\.\d{1,40})?(?:e[+-]?\d{1,3})?)""",
    re.IGNORECASE | re.VERBOSE,
)
_HUGE = 1_000
_RISE = 10
_LASTING = 3  # mixed precision prints a NaN now and then, and recovers


@dataclass(frozen=True)
class Reading:
    value: float
    line: Line


class Losses:
    def __init__(self) -> None:
        self.first: Reading | None = None
        self.last_finite: Reading | None = None
        self._non_finite: list[Line] = []

    def read(self, line: Line) -> bool:
        """Take in a line, and say whether it gave a loss."""
        found = ("oss" in line.text or "OSS" in line.text) and _TOTAL.search(line.text)
        if not found:
            return False
        reading = Reading(float(found[1]), line)
        if math.isfinite(reading.value):
            self.last_finite = reading
            self._non_finite.clear()
            if not self.first and reading.value:  # a bar shows 0 until the first step ends
                self.first = reading
        elif len(self._non_finite) < _LASTING:
            self._non_finite.append(line)
        return True

    @property
    def lost_since(self) -> Line | None:
        """Where the loss stopped being a number for good."""
        return self._non_finite[0] if len(self._non_finite) == _LASTING else None

    def showing(self, trend: Trend) -> list[Line]:
        """The lines that show the trend, if it holds."""
        if not self.first or not self.last_finite:
            return []
        if trend == "rising":
            has_risen = self.last_finite.value > _RISE * self.first.value
            return [self.first.line, self.last_finite.line] if has_risen else []
        return [self.first.line] if self.first.value > _HUGE else []
