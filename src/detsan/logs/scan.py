"""One pass over a log, which keeps a bounded record of what failed."""

import re
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from detsan.logs import tracebacks
from detsan.logs.lines import Line
from detsan.logs.losses import Losses
from detsan.logs.signatures import Role, Signature, recognise

_MOST_UNKNOWN = 50
_MOST_WRITERS = 1024
_TRACE_LINES = 200
_TRACE_WIDTH = 600
_SOURCE_LINES = 30  # the most that a notebook shows of one frame
_STEPS_TO_SURVIVE = 10  # buffered output can put a few losses after the traceback that ended them
_NUMBERS = re.compile(r"\d+")


@dataclass
class Failure:
    line: Line
    signature: Signature | None
    numbers: dict[str, float]
    trace: tuple[Line, ...]
    survived: bool = False
    raised_next: "Failure | None" = None  # the following exception of a chain

    @property
    def role(self) -> Role:
        return self.signature.role if self.signature else Role.CAUSE


@dataclass
class _Writer:
    """What one process is in the middle of."""

    trace: deque[Line] | None = None
    at_shutdown: bool = False
    is_chaining: bool = False
    recent: list[Failure] = field(default_factory=list)
    steps_since: int = 0
    lines_since_frame: int = 0

    def follow(self, line: Line, is_frame: bool) -> None:
        self.lines_since_frame = 0 if is_frame else self.lines_since_frame + 1
        if is_frame and self.trace is None:
            self.trace = deque(maxlen=_TRACE_LINES)
        elif self.lines_since_frame > _SOURCE_LINES:  # a printed stack ends in no exception
            self.trace, self.at_shutdown = None, False
        if self.trace is not None:
            self.trace.append(line._replace(text=line.text[:_TRACE_WIDTH]))


class Scan:
    def __init__(self) -> None:
        self.lines = 0
        self.losses = Losses()
        self._failures: dict[Signature | str, Failure] = {}
        self._writers: dict[int | None, _Writer] = {}

    @property
    def failures(self) -> list[Failure]:
        """One of each kind, in the log's order."""
        return list(self._failures.values())

    def read(self, lines: Iterable[Line]) -> None:
        self._writers.clear()
        number = 0
        for line in lines:
            number = line.number
            self._take(line, self._writer(line.rank))
        self.lines += number

    def _writer(self, rank: int | None) -> _Writer:
        if rank not in self._writers:
            if len(self._writers) == _MOST_WRITERS:  # numbered output, which only looks like ranks
                del self._writers[next(iter(self._writers))]
            self._writers[rank] = _Writer()
        return self._writers[rank]

    def _take(self, line: Line, writer: _Writer) -> None:
        text = line.text
        if tracebacks.START in text:
            # MXNet and loader workers give a second traceback as the first one's message.
            writer.follow(line, is_frame=True)
        elif any(words in text for words in tracebacks.CHAINED):
            writer.is_chaining = True
        elif any(words in text for words in tracebacks.AT_SHUTDOWN):
            writer.at_shutdown, writer.lines_since_frame = True, 0
        elif tracebacks.is_exception(text, writer.trace is not None):
            self._raised(line, writer)
        else:
            # People paste tracebacks without their heads, so a frame opens one too.
            writer.follow(line, is_frame=bool(tracebacks.frame_in(text)))
            # A traceback's source code may quote any message.
            self._printed(line, writer, only_native=writer.trace is not None)

    def _raised(self, line: Line, writer: _Writer) -> None:
        trace, writer.trace = tuple(writer.trace or ()), None
        if writer.at_shutdown:
            writer.at_shutdown = False
            return
        signature, numbers = recognise(line.text)
        if not signature and trace:  # a bare assert says nothing but its own source
            signature, numbers = _recognise_source(trace)
        failure = self._keep(Failure(line, signature, numbers, trace), writer)
        if writer.is_chaining and len(writer.recent) > 1 and writer.recent[-1] is failure:
            writer.recent[-2].raised_next = failure
        writer.is_chaining = False

    def _printed(self, line: Line, writer: _Writer, only_native: bool = False) -> None:
        signature, numbers = recognise(line.text)
        if signature and (signature.is_native or not only_native):
            last = writer.recent[-1] if writer.recent else None
            # An exception's message may run over several lines.
            if last and not last.signature and line.number - last.line.number <= 2:
                last.raised_next = self._keep(Failure(line, signature, numbers, last.trace), writer)
            else:
                self._keep(Failure(line, signature, numbers, ()), writer)
        elif not only_native and self.losses.read(line):
            writer.steps_since += 1
            if writer.steps_since == _STEPS_TO_SURVIVE:
                while writer.recent:
                    writer.recent.pop().survived = True

    def _keep(self, failure: Failure, writer: _Writer) -> Failure:
        kind = failure.signature or _NUMBERS.sub("0", failure.line.text[:_TRACE_WIDTH])
        earlier = self._failures.get(kind)
        if earlier and not earlier.survived:
            if failure.trace and not earlier.trace:
                earlier.line, earlier.trace = failure.line, failure.trace
            return earlier
        if not earlier and not failure.signature and not self._make_room():
            return failure
        self._failures.pop(kind, None)
        self._failures[kind] = failure
        writer.recent.append(failure)
        writer.steps_since = 0
        return failure

    def _make_room(self) -> bool:
        """There are only so many signatures, but unknown failures can all differ."""
        unknown = [kind for kind in self._failures if isinstance(kind, str)]
        if len(unknown) < _MOST_UNKNOWN:
            return True
        harmless = next((kind for kind in unknown if self._failures[kind].survived), "")
        return self._failures.pop(harmless, None) is not None


def _recognise_source(trace: tuple[Line, ...]) -> tuple[Signature | None, dict[str, float]]:
    for line in reversed(trace):
        if tracebacks.frame_in(line.text):
            break
        if "assert " in line.text and (found := recognise(line.text))[0]:
            return found
    return None, {}
