"""Building and loading shim.c, the stand-in for the CUDA runtime, and reading its counters."""

import ctypes
import os
import shutil
import subprocess
import sys
from collections import Counter
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path

_HERE = Path(__file__).parent
_BUILD = _HERE.parents[1] / "build" / "fakecuda"
_NAME = "libcuda.so.1"  # torch opens the driver by this name, and gets the shim
# The runtime's headers come with torch's CUDA wheel, and those that they include with Triton's.
_HEADERS = {"nvidia": "cu13/include", "triton": "backends/nvidia/include"}
_NOT_CALLERS = (str(_HERE), f"{os.sep}torch{os.sep}", "internals/dispatcher.py")

launches = Counter()  # by "file:line" of the Python code that caused them
waits = Counter()  # of the host for the device, likewise
asserts = []  # the kernels that have refused their values
shim = None


class UnavailableError(Exception):
    """This machine lacks something that the simulation needs."""


def is_active():
    return shim is not None


def total(name):
    """How many "launches", "syncs", "copies" or "strays" this process has made so far."""
    return ctypes.c_long.in_dll(shim, f"fake_{name}").value


def device_assert():
    """Assert as an unguarded kernel would. The next wait fails, and so does every later call."""
    ctypes.c_int.in_dll(shim, "fake_pending").value = 1


def stall(seconds):
    """Keep the device busy, as a collective does whose peer is late. This call returns at once."""
    shim.fake_stall(ctypes.c_double(seconds))


def caller():
    """The "file:line" that asked for the current operator, or "autograd" in autograd's thread."""
    frame = sys._getframe(1)
    while frame and _only_forwards(frame.f_code):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "autograd"


def _only_forwards(code):
    is_wrapper = "original" in code.co_freevars  # detsan's name for the function that it wraps
    return is_wrapper or any(part in code.co_filename for part in _NOT_CALLERS)


@ctypes.CFUNCTYPE(None)
def _count_wait():
    waits[caller()] += 1


def load():
    """Load the shim globally, so that torch's libraries bind to it and not to CUDA's."""
    global shim
    if "torch" in sys.modules:
        raise RuntimeError("fakecuda must be started before torch is imported")
    shim = ctypes.CDLL(str(_build()), mode=ctypes.RTLD_GLOBAL)
    callback = ctypes.cast(_count_wait, ctypes.c_void_p)
    ctypes.c_void_p.in_dll(shim, "fake_on_sync").value = callback.value


def _build():
    if sys.platform != "linux":
        raise UnavailableError("it needs Linux")
    source, headers = _HERE / "shim.c", [_find_headers(package) for package in _HEADERS]
    key = sha256(source.read_bytes() + (headers[0] / "driver_types.h").read_bytes()).hexdigest()
    library = _BUILD / key[:16] / _NAME
    if library.exists():
        return library
    if not shutil.which("gcc"):
        raise UnavailableError("it needs gcc")
    library.parent.mkdir(parents=True, exist_ok=True)
    draft = library.with_name(f"draft-{os.getpid()}")  # two processes may build at once
    flags = ["-O1", "-shared", "-fPIC", f"-Wl,-soname,{_NAME}", *(f"-I{h}" for h in headers)]
    # A compile error is a bug of ours, and must not become a reason to skip the tests.
    subprocess.run(["gcc", *flags, "-o", draft, source, "-ldl"], check=True)
    return draft.replace(library)


def _find_headers(package):
    spec = find_spec(package)
    for root in spec.submodule_search_locations if spec else ():
        if (folder := Path(root, _HEADERS[package])).is_dir():
            return folder
    raise UnavailableError("it needs torch's default wheel, for CUDA 13")
