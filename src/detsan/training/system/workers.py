"""Starting and ending the trainer's DataLoader workers."""

import multiprocessing
import sys
import weakref
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from detsan.sanitizer import internals
from detsan.training.system.signals import ignore_stop_signals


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
