"""Telling a sweep from a single job, before its first trial has ended.

Every sweep is a loop that builds an optimizer, trains with it, and comes back to build another.
The loop may be the script's or a library's, and its bytecode shows the way back.
"""

import dis
from bisect import bisect_right
from functools import lru_cache
from pathlib import PurePath
from types import CodeType

from detsan.findings import Location
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.runtime.ownership import owner_of

# These loop over tests, cells or commands, and run the user's program once.
_RUNNERS = {"_pytest", "unittest", "IPython", "marimo", "fire", "bdb.py"}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_NEVER_FALL_THROUGH = {
    *("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"),
    *("JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"),
}


def loop_between(built: stacks.Stack, used: stacks.Stack) -> Location | None:
    """The line, inside a loop, that leads back from the use of an optimizer to its building."""
    shared = []  # the frames that ran both, outermost first
    for (code, start), (other, now) in zip(reversed(built), reversed(used), strict=False):
        if code is not other:
            break
        shared.append((code, now, start))
        if now != start:
            break
    for depth, (code, now, start) in reversed(list(enumerate(shared, 1))):
        if is_runner(code.co_filename):
            break
        if _leads_to(code, now, start):
            return stacks.place_of(built[-depth:]) or stacks.resolve(built[-depth:])[-1]
    return None


class TrialCounter:
    """Numbers the jobs of one loop from 0, in all threads."""

    def __init__(self) -> None:
        self._latest: stacks.Stack = []
        self._number = 0

    def number(self, built: stacks.Stack) -> int:
        """The number of the job whose first optimizer is built here."""
        self._number = self._number + 1 if loop_between(self._latest, built) else 0
        self._latest = built
        return self._number


def is_runner(file: str) -> bool:
    return owner_of(file) != "user" and not _RUNNERS.isdisjoint(PurePath(file).parts[-3:])


@lru_cache(maxsize=256)
def _leads_to(code: CodeType, source: int, goal: int) -> bool:
    """Whether the instruction at offset `goal` can run after the one at `source`."""
    following = _successors(code)
    offsets = list(following)
    # A frame's offset may lie in the cache that follows its instruction.
    source, goal = (offsets[bisect_right(offsets, each) - 1] for each in (source, goal))
    reached, frontier = set[int](), following[source]
    while frontier:
        reached |= frontier
        frontier = {after for offset in frontier for after in following[offset]} - reached
    return goal in reached


def _successors(code: CodeType) -> dict[int, set[int]]:
    bytecode = dis.Bytecode(code)
    instructions = list(bytecode)
    handlers = getattr(bytecode, "exception_entries", ())  # Python 3.10 has jumps in their place
    following = {}
    for this, after in zip(instructions, [*instructions[1:], None], strict=True):
        targets = {each.target for each in handlers if each.start <= this.offset < each.end}
        if this.opcode in _JUMPS:
            targets.add(this.argval)
        if after and this.opname not in _NEVER_FALL_THROUGH:
            targets.add(after.offset)
        following[this.offset] = targets
    return following
