"""Telling our own exceptions from those that the script's signal handlers raise inside our code."""

import signal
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
