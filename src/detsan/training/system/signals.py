"""The signals that stop a run: Ctrl-C, a scheduler's SIGTERM, and SLURM's warning, SIGUSR1."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_STOP_SIGNALS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, n)]


@contextmanager
def on_stop_signals(handle: Callable[[int], None]) -> Iterator[None]:
    """Call `handle` with the number of each stop signal. This works only in the main thread."""
    numbers = _STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
    earlier = {number: signal.signal(number, lambda n, _: handle(n)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


@contextmanager
def exit_on_stop_signals() -> Iterator[None]:
    """Exit with 128 + the signal number. Ctrl-C is raised as KeyboardInterrupt.

    Inside the block Ctrl-C is a SystemExit, since Lightning turns KeyboardInterrupt into status 1.
    """
    try:
        with on_stop_signals(lambda number: sys.exit(128 + number)):
            yield
    except SystemExit as error:
        if error.code == 128 + signal.SIGINT:
            raise KeyboardInterrupt from None
        raise


def ignore_stop_signals(_worker: int) -> None:
    """Keep a DataLoader worker alive on a stop signal, so that the step can finish and be saved."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
