"""The sandbox of a rehearsal, in which the kernel lets no process change a real file.

Linux has two means, and many machines allow only one: containers usually forbid a mount namespace,
and the older kernels of clusters lack Landlock. We use whichever are there.
"""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from detsan.sanitizer.rehearsal.paths import SYSTEM_FOLDERS, is_inside
from detsan.sanitizer.rehearsal.sandbox import landlock, mounts

UNAVAILABLE = (
    "--rehearse cannot protect your files here: it needs Linux, with user namespaces or with "
    "Landlock (6.2 or later). Add --no-sandbox to go on with Python's protection alone. Shell "
    "commands and some native libraries can then change real files"
)


class Sandbox:
    """`scratch` and `shared_folder` stay writable. The folder above `scratch` must be ours."""

    def __init__(self, scratch: str, shared_folder: str) -> None:
        self._scratch, self._home = scratch, os.path.dirname(scratch)
        self._writable = [*SYSTEM_FOLDERS, scratch, os.path.realpath(shared_folder)]
        self.upper = os.path.join(self._home, "upper")  # gets what is written in overlay mounts

    def enter(self, to_overlay: Sequence[str] = ()) -> None:
        """Confine this process and its future children, or raise OSError. It must have one thread.

        Where possible, the folders `to_overlay` get overlay mounts, in which any program can write.
        """
        has_landlock = landlock.is_available()
        mount = partial(
            mounts.protect, self._writable, to_overlay, self.upper, follow_automounts=has_landlock
        )
        if _would_succeed(mount):
            mount()
        elif not has_landlock:
            raise OSError(UNAVAILABLE)
        overlaid = self.overlaid_folders()
        if is_inside(os.getcwd(), self._writable) and not is_inside(os.getcwd(), overlaid):
            raise OSError(UNAVAILABLE)  # such as a project in /dev/shm
        if has_landlock:
            landlock.restrict_writes([*self._writable, *overlaid])

    def holds_this_process(self) -> bool:
        """Whether we have inherited the sandbox. A process that srun or ssh starts has not."""
        if self.overlaid_folders():
            return True
        try:
            Path(self._home, "probe").write_bytes(b"")
        except OSError:
            return True
        return False

    def overlaid_folders(self) -> list[str]:
        return mounts.overlaid_folders(self.upper)


def _would_succeed(action: Callable[[], None]) -> bool:
    """Try the action in a child, because a process cannot leave a namespace that it has entered."""
    if not (pid := os.fork()):
        try:
            action()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0
