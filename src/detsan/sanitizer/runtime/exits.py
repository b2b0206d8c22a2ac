"""Tells an exception or a `sys.exit` that ends the process from one that the script catches."""

import dis
import sys
from collections.abc import Callable
from types import FrameType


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
