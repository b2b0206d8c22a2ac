"""Telling parameters that no rank uses from ranks that use different ones, in DDP's messages."""

import re

from detsan.crashlogs.lines import Line

PHRASE = "which did not receive grad for rank"
_LISTED = re.compile(rf"{PHRASE} (\d{{1,6}}): (.*)")
_MAX_RANKS = 1024


def listed_in(text: str) -> tuple[int, list[str]] | None:
    """The rank, and the indices or the names of its parameters that got no gradient."""
    found = _LISTED.search(text)
    return (int(found[1]), re.findall(r"\w[\w.]*", found[2])) if found else None


class UnusedParameters:
    def __init__(self) -> None:
        self._by_rank: dict[int, set[str]] = {}

    def read(self, line: Line) -> None:
        listed = listed_in(line.text) if PHRASE in line.text else None
        if listed and len(self._by_rank) < _MAX_RANKS:
            self._by_rank.setdefault(listed[0], set()).update(listed[1])

    def ranks_differ(self, has_trained: bool) -> bool:
        """With fewer than two lists, a run that `has_trained` must have used them before."""
        if len(self._by_rank) < 2:
            return has_trained
        return not set.intersection(*self._by_rank.values())
