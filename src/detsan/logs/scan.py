"""One pass over a log, which keeps a bounded record of what failed."""

import re
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from detsan.logs import signatures, tracebacks
from detsan.logs.failure import Failure
from detsan.logs.lines import Line
from detsan.logs.losses import Losses
from detsan.logs.screen import Screen
from detsan.logs.signatures import WRAPPER, Role, Signature, recognise

_MAX_UNKNOWN = 50
_MAX_WRITERS = 1024
_TRACE_LINES = 300
_TRACE_WIDTH = 600
_PATIENCE = 30  # lines, the most that a notebook shows of one frame
_MESSAGE_LINES = 3
_NUMBERS = re.compile(r"\d+")
_SOURCE = re.compile(r"#|(?:raise|assert|except|if|elif) |(?:print|[\w.]{1,40}\.\w{1,20})\(")
_HARMLESS = re.compile(r"warn|\b(?:info|hint|note|tip|(?-i:no))\b|retry|skip|ignor", re.IGNORECASE)
_SCREEN = Screen([*tracebacks.PHRASES, *signatures.PHRASES], tracebacks.ENDINGS)


@dataclass
class _Writer:
    """What one process is in the middle of."""

    trace: deque[Line] = field(default_factory=lambda: deque(maxlen=_TRACE_LINES))
    has_listing: bool = False
    is_ignored: bool = False
    is_chaining: bool = False
    last: Failure | None = None
    idle: int = 0  # lines since its last frame or failure

    def trace_on(self, line: Line) -> None:
        self.trace.append(line._replace(text=line.text[:_TRACE_WIDTH]))


