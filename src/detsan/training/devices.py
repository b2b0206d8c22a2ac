"""Choosing the device and the precision, and starting and ending DataLoader workers."""

import multiprocessing
import re
import sys
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from detsan.errors import DetsanError
from detsan.findings import counted
from detsan.sanitizer import internals
from detsan.training.options import Precision
from detsan.training.ranks import ignore_stop_signals, usable_cores

_MAX_WORKERS = 8
_MAX_SPAWNED_WORKERS = 4  # each imports torch, and shares no memory with the others
_BF16_FLAGS = {"avx512_bf16", "amx_bf16"}  # without these, bf16 is slower than float32


def choose_device(wanted: str | int | torch.device | None = None) -> torch.device:
    """Return the `wanted` device, where a number means a GPU. None means a GPU if there is one."""
    if wanted is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    name = f"cuda:{wanted}" if str(wanted).isdecimal() else str(wanted)
    if name in ("cpu", "cpu:0"):
        return torch.device("cpu")
    if not (match := re.fullmatch(r"cuda(?::(0|[1-9][0-9]*))?", name)):
        raise DetsanError(f"the device must be cpu, cuda or cuda:N, not {name!r}")
    if not torch.cuda.is_available():
        reason = "sees no GPU" if torch.backends.cuda.is_built() else "was built without CUDA"
        raise DetsanError(f"cannot use {name}, since this PyTorch {reason}: use the device cpu")
    if int(match[1] or 0) >= (count := torch.cuda.device_count()):
        raise DetsanError(
            f"cannot use {name}: this process sees {counted(count, 'GPU')}, numbered from cuda:0"
        )
    return torch.device(name)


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


def start_method() -> str:
    """Return "fork" on Linux, even from Python 3.14 on, unless the program has chosen "spawn"."""
    can_fork = sys.platform == "linux" and multiprocessing.get_start_method(True) != "spawn"
    return "fork" if can_fork else "spawn"


class Loader(DataLoader[Any]):
    """Serves the items of a dataset that makes whole batches itself.

    Its workers ignore SIGTERM, with which Python ends them at exit. So its owner must stop them.
    """

    def __init__(
        self, batches: Dataset[Any], sampler: DistributedSampler[Any], workers: int, is_ours: bool
    ) -> None:
        """A user's dataset may change between epochs, so it keeps torch's defaults."""
        method = start_method() if workers and is_ours else None
        super().__init__(
            batches,
            batch_size=None,
            sampler=sampler,
            collate_fn=_identity,
            num_workers=workers,
            worker_init_fn=ignore_stop_signals,
            pin_memory=torch.cuda.is_available(),
            multiprocessing_context=method,
            persistent_workers=method == "spawn",  # these take seconds to start
        )
        self.set_epoch = sampler.set_epoch
        self._passes: weakref.WeakSet[Any] = weakref.WeakSet()

    def __iter__(self) -> Any:
        self._passes.add(iterator := super().__iter__())
        return iterator

    def stop_workers(self) -> None:
        for iterator in list(self._passes):
            internals.stop_workers(iterator)


def _identity(batch: Any) -> Any:
    return batch
