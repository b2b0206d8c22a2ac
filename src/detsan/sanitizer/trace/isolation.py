"""Running the user's code in a forked child, where it can change nothing that the run has."""

import ctypes
import faulthandler
import gc
import io
import mmap
import os
import pickle
import random
import signal
import stat
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import torch

from detsan.sanitizer.rehearsal.sandbox import Sandbox
from detsan.sanitizer.runtime.signals import suppress_own

T = TypeVar("T")

_TIME_LIMIT_S = 60
_NICENESS = 5  # with more, it hardly runs on a machine whose cores are all busy
_MAX_COPIED_BYTES = 2**20  # of shared memory. Larger blocks become read-only
_MAP_FIXED = 0x10
# The audit events of connections and of other programs.
OUTSIDE = {
    *("socket.connect", "socket.sendto", "subprocess.Popen"),
    *("os.system", "os.posix_spawn", "os.exec"),
}


class NotTracedError(Exception):
    """The trace cannot be made. The message completes "not made, since ..."."""


def run_detached(work: Callable[[], None]) -> None:
    """Start `work` in a process that is not this one's child, so the script never waits for it."""
    if not (child := _fork()):
        try:
            if not _fork():
                work()
        finally:
            os._exit(0)
    with suppress_own(ChildProcessError):
        os.waitpid(child, 0)


def in_child(work: Callable[[], T]) -> T:
    """Return what `work` returns in a child, so that all that it changes is undone."""
    reading, writing = os.pipe()
    if not (child := _fork()):
        try:
            signal.alarm(_TIME_LIMIT_S)
            with open(writing, "wb") as pipe:
                pickle.dump(_outcome_of(work), pipe)
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        answer = pipe.read()
    os.waitpid(child, 0)
    if not answer:
        raise NotTracedError("a sample cannot be loaded in a forked process")
    if isinstance(outcome := pickle.loads(answer), NotTracedError):
        raise outcome
    return outcome  # type: ignore[no-any-return]


def contain(folder: Path, keep_open: int) -> None:
    """Cut a forked child off from the run's files, connections and shared memory.

    Only `folder` stays writable. Raises NotTracedError where the kernel cannot ensure that.
    """
    _end_quietly()
    torch.set_num_threads(1)  # the parent's threads are gone
    if cv2 := sys.modules.get("cv2"):
        cv2.setNumThreads(0)
    try:
        _unshare_descriptors(keep_open)
        _unshare_memory()
        (scratch := folder / "scratch").mkdir()
        Sandbox(str(scratch), str(folder), is_strict=True).enter()
    except OSError:
        raise NotTracedError("this kernel cannot keep a second load from writing files") from None
    sys.addaudithook(_refuse_outside)


def _fork() -> int:
    state = random.getstate()  # Python seeds this generator anew in each child
    collects, child = gc.isenabled(), None
    gc.disable()  # in the child, it would run the script's finalizers and free its CUDA tensors
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about threads, since Python 3.12
            child = os.fork()
    finally:
        if collects and child != 0:
            gc.enable()
    if not child:
        random.setstate(state)
    return child


def _outcome_of(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except NotTracedError as reason:
        return reason
    except Exception as error:
        return NotTracedError(f"a second load of a sample raised {type(error).__name__}")


def _end_quietly() -> None:
    """Run none of the script's signal handlers, leave no crash report, and yield to the run."""
    import resource

    faulthandler.disable()
    sys.stdout, sys.stderr = io.StringIO(), io.StringIO()  # a notebook's are no descriptors
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    signal.alarm(_TIME_LIMIT_S)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.nice(_NICENESS)
    with suppress(OSError):  # if memory runs out, Linux kills this process and not the script
        Path("/proc/self/oom_score_adj").write_text("1000")


def _unshare_descriptors(keep: int) -> None:
    """Open each file again for reading, since a fork shares its position. Drop all the rest."""
    import fcntl

    descriptors = set(map(int, os.listdir("/proc/self/fd"))) - {keep}
    for descriptor in descriptors:
        with suppress(OSError):  # the listing's own is closed by now
            mode, flags = os.fstat(descriptor).st_mode, fcntl.fcntl(descriptor, fcntl.F_GETFL)
            replacement = os.open(os.devnull, os.O_RDWR)
            if stat.S_ISREG(mode) and descriptor > 2 and not flags & os.O_WRONLY:
                with suppress(OSError):
                    reopened = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
                    os.lseek(reopened, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                    os.close(replacement)
                    replacement = reopened
            os.dup2(replacement, descriptor)
            os.close(replacement)


def _unshare_memory() -> None:
    """Make shared memory private, or else read-only, so that a write to it ends this process."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, rights, *rest = line.split()
        if rights[1:2] + rights[3:] != b"ws":
            continue
        start, end = (int(address, 16) for address in span.split(b"-"))
        place = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
        is_device = rest[-1].startswith(b"/dev/") and not rest[-1].startswith(b"/dev/shm/")
        if end - start <= _MAX_COPIED_BYTES and not is_device:
            content = ctypes.string_at(start, end - start)
            private = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
            writable = mmap.PROT_READ | mmap.PROT_WRITE
            if libc.mmap(*place, writable, private, -1, ctypes.c_long(0)) == start:
                ctypes.memmove(start, content, len(content))
                continue
        if libc.mprotect(*place, mmap.PROT_READ):
            raise OSError(ctypes.get_errno(), "shared memory cannot be protected")


def _refuse_outside(event: str, arguments: tuple[Any, ...]) -> None:
    if event in OUTSIDE or event in ("os.kill", "os.killpg"):
        raise NotTracedError("loading a sample uses the network or another process")
