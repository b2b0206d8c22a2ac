"""Files that stay open inside a script that may close any file descriptor, as a daemon does."""

import faulthandler
import os
import weakref
from contextlib import suppress

_USUAL_LIMIT = 1024
_RESERVED = 24  # descriptors just below the limit


class OpenFile:
    """A file that is open for writing, and that notices when the script has closed it.

    It never closes its descriptor, because that number may belong to the script by then.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._open()

    def is_open(self) -> bool:
        """Whether the descriptor still refers to this file."""
        try:
            return os.path.samestat(os.fstat(self._descriptor), self._identity)
        except OSError:
            return False

    def fileno(self) -> int:
        """A descriptor of this file. The file is opened again if the script has closed it."""
        if not self.is_open():
            self._open()
        return self._descriptor

    def _open(self) -> None:
        self._descriptor = _move_up(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666))
        self._identity = os.fstat(self._descriptor)


class CrashFile:
    """Makes faulthandler write the stack to a file when a fatal signal kills the process."""

    def __init__(self, path: str) -> None:
        file = OpenFile(path)
        faulthandler.enable(file)
        # Only faulthandler holds the file, so it is gone if the script enables its own handler.
        self._file = weakref.ref(file)

    def reopen_if_closed(self) -> None:
        file = self._file()
        if file and not file.is_open():
            faulthandler.disable()  # so that it is off if the file cannot be opened
            faulthandler.enable(file)


def _move_up(descriptor: int) -> int:
    """Give a descriptor a high number, which the script's own files are unlikely to get.

    New files get the lowest free number, and faulthandler cannot check its file during a crash.
    """
    with suppress(ImportError, OSError, ValueError):
        import fcntl
        import resource

        limit = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], _USUAL_LIMIT)
        high = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, limit - _RESERVED)
        os.close(descriptor)
        return high
    return descriptor
