"""Runs the command as a child process that behaves as if its caller had started it directly.

The child keeps our process group and our file descriptors. Only its stderr may pass through us,
unchanged, so that its end can explain a failure.

A signal sent only to us is relayed to the child. A signal sent to the whole group, as by Ctrl-C or
SLURM, has already reached it, and a second one would interrupt its clean-up. To tell the two cases
apart, a monitor process in the same group reports the signals that it receives.
"""

import os
import platform
import select
import selectors
import signal
import stat
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from detsan.errors import DetsanError
from detsan.sanitizer.rehearsal.sandbox import UNAVAILABLE
from detsan.sanitizer.runtime.shared_folder import ENVIRONMENT_VARIABLE, HOST_VARIABLE, SharedFolder

_SITECUSTOMIZE_FOLDER = Path(__file__).parent.with_name("inject")
_STDOUT, _STDERR = 1, 2
_KEPT_BYTES = 8 * 2**20  # one device-side assert prints a line for each of thousands of threads
_CHUNK_BYTES = 2**16
_DRAIN_S = 0.3
_RELAYED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")
_MONITOR_WAIT_S = 0.1
_POLL_S = 0.5


class Stderr:
    """Keeps the end of a command's stderr. This base class gives it our streams, and keeps none."""

    def __init__(self) -> None:
        self._tail = bytearray()
        self._lines_dropped = 0
        self.stdout: int | None = None  # the descriptors to start the command with
        self.stderr: int | None = None
        self.needs_copying = False

    def command_started(self) -> None:
        """Called once the command has inherited its descriptors."""

    def copy(self, seconds: float) -> None:
        """Copy text to our stderr for that long, or until every writer has closed the stream."""

    def close(self) -> None:
        """Called once the command has ended."""

    def stop_reading(self) -> None:
        """Close the read end. Our forks must do so, or the command never gets a broken pipe."""

    def tail(self) -> tuple[bytes, int]:
        """Return the end of the text, and the number of lines before it."""
        return bytes(self._tail), self._lines_dropped

    def _keep(self, chunk: bytes) -> None:
        self._tail += chunk
        if (excess := len(self._tail) - _KEPT_BYTES) > 0:
            # Half a character at the start would make the text look like another encoding.
            while excess < len(self._tail) and self._tail[excess] >> 6 == 0b10:
                excess += 1
            self._lines_dropped += self._tail.count(b"\n", 0, excess)
            del self._tail[:excess]


def follow_stderr() -> Stderr:
    with suppress(OSError):  # it may be closed
        if os.name == "posix":
            return _File() if stat.S_ISREG(os.fstat(_STDERR).st_mode) else _Tee()
    return Stderr()


class _File(Stderr):
    """Stderr is a file: the command writes to it directly, and we read it afterwards."""

    def __init__(self) -> None:
        super().__init__()
        self._start = self._end = os.fstat(_STDERR).st_size
        self._has_read = False

    def close(self) -> None:
        self._end = os.fstat(_STDERR).st_size

    def tail(self) -> tuple[bytes, int]:
        if not self._has_read:
            self._has_read = True
            self._read()
        return super().tail()

    def _read(self) -> None:
        with suppress(OSError), open(f"/proc/self/fd/{_STDERR}", "rb") as log:
            for offset in range(0, self._end, _CHUNK_BYTES):
                chunk = log.read(min(_CHUNK_BYTES, self._end - offset))
                earlier = max(self._start - offset, 0)  # bytes of an earlier run
                self._lines_dropped += chunk.count(b"\n", 0, earlier)
                self._keep(chunk[earlier:])


