"""Absolute paths, as the overlay and the sandbox of a rehearsal both treat them."""

import os
from collections.abc import Iterable

# Devices, shared memory and the kernel's own settings, which a rehearsal must be able to write.
SYSTEM_FOLDERS = ("/dev", "/proc", "/sys")
SHARED_MEMORY = "/dev/shm"  # users keep files there too


def is_inside(path: str, folders: Iterable[str]) -> bool:
    """Whether the path is one of the folders, or lies below one."""
    return os.path.join(path, "").startswith(tuple(os.path.join(each, "") for each in folders))


def shared_memory_folders() -> list[str]:
    """The folders in /dev/shm, which hold users' data. Shared memory is the files beside them."""
    try:
        return [entry.path for entry in os.scandir(SHARED_MEMORY) if entry.is_dir()]
    except OSError:
        return []
