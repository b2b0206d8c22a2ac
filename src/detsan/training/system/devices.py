"""Choosing the device, the precision and the number of DataLoader workers."""

from contextlib import suppress
from pathlib import Path

import torch

from detsan.training.options import Precision
from detsan.training.system.cluster import usable_cores
from detsan.training.system.workers import start_method

_MAX_WORKERS = 8
_MAX_SPAWNED_WORKERS = 4  # each imports torch, and shares no memory with the others
_BF16_FLAGS = {"avx512_bf16", "amx_bf16"}  # without these, bf16 is slower than float32


def choose_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def fastest_precision() -> Precision:
    if torch.cuda.is_available():
        return "bf16" if torch.cuda.get_device_capability()[0] >= 8 else "fp16"
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        with suppress(OSError):
            if _BF16_FLAGS & set(Path("/proc/cpuinfo").read_text().split()):
                return "bf16"
    return "fp32"


def loader_workers(local_ranks: int) -> int:
    if choose_device().type == "cpu":
        return 0  # the model already uses every core, so workers would only slow it down
    most = _MAX_WORKERS if start_method() == "fork" else _MAX_SPAWNED_WORKERS
    return max(1, min(most, usable_cores() // local_ranks - 1))
