"""Caches results about a dataset's files in the user's cache folder.

The cache only saves time. If it is corrupt, outdated or not writable, the results are the same.
"""

import hashlib
import os
import sys
import zlib
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
import PIL

from detsan.files import replacing

Value = TypeVar("Value")
Stamp = tuple[int, int, int]

_MAX_DATASETS = 50
_CHECKSUM_BYTES = 4


class FileCache(Generic[Value]):
    """One value per file under `root`, valid until the file changes. Saved on exit."""

    def __init__(self, name: str, root: Path, kind: type[Value]) -> None:
        self._name, self._root, self._kind = name, root, kind
        self._fresh: dict[bytes, tuple[Stamp, Value]] = {}

    def __enter__(self) -> "FileCache[Value]":
        return self

    def __exit__(self, *_: object) -> None:
        self.save()  # also after an interruption

    def save(self) -> None:
        if self._fresh and self._file:
            with suppress(OSError, OverflowError, MemoryError):
                self._write(self._file)

    def get(self, path: str, status: os.stat_result) -> Value | None:
        key = self._key(path)
        entry = self._fresh.get(key) or self._saved.get(key)
        return entry[1] if entry and entry[0] == _stamp(status) else None

    def put(self, path: str, status: os.stat_result, value: Value) -> None:
        self._fresh[self._key(path)] = _stamp(status), value

    def version(self, path: str, status: os.stat_result) -> bytes:
        """Name a file as it is now, for a value that depends on a second file."""
        return b"%b %d %d %d" % (self._key(path), *_stamp(status))

    def _key(self, path: str) -> bytes:
        return os.fsencode(path.removeprefix(os.path.join(self._root, "")))

    @cached_property
    def _file(self) -> Path | None:
        """The cache file, or None if it would be inside the dataset, which is never written."""
        root, folder = os.path.realpath(self._root), Path(os.path.realpath(_cache_home()))
        if folder.is_relative_to(root):
            return None
        # Another version of Pillow may be able to read different files.
        digest = hashlib.sha256(os.fsencode(f"{root} {PIL.__version__}")).hexdigest()
        return folder / "detsan" / self._name / digest[:32]

    @cached_property
    def _saved(self) -> dict[bytes, tuple[Stamp, Value]]:
        kind: Any = self._kind
        with suppress(OSError, msgspec.DecodeError):
            data = self._file.read_bytes() if self._file else b""
            checksum, payload = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
            if checksum == _checksum(payload):
                return msgspec.msgpack.decode(payload, type=dict[bytes, tuple[Stamp, kind]])
        return {}

    def _write(self, file: Path) -> None:
        payload = msgspec.msgpack.encode(self._saved | self._fresh)
        with replacing(file) as partial:
            partial.write_bytes(_checksum(payload) + payload)
        for old in sorted(file.parent.iterdir(), key=os.path.getmtime)[:-_MAX_DATASETS]:
            old.unlink()


def _cache_home() -> str:
    if os.path.isabs(chosen := os.environ.get("XDG_CACHE_HOME", "")):
        return chosen
    usual = {"darwin": "~/Library/Caches", "win32": "~/AppData/Local"}
    return os.path.expanduser(usual.get(sys.platform, "~/.cache"))


def _stamp(status: os.stat_result) -> Stamp:
    """Identify a file's version. Copy tools can restore its mtime, but not its ctime."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _checksum(payload: bytes) -> bytes:
    return zlib.crc32(payload).to_bytes(_CHECKSUM_BYTES, "big")
