"""How the loss went, from the values that a training printed."""

import math
import re
from typing import Literal, NamedTuple

from detsan.logs.lines import Line

Trend = Literal["rising", "huge from the start", "lost", "lost in a box term alone"]

_VALUE = r"(?:tensor\(\[?)?(-?(?i:nan|inf)\b|\d{1,40}(?:\.\d{1,40})?(?:e[+-]?\d{1,3})?)"
_WHOLE = "total_ train_ train/ training_ avg_ mean_ epoch_ batch_ running_ total train"
_OF_THE_WHOLE = "|".join(f"(?<=(?i:{prefix}loss))" for prefix in _WHOLE.split())
_OTHER = "best min minimum lowest previous prev val valid validation test"
_OF_NO_OTHER = "".join(f"(?<!(?i:{word} loss))" for word in _OTHER.split())
# It begins with a literal, which is far quicker to search for, and then looks behind.
_AFTER_LOSS = (
    rf"(?=_step|[^_])(?:(?<=(?<![\w/.-])[lL]...)|{_OF_THE_WHOLE}){_OF_NO_OTHER}"
    rf"""(?:_step|es)?['"]? ?[=:]? {{0,4}}{_VALUE}"""
)
_YOLO_ROW = r"^\d{1,6}/\d{1,6} {1,20}[\d.]{1,8}G" + rf" {{1,20}}{_VALUE}" * 3
_STYLES = [
    ("oss", re.compile("oss" + _AFTER_LOSS)),
    ("OSS", re.compile("OSS" + _AFTER_LOSS)),
    ("G ", re.compile(_YOLO_ROW)),
    ("samples/sec", re.compile(rf"samples/sec, \w{{1,40}}={_VALUE}")),  # gluon-cv
]
_TERM = re.compile(rf"""\b(\w{{0,30}}loss\w{{1,30}}|\w{{1,30}}(?:_loss|ion))['"]?[=:] ?{_VALUE}""")
_BOX_TERM = re.compile("box|_loc")
_RCNN_TERM = re.compile("loss_classifier|loss_rpn")

_HUGE = 1_000
_HUGE_FOR_AN_RCNN = 50  # which starts below 10, where a YOLOv3 starts in the hundreds
_LASTING = 2  # mixed precision prints a NaN now and then, and recovers
_MAX_RANKS = 4_096


class Reading(NamedTuple):
    value: float
    line: Line


class Losses:
    def __init__(self) -> None:
        self.steps = 0
        self._ranks_in_step: set[int | None] = set()
        self._first: Reading | None = None
        self._lowest = math.inf
        self._last_finite: Reading | None = None
        self._non_finite: list[Line] = []
        self._first_lost_terms: tuple[list[str], Line] | None = None

    def read(self, line: Line) -> None:
        text = line.text
        loss = _loss_in(text)
        # A bar shows 0 or NaN until the first step ends, and pasted code sets a loss to 0.
        if loss and math.isfinite(loss):
            self._count_step(line.rank)
            self._read_finite(Reading(loss, line))
            self._non_finite.clear()
            self._first_lost_terms = None
            return
        if loss and "?it/s" not in text:
            self._count_step(line.rank)
            if len(self._non_finite) < _LASTING:
                self._non_finite.append(line)
        if not self._first_lost_terms and ("nan" in text or "inf" in text) and "loss" in text:
            self._read_terms(line)

    def _count_step(self, rank: int | None) -> None:
        """Many ranks may each print the same step."""
        if rank in self._ranks_in_step or len(self._ranks_in_step) in (0, _MAX_RANKS):
            self.steps += 1
            self._ranks_in_step.clear()
        self._ranks_in_step.add(rank)

    def _read_finite(self, reading: Reading) -> None:
        self._first = self._first or reading
        self._last_finite = reading
        if reading.value < self._lowest:
            self._lowest = reading.value

    def _read_terms(self, line: Line) -> None:
        """The terms of the first loss that is not finite tell how it went wrong."""
        terms = {name: float(value) for name, value in _TERM.findall(line.text)}
        terms.pop("total_loss", None)
        finite = [value for value in terms.values() if math.isfinite(value)]
        if 0 < len(finite) < len(terms):
            self._first_lost_terms = [n for n in terms if not math.isfinite(terms[n])], line
            if sum(finite) > _HUGE:
                self._read_finite(Reading(sum(finite), line))

    def showing(self, trend: Trend) -> list[Line]:
        """The lines that show the trend, if it holds."""
        if trend == "lost":
            return self._non_finite[:1] if len(self._non_finite) == _LASTING else []
        if trend == "lost in a box term alone":
            if not self._first_lost_terms:
                return []
            names, line = self._first_lost_terms
            return [line] if all(map(_BOX_TERM.search, names)) else []
        first, last = self._first, self._last_finite
        if not first or not last:
            return []
        if trend == "rising":
            has_risen = last.value > max(2 * first.value, 5 * self._lowest)
            return [first.line, last.line] if has_risen else []
        huge = _HUGE_FOR_AN_RCNN if _RCNN_TERM.search(first.line.text) else _HUGE
        has_fallen = self._lowest < first.value / 10
        return [first.line] if first.value > huge and not has_fallen else []


def _loss_in(text: str) -> float | None:
    for words, pattern in _STYLES:
        if words in text and (found := pattern.search(text)):
            return sum(map(float, found.groups()))
    return None
