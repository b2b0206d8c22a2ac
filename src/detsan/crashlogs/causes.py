"""Selecting the causes whose conditions hold for a failure."""

from collections.abc import Sequence
from typing import NamedTuple

from detsan.crashlogs.failure import Failure
from detsan.crashlogs.lines import Line
from detsan.crashlogs.scan import Scan
from detsan.crashlogs.signatures import Cause, contains_any

_LOADING = "__getitem__|fetch.py|in DataLoader worker"
_TRAINED_STEPS = 10  # printed losses: more than the ranks print of their first step


class CauseMatch(NamedTuple):
    cause: Cause
    clues: list[Line]  # the lines that support it


def causes_of(failure: Failure, scan: Scan) -> list[CauseMatch]:
    """The matching causes, one per rule and the most likely first. Empty for an unknown failure."""
    matches: dict[str, CauseMatch] = {}
    for cause in failure.signature.causes if failure.signature else ():
        if (clues := _clues(cause, failure, scan)) is not None:
            matches.setdefault(cause.rule, CauseMatch(cause, clues))
            if cause.is_final:
                break
    return list(matches.values())


def _clues(cause: Cause, failure: Failure, scan: Scan) -> list[Line] | None:
    """The lines that support the cause, or None if one of its conditions fails."""
    if cause.not_in_log in scan.clues or (cause.when and not cause.when(**failure.numbers)):
        return None
    if cause.ranks_differ and not scan.unused.ranks_differ(scan.losses.steps >= _TRAINED_STEPS):
        return None
    clues = []
    if failure.trace or not cause.if_pasted:
        if cause.while_loading and not _last_with(_LOADING, failure.trace):
            return None
        clues = [_last_with(words, (*failure.trace, failure.line)) for words in cause.in_traceback]
    if cause.in_message:
        clues.append(_last_with(cause.in_message, [failure.line]))
    if cause.in_log:
        clues.append([scan.clues[cause.in_log]] if cause.in_log in scan.clues else [])
    if cause.loss:
        clues.append(scan.losses.lines_showing(cause.loss))
    return [line for lines in clues for line in lines] if all(clues) else None


def _last_with(words: str, lines: Sequence[Line]) -> list[Line]:
    return [line for line in lines if contains_any(line.text, words)][-1:]
