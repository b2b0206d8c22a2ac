"""Simulated CUDA devices for torch's own CUDA build. See README.md.

Importing this starts the simulation if FAKECUDA_DEVICES is set, and else does nothing, so one
script serves for a simulated and for a real device. Import it before torch.
"""

import os

from fakecuda import runtime
from fakecuda.runtime import (
    UnavailableError,
    asserts,
    device_assert,
    is_active,
    launches,
    stall,
    total,
    waits,
)

__all__ = [
    "UnavailableError",
    "asserts",
    "device_assert",
    "is_active",
    "launches",
    "stall",
    "start",
    "total",
    "waits",
]


def start():
    """Simulate devices in this process, and in any child process that imports this package."""
    if is_active():
        return
    runtime.load()
    os.environ.setdefault("FAKECUDA_DEVICES", "2")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ["TORCH_DISABLE_NATIVE_JIT"] = "1"  # compiling a kernel needs a real driver
    from fakecuda import kernels

    kernels.install()


if os.environ.get("FAKECUDA_DEVICES"):
    start()
