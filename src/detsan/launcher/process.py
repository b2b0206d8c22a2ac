"""Running a child so that it cannot tell that we stand between it and its caller.

It keeps our process group and our descriptors, but for what `stderr.py` does. A signal sent to us
alone is passed on. One sent to the whole group, as Ctrl-C and SLURM send theirs, has reached the
child already, and a second would interrupt its clean-up. A witness process in the same group tells
the two apart.
"""

import os
import select
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NoReturn

from detsan.errors import DetsanError
from detsan.launcher.stderr import Stderr

_RELAYED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")
_WITNESS_WAIT_S = 0.1
_POLL_S = 0.5


def run_child(
    command: Sequence[str], env: dict[str, str], stderr: Stderr, meanwhile: Callable[[], None]
) -> int:
    """Return its exit status, or minus the signal that killed it."""
    try:
        child = subprocess.Popen(
            command, env=env, stdout=stderr.stdout, stderr=stderr.stderr, close_fds=False
        )
    except OSError as error:
        raise DetsanError(f"cannot start {command[0]}: {error.strerror}") from error
    finally:
        stderr.handed_over()
    with _relaying_signals(child, stderr):
        while True:
            stderr.copy(_POLL_S)
            with suppress(subprocess.TimeoutExpired):
                return child.wait(0 if stderr.needs_copying else _POLL_S)
            meanwhile()


def die_of(number: int) -> NoReturn:
    """End as the child did, so that a shell or a scheduler sees the same."""
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # our core would overwrite the child's
    with suppress(OSError):
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    raise SystemExit(128 + number)


@contextmanager
def _relaying_signals(child: "subprocess.Popen[bytes]", stderr: Stderr) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    known = [getattr(signal, name) for name in _RELAYED if hasattr(signal, name)]
    numbers = [number for number in known if signal.getsignal(number) != signal.SIG_IGN]
    with _witness(numbers, child.pid, stderr) as group_received:

        def relay(number: int, _frame: object) -> None:
            if not group_received(number):
                child.send_signal(number)

        previous = {number: signal.signal(number, relay) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)


@contextmanager
def _witness(numbers: list[int], child: int, stderr: Stderr) -> Iterator[Callable[[int], bool]]:
    if not hasattr(os, "fork"):
        yield lambda _: True  # on Windows, the console sends Ctrl-C to every process
        return
    reports, reporting = os.pipe()
    lifeline, holding = os.pipe()
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    pid = os.fork()
    if not pid:
        os.close(holding)
        stderr.let_go()
        _report_signals(numbers, reporting, lifeline, child)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)

    def group_received(number: int) -> bool:
        ready = select.select([reports], [], [], _WITNESS_WAIT_S)[0]
        return bool(ready) and number in os.read(reports, 64)

    try:
        yield group_received
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        for descriptor in (reports, reporting, lifeline, holding):
            os.close(descriptor)


def _report_signals(numbers: list[int], reporting: int, lifeline: int, child: int) -> NoReturn:
    try:
        for number in numbers:
            signal.signal(number, lambda received, _: os.write(reporting, bytes([received])))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
        # The read ends only if our parent is killed outright, and that was meant for the child.
        os.read(lifeline, 1)
        os.kill(child, signal.SIGKILL)
    finally:
        os._exit(0)
