"""Watching a whole process, from its import of torch to whichever way it ends."""

import atexit
import sys
from multiprocessing.process import BaseProcess
from types import TracebackType
from typing import Any

from detsan.errors import SanitizerError
from detsan.runtime.journal import Journal
from detsan.runtime.ownership import owner_of
from detsan.runtime.patches import Function, Patches
from detsan.runtime.settings import Settings
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.session import Session


def watch_process(settings: Settings, journal: Journal) -> None:
    session = Session(settings, journal)
    session.start()
    _Endings(session, rehearsing=settings.scratch is not None).install()


class _Endings:
    def __init__(self, session: Session, rehearsing: bool) -> None:
        self._session, self._rehearsing = session, rehearsing
        self._has_failed = False

    def install(self) -> None:
        patches = Patches()  # never undone
        patches.wrap(sys, "excepthook", self._on_exception)
        patches.wrap(sys, "exit", self._on_exit)
        patches.wrap(BaseProcess, "run", self._on_child)
        atexit.register(self._at_exit)

    def _fail(self, error: BaseException) -> None:
        if not self._has_failed:
            self._has_failed = True
            self._session.failed(error)

    def _on_exception(self, original: Function) -> Function:
        def hook(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
            self._fail(error)
            if isinstance(error, StopIteration) and self._rehearsing:
                sys.exit(0)  # a loop that counts iterations has reached the end of its short loader
            # Our own stop has been printed as a finding, and its traceback would add nothing.
            if not (self._session.is_stopping and SanitizerError.__name__ in f"{kind}{error}"):
                error.__traceback__ = _without_our_frames(traceback)
                original(kind, error, error.__traceback__)

        return hook

    def _on_exit(self, original: Function) -> Function:
        """Hydra, click and torch's own spawn catch an exception, print it and exit."""

        def leave(status: Any = None, /) -> None:
            if status:
                if error := sys.exc_info()[1]:
                    self._fail(error)
                else:
                    self._session.exiting(list(stacks.live_frames()))
            original(status)

        return leave

    def _on_child(self, original: Function) -> Function:
        """A forked child leaves without running `atexit`."""

        def run(process: BaseProcess) -> None:
            try:
                original(process)
            except Exception as error:
                self._fail(error)
                raise
            finally:
                self._session.finish()

        return run

    def _at_exit(self) -> None:
        # The script may have replaced the hook for exceptions; Python keeps the last one here.
        error = getattr(sys, "last_value", None)
        if error and not hasattr(sys, "ps1"):
            self._fail(error)
        self._session.finish()
        self._session.close()  # Python kernels must not outlive the interpreter


def _without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    kept = []
    while traceback:
        if owner_of(traceback.tb_frame.f_code.co_filename) != "sanitizer":
            kept.append(traceback)
        traceback = traceback.tb_next
    for outer, inner in zip(kept, [*kept[1:], None], strict=False):
        outer.tb_next = inner
    return kept[0] if kept else None
