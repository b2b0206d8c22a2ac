"""What a known message is made of."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from detsan.logs.losses import Trend

_HOLE = re.compile(r"(\{\w*\}|\.\.\.)")
_NUMBER = r"-?\d{1,40}(?:\.\d{1,40})?(?:e[+-]?\d{1,3})?"


class Role(Enum):
    CAUSE = auto()
    LATE = auto()  # an asynchronous error, which surfaces at some later line
    ECHO = auto()  # the result of another failure, and worth telling only if that one is absent
    WARNING = auto()  # ends no run
    NOISE = auto()


@dataclass(frozen=True)
class Cause:
    """One reading of a message. It is offered only where all of its conditions hold."""

    rule: str
    message: str
    given: tuple[str, ...] = ()  # each must be in the traceback; "a|b" takes either
    when: Callable[..., bool] | None = None  # takes the message's named numbers
    loss: Trend | None = None
    settles: bool = False  # leaves no room for the causes after it
    in_files: bool = False  # `detsan check` could show it
    help: str = ""


class Wording:
    """A message's words, in which `{}` or `{name}` is a number and `...` is a short gap.

    Every hole is bounded, so no log can make a match backtrack for long.
    """

    def __init__(self, template: str) -> None:
        parts = _HOLE.split(template)
        self.template = template
        self.longest_literal = max(parts[::2], key=len)
        self._pattern = re.compile("".join(map(_as_pattern, parts)))

    def numbers_in(self, text: str) -> dict[str, float] | None:
        found = self._pattern.search(text)
        return {name: float(n) for name, n in found.groupdict().items()} if found else None


class Signature:
    """The wordings of one failure, and its causes with the likeliest first."""

    def __init__(
        self, wordings: list[str], *causes: Cause, role: Role = Role.CAUSE, is_native: bool = False
    ) -> None:
        self.wordings = [Wording(template) for template in wordings]
        self.causes = causes
        self.role = role
        self.is_native = is_native  # printed outside Python, so perhaps amid a traceback


def _as_pattern(part: str) -> str:
    if part == "...":
        return ".{0,160}?"
    if _HOLE.fullmatch(part):
        return f"(?P<{part[1:-1]}>{_NUMBER})" if part != "{}" else _NUMBER
    return re.escape(part)