class Scan:
    def __init__(self) -> None:
        self.lines = 0
        self.losses = Losses()
        self.seen: dict[str, Line] = {}  # where each of the signatures' clues first stands
        self._failures: dict[Signature | str, Failure] = {}
        self._writers: dict[int | None, _Writer] = {}
        self._steps_counted = 0

    @property
    def failures(self) -> list[Failure]:
        """One of each kind, in the log's order."""
        return list(self._failures.values())

    def read(self, lines: Iterable[Line]) -> None:
        """Take in one whole log."""
        self._writers.clear()
        line = None
        for line in lines:
            if line.rank in self._writers or _SCREEN.passes(line.text):
                self._take(line)
            else:
                self.losses.read(line)
        if line:
            self.lines += line.number
            self._count_steps(line.source)

    def _take(self, line: Line) -> None:
        writer = self._writers.pop(line.rank, None) or _Writer(idle=_PATIENCE)
        writer.idle += 1
        for clue in signatures.clues_in(line.text):
            self.seen.setdefault(clue, line)
        if not self._take_structure(line, writer):
            self._take_words(line, writer)
        if writer.idle <= _PATIENCE:  # a printed stack ends in no exception
            self._writers[line.rank] = writer
        if len(self._writers) > _MAX_WRITERS:  # numbered output, which only looks like ranks
            del self._writers[next(iter(self._writers))]

    def _take_structure(self, line: Line, writer: _Writer) -> bool:
        """Say whether the line is a traceback's head, frame or listing, and follow it if so."""
        text = line.text
        if tracebacks.START in text:
            # A loader's worker, TorchScript and MXNet give a second traceback as the message.
            if not any(words in text for words in ("Original", "TorchScript", "Error: ")):
                writer.trace.clear()
            writer.trace_on(line)
            writer.has_listing = False
        elif any(words in text for words in tracebacks.CHAINED):
            writer.is_chaining = True
        elif any(words in text for words in tracebacks.IGNORED):
            writer.is_ignored = True
        elif writer.trace and writer.has_listing and tracebacks.is_unmarked(text):
            return True
        elif not tracebacks.frame_in(text):
            return False
        elif tracebacks.is_dumped(text) and writer.last and not writer.last.is_raised:
            writer.last.trace = (line, *writer.last.trace)[-_PATIENCE:]
        else:  # people paste tracebacks without their heads, so a frame opens one too
            writer.trace_on(line)
            writer.has_listing = tracebacks.has_listing(text)
        writer.idle = 0
        return True

    def _take_words(self, line: Line, writer: _Writer) -> None:
        in_traceback = bool(writer.trace)
        is_source = in_traceback and writer.idle == 1
        if exception := tracebacks.exception_in(line.text, in_traceback, is_source):
            self._raised(line._replace(text=exception), writer)
            return
        if in_traceback or line.text.startswith("assert "):
            writer.trace_on(line)
            writer.idle = writer.idle if in_traceback else 1
        if not is_source:
            self.losses.read(line)
        self._printed(line, writer)

    def _printed(self, line: Line, writer: _Writer) -> None:
        signature, numbers = recognise(line.text)
        if not (signature and signature.is_printed):
            if writer.trace or self._continues_message(line, writer):
                return  # a traceback's source code may quote any message
            if _HARMLESS.search(line.text):
                return
        if signature and not _SOURCE.match(line.text):
            self._keep(Failure(line, signature, numbers), writer)

    def _raised(self, line: Line, writer: _Writer) -> None:
        trace = tuple(writer.trace)
        signature, numbers = recognise(line.text)
        if not signature and line.text.startswith("AssertionError"):
            source = _failed_assert(trace) or line
            signature, numbers = recognise(source.text)
            line = source if signature else line
        if signature is not WRAPPER:
            writer.trace.clear()
        failure = Failure(line, signature, numbers, trace, is_raised=True)
        failure.is_before_training = not self.losses.steps
        if writer.is_ignored or tracebacks.is_beside_the_run(failure.stack):
            writer.is_ignored = writer.is_ignored and not trace
        elif failure.role is not Role.NOISE:
            previous = writer.last
            self._keep(failure, writer)
            if writer.is_chaining and previous and self._failures.get(_kind(failure)) is failure:
                previous.raised_next = failure
        writer.is_chaining = False

    def _continues_message(self, line: Line, writer: _Writer) -> bool:
        """A message may have several lines, and a console breaks a long one anywhere."""
        last = writer.last
        if not last or last.signature or writer.idle > _MESSAGE_LINES:
            return False
        for joint in (" ", ""):
            whole = last.line._replace(text=last.line.text + joint + line.text)
            signature, numbers = recognise(whole.text)
            if signature and signature.role in (Role.CAUSE, Role.LATE):
                self._failures.pop(_kind(last), None)
                self._keep(replace(last, line=whole, signature=signature, numbers=numbers), writer)
                return True
        return False

    def _keep(self, failure: Failure, writer: _Writer) -> None:
        """Record a failure, unless it repeats one that says as much."""
        self._count_steps(failure.line.source)
        kind = _kind(failure)
        earlier = self._failures.get(kind)
        if earlier and earlier.survived:
            del self._failures[kind]  # it now belongs later in the order
        elif earlier and _weight(earlier) >= _weight(failure):
            earlier.steps_after, failure = 0, earlier
        if earlier or failure.signature or self._make_room():
            self._failures[kind] = failure
        writer.last = failure
        if failure.is_raised or not writer.trace:
            writer.idle = 0

    def _count_steps(self, source: str) -> None:
        """Ranks step together, so one rank's losses show that they all went on."""
        steps, self._steps_counted = self.losses.steps - self._steps_counted, self.losses.steps
        for failure in self._failures.values() if steps else ():
            if failure.line.source == source:
                failure.steps_after += steps

    def _make_room(self) -> bool:
        """There are only so many signatures, but unknown failures can all differ."""
        unknown = {kind: f for kind, f in self._failures.items() if not f.signature}
        if len(unknown) < _MAX_UNKNOWN:
            return True
        slight = next((kind for kind, f in unknown.items() if f.is_mention or f.survived), "")
        return self._failures.pop(slight, None) is not None


def _kind(failure: Failure) -> Signature | str:
    return failure.signature or _NUMBERS.sub("0", failure.line.text[:_TRACE_WIDTH])


def _weight(failure: Failure) -> tuple[bool, bool]:
    return not failure.is_mention, bool(failure.trace)


def _failed_assert(trace: tuple[Line, ...]) -> Line | None:
    """A bare assert says nothing but its own source."""
    for line in reversed(trace):
        if "assert " in line.text:
            return line
        if tracebacks.frame_in(line.text):
            break
    return None
