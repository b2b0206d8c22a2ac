"""Keeping the end of a command's stderr, to explain a failure, without changing the stream."""

import os
import selectors
import stat
import time
from contextlib import suppress

_STDOUT, _STDERR = 1, 2
_KEPT_BYTES = 8 * 2**20  # one device-side assert prints a line for each of thousands of threads
_CHUNK_BYTES = 2**16
_DRAIN_S = 0.3


class Stderr:
    """The base class gives the command our own streams, and keeps no text."""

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
        """The end of the text, and the number of lines before it."""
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

    The command gets a terminal if we have one, so that it keeps its progress bars and colours.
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
