"""Call stacks that are cheap to capture. Line numbers are looked up only for a finding."""

import contextlib
import dis
import inspect
import linecache
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FrameType, TracebackType
from typing import Any

from detsan.findings import Location
from detsan.sanitizer.runtime.ownership import Owner, choose_location, owner_of

Stack = list[tuple[CodeType, int]]  # code and instruction offset, innermost first

_USES_SNAPSHOT = {"locals", "vars", "exec", "eval"}


def capture(skip: int = 0, until: FrameType | None = None) -> Stack:
    """The current stack, up to the frame `until`.

    It holds no frames, since a frame would keep its tensors alive.
    """
    try:
        return of_frame(sys._getframe(1 + skip), until)
    except ValueError:  # a native thread called us
        return []


def of_frame(frame: FrameType | None, until: FrameType | None = None) -> Stack:
    stack = []
    while frame is not None and frame is not until:
        stack.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return stack


def of_traceback(traceback: TracebackType | None) -> Stack:
    """The stack from where the exception was raised to the start of its thread."""
    stack = of_frame(traceback.tb_frame.f_back) if traceback else []
    while traceback is not None:
        stack.insert(0, (traceback.tb_frame.f_code, traceback.tb_lasti))
        traceback = traceback.tb_next
    return stack


def frames_of(traceback: TracebackType | None) -> list[FrameType]:
    """The frames of a traceback, innermost first."""
    frames: list[FrameType] = []
    while traceback is not None:
        frames.insert(0, traceback.tb_frame)
        traceback = traceback.tb_next
    return frames


def live_frames() -> Iterator[FrameType]:
    """The frames of the current thread, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def variables_of(frame: FrameType) -> dict[str, Any]:
    """The variables of a running frame, which this does not keep alive. Empty if it would."""
    if sys.version_info >= (3, 13) or not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return dict(frame.f_locals)
    # Older Pythons store a snapshot in the frame, which would keep this step's tensors alive.
    if not _USES_SNAPSHOT.isdisjoint(frame.f_code.co_names) and _uses_snapshot(frame.f_code):
        return {}
    snapshot = frame.f_locals
    variables = dict(snapshot)
    snapshot.clear()
    return variables


@lru_cache(maxsize=256)
def _uses_snapshot(code: CodeType) -> bool:
    """Whether it names one of those built-in functions. `model.eval()` is none of them."""
    steps = dis.get_instructions(code)
    return any(step.opname == "LOAD_GLOBAL" and step.argval in _USES_SNAPSHOT for step in steps)


def user_frame() -> FrameType | None:
    return next(filter(is_users, live_frames()), None)


def is_users(frame: FrameType) -> bool:
    return owner_of(frame.f_code.co_filename) == "user"


def is_foreign(frame: FrameType) -> bool:
    """Whether the frame is from the user or a library, and not from Python, torch or detsan."""
    return owner_of(frame.f_code.co_filename) in ("user", "library")


def operator_caller() -> Owner:
    """Whose code called the operator. Call this only from an operator's hook."""
    caller = sys._getframe(3).f_back  # past the hook and the two frames of its kernel
    return owner_of(caller.f_code.co_filename) if caller else "runtime"


def resolve(stack: Stack) -> tuple[Location, ...]:
    """The stack as files and lines, outermost first, without our own frames."""
    return tuple(
        Location.in_code(code, _line_at(code, offset))
        for code, offset in reversed(stack)
        if owner_of(code.co_filename) != "sanitizer" and code.co_filename != contextlib.__file__
    )


def place_of(stack: Stack) -> Location | None:
    return choose_location(resolve(stack))[0]


def source_at(location: Location | None) -> str:
    return linecache.getline(location.file, location.line or 0) if location else ""


def _line_at(code: CodeType, offset: int) -> int:
    lines = (line for start, end, line in code.co_lines() if start <= offset < end)
    return next(lines, None) or code.co_firstlineno
