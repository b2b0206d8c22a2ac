"""Running the command as a child process that behaves as if its caller had started it directly.

The child keeps our process group and our file descriptors, except for what `stderr.py` changes.
A signal sent only to us is relayed to it. A signal sent to the whole group, as by Ctrl-C or SLURM,
has already reached the child, and a second one would interrupt its clean-up. To tell the two cases
apart, a monitor process in the same group reports the signals that it receives.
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
from detsan.sanitizer.launcher.stderr import Stderr
from detsan.sanitizer.rehearsal.sandbox import UNAVAILABLE

_RELAYED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")
_MONITOR_WAIT_S = 0.1
_POLL_S = 0.5


def run_child(
    command: Sequence[str],
    env: dict[str, str],
    stderr: Stderr,
    poll: Callable[[], None],
    enter_sandbox: Callable[[], None] | None = None,
) -> int:
    """Run the command, and call `poll` regularly until it ends.

    Returns its exit status, or minus the signal that killed it.
    """
    try:
        child = subprocess.Popen(
            command,
            env=env,
            stdout=stderr.stdout,
            stderr=stderr.stderr,
            close_fds=False,
            preexec_fn=enter_sandbox,
        )
    except subprocess.SubprocessError as error:  # all that we learn of a failure in the child
        raise DetsanError(UNAVAILABLE) from error
    except OSError as error:
        raise DetsanError(f"cannot start {command[0]}: {error.strerror}") from error
    finally:
        stderr.command_started()
    with _relaying_signals(child, stderr):
        while True:
            stderr.copy(_POLL_S)
            with suppress(subprocess.TimeoutExpired):
                return child.wait(0 if stderr.needs_copying else _POLL_S)
            poll()


def exit_by_signal(number: int) -> NoReturn:
    """Die of the signal that killed the child, so that a shell or a scheduler sees that signal."""
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # our core dump would overwrite the child's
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
    with _signal_monitor(numbers, child.pid, stderr) as group_received:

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
def _signal_monitor(
    numbers: list[int], child: int, stderr: Stderr
) -> Iterator[Callable[[int], bool]]:
    """Yields a function that says whether the whole process group received a signal."""
    if not hasattr(os, "fork"):
        yield lambda _: True  # on Windows, the console sends Ctrl-C to every process
        return
    report_read, report_write = os.pipe()
    parent_read, parent_write = os.pipe()
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    pid = os.fork()
    if not pid:
        os.close(parent_write)
        stderr.stop_reading()
        _report_signals(numbers, report_write, parent_read, child)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)

    def group_received(number: int) -> bool:
        ready = select.select([report_read], [], [], _MONITOR_WAIT_S)[0]
        return bool(ready) and number in os.read(report_read, 64)

    try:
        yield group_received
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        for descriptor in (report_read, report_write, parent_read, parent_write):
            os.close(descriptor)


def _report_signals(
    numbers: list[int], report_write: int, parent_read: int, child: int
) -> NoReturn:
    try:
        for number in numbers:
            signal.signal(number, lambda received, _: os.write(report_write, bytes([received])))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
        # This read returns only if the launcher is killed. The child must then die too.
        os.read(parent_read, 1)
        os.kill(child, signal.SIGKILL)
    finally:
        os._exit(0)
