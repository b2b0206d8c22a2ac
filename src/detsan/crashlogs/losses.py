"""Following the training loss through the values that a log prints."""

import math
import re
from functools import cache
from typing import Literal, NamedTuple

from detsan.crashlogs.lines import LogLine
from detsan.divergence import LossTrend

Trend = Literal["rising", "huge from the start", "non-finite", "non-finite in box terms only"]

_VALUE = r"(?:tensor\(\[?)?(-?(?i:nan|inf)\b|\d{1,40}(?:\.\d{1,40})?(?:e[+-]?\d{1,3})?)"
_TOTAL_PREFIXES = "total_ train_ train/ training_ avg_ mean_ epoch_ batch_ running_ total train"
_IS_TOTAL = "|".join(f"(?<=(?i:{prefix}loss))" for prefix in _TOTAL_PREFIXES.split())
_OTHER_PREFIXES = "best min minimum lowest previous prev val valid validation test"
_IS_NOT_OTHER = "".join(f"(?<!(?i:{word} loss))" for word in _OTHER_PREFIXES.split())
# The patterns start with the literal "oss", which is much faster to search for, and look behind.
_AFTER_LOSS = (
    rf"(?=_step|[^_])(?:(?<=(?<![\w/.-])[lL]...)|{_IS_TOTAL}){_IS_NOT_OTHER}"
    rf"""(?:_step|es)?['"]? ?[=:]? {{0,4}}{_VALUE}"""
)
_YOLO_ROW = r"^\d{1,6}/\d{1,6} {1,20}[\d.]{1,8}G" + rf" {{1,20}}{_VALUE}" * 3
_STYLES = [
    ("oss", "oss" + _AFTER_LOSS),
    ("OSS", "OSS" + _AFTER_LOSS),
    ("G ", _YOLO_ROW),
    ("samples/sec", rf"samples/sec, \w{{1,40}}={_VALUE}"),  # gluon-cv
]
_TERM = rf"""\b(\w{{0,30}}loss\w{{1,30}}|\w{{1,30}}(?:_loss|ion))['"]?[=:] ?{_VALUE}"""
_BOX_TERM = re.compile("box|_loc")
_RCNN_TERM = re.compile("loss_classifier|loss_rpn")

_HUGE = 1_000
_HUGE_FOR_AN_RCNN = 50  # an R-CNN's loss starts below 10, but YOLOv3's starts in the hundreds
_MIN_NON_FINITE = 2  # mixed precision prints a single NaN at times, and recovers
_MAX_RANKS = 4_096

_compiled = cache(re.compile)  # on first use, since every watched process imports this module


class _PrintedLoss(NamedTuple):
    value: float
    line: LogLine


class Losses:
    """Counts the printed steps, and keeps the lines that show how the loss changed."""

    def __init__(self) -> None:
        self.steps = 0
        self._ranks_in_step: set[int | None] = set()
        self._first: _PrintedLoss | None = None
        self._lowest = math.inf
        self._trend = LossTrend()  # of the finite losses: how the loss moved before any NaN
        self._last_finite: _PrintedLoss | None = None
        self._non_finite: list[LogLine] = []
        self._non_finite_terms: tuple[list[str], LogLine] | None = None

    def read(self, line: LogLine) -> None:
        text = line.text
        loss = _loss_in(text)
        # A bar shows 0 or NaN until the first step ends, and pasted code sets a loss to 0.
        if loss and math.isfinite(loss):
            self._count_step(line.rank)
            self._read_finite(_PrintedLoss(loss, line))
            self._non_finite.clear()
            self._non_finite_terms = None
            return
        if loss and "?it/s" not in text:
            self._count_step(line.rank)
            if len(self._non_finite) < _MIN_NON_FINITE:
                self._non_finite.append(line)
        if not self._non_finite_terms and ("nan" in text or "inf" in text) and "loss" in text:
            self._read_terms(line)

    def _count_step(self, rank: int | None) -> None:
        """Count a step once, even if many ranks print it."""
        if rank in self._ranks_in_step or len(self._ranks_in_step) in (0, _MAX_RANKS):
            self.steps += 1
            self._ranks_in_step.clear()
        self._ranks_in_step.add(rank)

    def _read_finite(self, reading: _PrintedLoss) -> None:
        self._first = self._first or reading
        self._last_finite = reading
        self._trend.add(reading.value)
        if reading.value < self._lowest:
            self._lowest = reading.value

    def _read_terms(self, line: LogLine) -> None:
        """Record which terms of the loss were the first to be NaN or infinite."""
        terms = {name: float(value) for name, value in _compiled(_TERM).findall(line.text)}
        terms.pop("total_loss", None)
        finite = [value for value in terms.values() if math.isfinite(value)]
        if 0 < len(finite) < len(terms):
            self._non_finite_terms = [n for n in terms if not math.isfinite(terms[n])], line
            if sum(finite) > _HUGE:
                self._read_finite(_PrintedLoss(sum(finite), line))

    def lines_showing(self, trend: Trend) -> list[LogLine]:
        """The lines that show the trend, if it holds."""
        if trend == "non-finite":
            return self._non_finite[:1] if len(self._non_finite) == _MIN_NON_FINITE else []
        if trend == "non-finite in box terms only":
            if not self._non_finite_terms:
                return []
            names, line = self._non_finite_terms
            return [line] if all(map(_BOX_TERM.search, names)) else []
        first, last = self._first, self._last_finite
        if not first or not last:
            return []
        if trend == "rising":
            return [first.line, last.line] if self._trend.is_rising else []
        huge = _HUGE_FOR_AN_RCNN if _RCNN_TERM.search(first.line.text) else _HUGE
        has_fallen = self._lowest < first.value / 10
        return [first.line] if first.value > huge and not has_fallen else []


def _loss_in(text: str) -> float | None:
    for words, pattern in _STYLES:
        if words in text and (found := _compiled(pattern).search(text)):
            return sum(map(float, found.groups()))
    return None
