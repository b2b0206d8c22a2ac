"""The parts of a traceback, as Python and notebooks print them and as forums mangle them."""

import re
from collections.abc import Iterable

from detsan.findings import Location
from detsan.logs.lines import Line

START = "Traceback (most recent call last)"
CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
AT_SHUTDOWN = ("Exception ignored in", "Exception ignored while", "Error in atexit")

_LONGEST_FRAME = 1_000
_QUOTE = '["\u201c\u201d]'
_FRAMES = [
    re.compile(rf"File {_QUOTE}(.{{1,400}}?){_QUOTE}, line (\d{{1,7}})(?:, in ?(\S{{1,200}})?)?"),
    re.compile(r"^File (.{1,400}?\.py):(\d{1,7})(?:, in ([^\s(]{1,200}))?"),
    re.compile(r"(Cell In ?\[\d{1,7}\]), line (\d{1,7})(?:, in ([^\s(]{1,200}))?"),
]
_EXCEPTION = re.compile(r"[\w.]{0,200}(?:Error|Exception|Interrupt|StopIteration)(?::|$)")
_ODD_EXCEPTION = re.compile(r"(?:\w{1,60}\.){0,9}[A-Z][a-z]{1,40}[A-Z]\w{1,60}: ")
_AFTER_PREFIX = re.compile(r"[\s\]](?<!except )(?<!# )[\w.]{1,100}(?:Error|Exception): \S")
_LIBRARY = re.compile(r"(?:site|dist)-packages|[/\\]lib[/\\]python|^<frozen |^<string>", re.I)


def frame_in(text: str) -> Location | None:
    if "File " not in text and "Cell " not in text:
        return None
    for pattern in _FRAMES:
        if found := pattern.search(text, endpos=_LONGEST_FRAME):
            return Location(found[1], int(found[2]), found[3])
    return None


def is_exception(text: str, in_traceback: bool) -> bool:
    """Only in a traceback may it have an unusual name, or follow a logger's prefix."""
    if _EXCEPTION.match(text):
        return True
    return in_traceback and bool(_ODD_EXCEPTION.match(text) or _AFTER_PREFIX.search(text))


def stack_of(trace: Iterable[Line]) -> tuple[Location, ...]:
    return tuple(filter(None, (frame_in(line.text) for line in trace)))


def own_frames(stack: Iterable[Location]) -> list[Location]:
    return [frame for frame in stack if not _LIBRARY.search(frame.file)]
