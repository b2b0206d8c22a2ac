"""Whether a rehearsal may end a loader early: can the loader end, and does the script expect it?"""

import ast
import dis
import inspect
import itertools
import linecache
from collections import deque
from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import cache, lru_cache
from types import CodeType, FrameType
from typing import Any

from torch.utils.data import IterableDataset

_MIN_READ_AHEAD = 10_000  # samples
_MAX_READ_AHEAD = 1_000_000


class Length(Enum):
    FINITE = auto()
    ENDLESS = auto()
    UNKNOWN = auto()


class Consumer(Enum):
    """What the code that asks for a batch would do if the loader ended."""

    LOOP = auto()  # leave its loop
    HANDLER = auto()  # go on, as a prefetcher does by handing out None
    UNPREPARED = auto()  # crash


class Source:
    """What a pass over a loader draws from.

    An endless sampler may have a length, as YOLOX's has, so only reading it shows whether it ends.
    We read ahead in the pass's own iterator: closing a second one would close MMEngine's stream.
    """

    def __init__(self, loader: Any) -> None:
        batches, samples = loader.batch_sampler, getattr(loader, "sampler", None)
        self.serves_records = batches is None or getattr(batches, "batch_size", None) == 1
        self.length = Length.FINITE
        self._ahead: deque[Any] = deque()
        self._limits: tuple[int, int] | None = None  # in batches and in samples
        sampler = samples if batches is None else batches
        if isinstance(loader.dataset, IterableDataset):
            self.length = Length.FINITE if _length_of(loader.dataset) else Length.UNKNOWN
        elif not _is_from_torch(sampler):
            size = max(2 * _length_of(loader.dataset), _MIN_READ_AHEAD)
            self._limits = 2 * _length_of(sampler), size

    def draw(self, from_sampler: Callable[[], Any]) -> Any:
        """The next index, or the next batch of them."""
        if limits := self._limits:
            self._limits = None
            self.length = self._read_ahead(from_sampler, *limits)
            if self.length is Length.ENDLESS:  # the script may still change it, to turn mosaic off
                self._ahead = deque([self._ahead[0]])
        return self._ahead.popleft() if self._ahead else from_sampler()

    def _read_ahead(self, from_sampler: Callable[[], Any], batches: int, samples: int) -> Length:
        drawn = 0
        while drawn < _MAX_READ_AHEAD:
            try:
                self._ahead.append(from_sampler())
            except StopIteration:
                return Length.FINITE
            drawn += max(_length_of(self._ahead[-1]), 1)
            if len(self._ahead) > batches and drawn > samples:
                return Length.ENDLESS
        return Length.UNKNOWN


def consumer_of(frames: Sequence[FrameType]) -> Consumer:
    """Follow a StopIteration through the script's frames, from the innermost one outward."""
    is_raised = False  # it has left a function as an exception
    is_wrapped = may_be_handled = False  # by the `__next__` of another iterator
    for frame in frames:
        code = frame.f_code
        catches = "StopIteration" in code.co_names and _is_guarded(frame)
        passes_on = not catches and (is_raised or _is_at_plain_next(frame))
        if code.co_flags & inspect.CO_GENERATOR:
            if passes_on and not is_at_for(frame):
                break  # Python turns it into a RuntimeError
            is_raised = False
        elif is_at_for(frame):
            return Consumer.LOOP
        elif code.co_name == "__next__":
            is_wrapped, is_raised = True, False
            may_be_handled |= not passes_on
        elif passes_on:
            is_raised = True
        else:
            return Consumer.LOOP if is_wrapped and catches else Consumer.HANDLER
    return Consumer.HANDLER if may_be_handled else Consumer.UNPREPARED


def is_at_for(frame: FrameType) -> bool:
    """Whether a `for` loop in this frame is asking for its next item."""
    return _executed(frame)[-1].opname == "FOR_ITER"


def _is_guarded(frame: FrameType) -> bool:
    """Whether the frame's line is in a block that catches StopIteration. True without source."""
    blocks = _guarded_lines(frame.f_code.co_filename)
    return blocks is None or any(frame.f_lineno in lines for lines in blocks)


@cache
def _guarded_lines(file: str) -> list[range] | None:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return None
    blocks = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Try | ast.With):
            guards = node.handlers if isinstance(node, ast.Try) else node.items
            if any("StopIteration" in ast.unparse(guard) for guard in guards):
                blocks.append(range(node.lineno, (node.body[-1].end_lineno or 0) + 1))
    return blocks if tree.body else None


def _is_at_plain_next(frame: FrameType) -> bool:
    """Whether the frame is in a call of `next` that has no default."""
    call, *earlier = reversed(_executed(frame))
    statement = itertools.takewhile(lambda i: not i.opname.startswith(("STORE", "POP")), earlier)
    is_next = any(instruction.argval in ("next", "__next__") for instruction in statement)
    return is_next and "CALL" in call.opname and call.arg in (0, 1)


def _executed(frame: FrameType) -> list[dis.Instruction]:
    return _instructions_up_to(frame.f_code, frame.f_lasti)


@lru_cache(maxsize=256)  # a stream may ask for each sample
def _instructions_up_to(code: CodeType, offset: int) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.offset <= offset]


def _is_from_torch(sampler: Any) -> bool:
    """Whether this is one of torch's own samplers, which all end, around no other kind."""
    if sampler is None:
        return True
    is_own = type(sampler).__module__.startswith("torch.")
    return is_own and _is_from_torch(getattr(sampler, "sampler", None))


def _length_of(sized: Any) -> int:
    """Its length, or 0 if it has none."""
    try:
        return len(sized)
    except Exception:  # TypeError, NotImplementedError, or whatever the script chose
        return 0