class _Tee(Stderr):
    """Stderr is a pipe or a terminal: we copy the text to it.

    The command gets a terminal if we have one, so that it keeps its progress bars and colors.
    """

    def __init__(self) -> None:
        super().__init__()
        self._is_terminal = os.isatty(_STDERR)
        self._reading, self._writing = _open_terminal() if self._is_terminal else os.pipe()
        self.stderr, self.needs_copying = self._writing, True
        # If both streams go to one place, copy both, so that their text stays in order.
        with suppress(OSError):
            self.stdout = self._writing if os.path.sameopenfile(_STDOUT, _STDERR) else None
        self._copy_window_size()

    def command_started(self) -> None:
        os.close(self._writing)  # while our copy is open, we would never read end-of-file

    def copy(self, seconds: float) -> None:
        if not self.needs_copying:
            return
        deadline = time.monotonic() + seconds
        self._copy_window_size()
        with selectors.DefaultSelector() as selector:
            selector.register(self._reading, selectors.EVENT_READ)
            while self.needs_copying and (left := deadline - time.monotonic()) > 0:
                if selector.select(left):
                    self._copy_chunk()

    def close(self) -> None:
        self.copy(_DRAIN_S)
        if not self.needs_copying:
            return
        # A process that the command left running would die at its next write if nobody read it.
        streams = [
            (os.POSIX_SPAWN_DUP2, self._reading, 0),
            (os.POSIX_SPAWN_DUP2, _STDERR, _STDOUT),
            (os.POSIX_SPAWN_OPEN, _STDERR, os.devnull, os.O_WRONLY, 0),
        ]
        with suppress(OSError):
            os.posix_spawnp("cat", ["cat"], os.environ, file_actions=streams)
        self.stop_reading()

    def stop_reading(self) -> None:
        os.close(self._reading)
        self.needs_copying = False

    def _copy_chunk(self) -> None:
        try:
            chunk = os.read(self._reading, _CHUNK_BYTES)
            self._keep(chunk)
            _write_to_stderr(chunk)
        except OSError:  # the terminal has closed, or our own reader has gone
            chunk = b""
        if not chunk:
            self.stop_reading()

    def _copy_window_size(self) -> None:
        if self._is_terminal:
            import fcntl
            import termios

            with suppress(OSError):
                size = fcntl.ioctl(_STDERR, termios.TIOCGWINSZ, bytes(8))
                fcntl.ioctl(self._reading, termios.TIOCSWINSZ, size)


def _open_terminal() -> tuple[int, int]:
    import tty

    reading, writing = os.openpty()
    tty.setraw(writing)  # the real terminal adds the carriage returns
    return reading, writing


def _write_to_stderr(chunk: bytes) -> None:
    while chunk:
        try:
            chunk = chunk[os.write(_STDERR, chunk) :]
        except BlockingIOError:
            time.sleep(0.01)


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


def stop_signals() -> list[int]:
    """Return the signals that should reach a command, if this thread can handle them."""
    if threading.current_thread() is not threading.main_thread():
        return []
    known = [getattr(signal, name) for name in _RELAYED if hasattr(signal, name)]
    return [number for number in known if signal.getsignal(number) != signal.SIG_IGN]


@contextmanager
def _relaying_signals(child: "subprocess.Popen[bytes]", stderr: Stderr) -> Iterator[None]:
    if not (numbers := stop_signals()):
        yield
        return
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


def watched_environment(folder: SharedFolder, scratch: str | None) -> dict[str, str]:
    """Return an environment in which every Python process loads detsan as it starts."""
    paths = filter(None, [str(_SITECUSTOMIZE_FOLDER), os.environ.get("PYTHONPATH")])
    return {
        # Ranks are compared by their flight recorders, which torch 2.9 leaves off for gloo.
        "TORCH_FR_BUFFER_SIZE": os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE", "2000"),
        **os.environ,
        # Temporary files are often passed to native code, which cannot see the overlay.
        **({"TMPDIR": os.path.join(scratch, "tmp")} if scratch else {}),
        "PYTHONPATH": os.pathsep.join(paths),
        ENVIRONMENT_VARIABLE: str(folder.path),
        HOST_VARIABLE: platform.node(),
    }
