"""Passing one message from a DataLoader's forked workers to the process that trains."""

import mmap
import os
import pickle
import zlib
from multiprocessing import parent_process
from typing import Any

from torch.utils.data import get_worker_info

_BYTES = 16384
_HEADER = 5  # a flag, and the checksum of the rest


class Mailbox:
    """Shared memory with room for one value. Of several writers at once, all may lose."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, _BYTES)
        self._pid = os.getpid()

    @property
    def is_connected(self) -> bool:
        """Whether the process that trains can take what this one posts.

        A worker that was spawned, or forked by a fork server, shares no memory with it.
        """
        if get_worker_info() is None or (trainer := parent_process()) is None:
            return True
        return self._pid != os.getpid() and trainer.pid == os.getppid()

    def post(self, value: Any) -> None:
        body = pickle.dumps(value).ljust(_BYTES - _HEADER, b"\0")
        if len(body) == _BYTES - _HEADER:
            self._memory[1:] = zlib.crc32(body).to_bytes(4, "big") + body
            self._memory[0] = 1

    def take(self) -> Any:
        """The value, or None."""
        if not self._memory[0]:
            return None
        self._memory[0] = 0
        checksum, body = self._memory[1:_HEADER], self._memory[_HEADER:]
        return pickle.loads(body) if zlib.crc32(body).to_bytes(4, "big") == checksum else None
