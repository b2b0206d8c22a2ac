"""Tells whose an exception is: ours, a signal handler's, or one that ends the process."""

import dis
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import pairwise
from traceback import walk_tb
from types import CodeType, FrameType
from typing import Any


def is_from_signal_handler(error: BaseException) -> bool:
    """Whether a signal handler raised it. Python runs one in whatever code it interrupts."""
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    if len(frames) < 2:
        return False
    handlers = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    # A handler may have uninstalled itself, or may have deleted its arguments.
    return any(
        inner.f_code in handlers or _has_handler_arguments(inner, outer)
        for outer, inner in pairwise(frames)
    )


class suppress_own(suppress):  # noqa: N801
    """Suppresses exceptions, except those that the script's signal handlers raise."""

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        if error is None or not super().__exit__(kind, error, traceback):
            return False
        return not is_from_signal_handler(error)


def _code_of(handler: Any) -> CodeType | None:
    while isinstance(handler, partial):
        handler = handler.func
    if callable(handler) and not hasattr(handler, "__code__"):
        handler = type(handler).__call__
    return getattr(handler, "__code__", None)


def _has_handler_arguments(frame: FrameType, interrupted: FrameType) -> bool:
    """Whether the frame was given a signal's number and then the frame that it interrupted."""
    values = [
        value
        for local in frame.f_locals.values()
        for value in (local if type(local) is tuple else [local])  # as in `handler(*args)`
    ]
    return any(type(first) is int and second is interrupted for first, second in pairwise(values))


def uncaught_exception() -> BaseException | None:
    """Return the exception that is ending the process, if any. Call it at exit.

    Python keeps it in `sys.last_value`, where pytest and shells also put those that they catch.
    """
    if traceback := getattr(sys, "last_traceback", None):  # a syntax error in the script has none
        frame = traceback.tb_frame
        if frame.f_back or frame.f_globals.get("__name__") not in ("__main__", "runpy"):
            return None
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


class PendingExit:
    """A call of `sys.exit` with a failing status, whose SystemExit may still be caught.

    Python has no hook for an uncaught SystemExit. So only a frame of its traceback holds this
    object, and the two are freed together. If no Python code is running then, nothing caught it.
    This also means that the script's objects live no longer than they would without us.
    """

    def __init__(self, frames: list[FrameType], on_uncaught: Callable[["PendingExit"], None]):
        self.frames = frames  # innermost first
        self.error = sys.exc_info()[1]  # what the script was handling when it chose to exit
        while isinstance(self.error, SystemExit):
            self.error = self.error.__context__
        self._on_uncaught = on_uncaught

    def __del__(self, current_frame: Callable[[], FrameType] = sys._getframe) -> None:
        caller = current_frame().f_back
        # multiprocessing catches the SystemExit of a child, only to exit with its status.
        if caller is None or (
            caller.f_code.co_name == "_bootstrap"
            and caller.f_globals.get("__name__") == "multiprocessing.process"
        ):
            self._on_uncaught(self)

    @property
    def has_script_returned(self) -> bool:
        """Whether the outermost frame ran to its end. For an exit that the script still holds."""
        if not self.frames:
            return True
        frame = self.frames[-1]
        return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")
