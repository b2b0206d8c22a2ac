"""Hooks into a DataLoader's iterator."""

import sys
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.utils.data import dataloader

from detsan.runtime.patches import Function, Patches
from detsan.sanitizer.internals.common import need


class LoaderListener(Protocol):
    def pass_began(self, iterator: object, loader: Any) -> None: ...

    def index_drawn(self, iterator: object, draw: Callable[[], Any]) -> Any: ...

    def next_batch(self, iterator: object, fetch: Callable[[], Any]) -> Any: ...

    def loading(self, load: Callable[[], Any]) -> Any:
        """Runs the dataset's own code, in a worker or in the main process."""

    def describe_worker_failure(self, error: BaseException) -> object: ...

    def worker_failed(self, description: object) -> None: ...


def watch_loaders(patches: Patches, listener: LoaderListener) -> None:
    need(dataloader, "_BaseDataLoaderIter")
    base = dataloader._BaseDataLoaderIter
    need(base, "_next_index", "_reset")

    def beginning(original: Function) -> Function:
        def begin(self: object, loader: Any, *args: Any, **kwargs: Any) -> None:
            original(self, loader, *args, **kwargs)
            listener.pass_began(self, loader)

        return begin

    def restarting(original: Function) -> Function:
        def restart(self: object, loader: Any, *args: Any, **kwargs: Any) -> None:
            listener.pass_began(self, loader)  # first, since this draws the workers' first indices
            original(self, loader, *args, **kwargs)

        return restart

    def describing(original: Function) -> Function:
        def describe(self: Any, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            if (error := sys.exc_info()[1]) and torch.utils.data.get_worker_info():
                self.detsan_failure = listener.describe_worker_failure(error)

        return describe

    def announcing(original: Function) -> Function:
        def announce(self: Any) -> None:
            listener.worker_failed(getattr(self, "detsan_failure", None))
            original(self)

        return announce

    fetchers = torch.utils.data._utils.fetch
    for fetcher in (fetchers._MapDatasetFetcher, fetchers._IterableDatasetFetcher):
        patches.wrap(fetcher, "fetch", lambda f: lambda *a: listener.loading(lambda: f(*a)))
    patches.wrap(base, "__init__", beginning)
    patches.wrap(base, "_reset", restarting)
    patches.wrap(base, "_next_index", lambda f: lambda it: listener.index_drawn(it, lambda: f(it)))
    patches.wrap(base, "__next__", lambda f: lambda it: listener.next_batch(it, lambda: f(it)))
    patches.wrap(torch._utils.ExceptionWrapper, "__init__", describing)
    patches.wrap(torch._utils.ExceptionWrapper, "reraise", announcing)


def task_being_sent(iterator: Any) -> int:
    """The number of the task being sent to a worker, one per batch. Always 0 without workers."""
    return int(getattr(iterator, "_send_idx", 0))


def task_is_finished(iterator: Any, task: int) -> bool:
    waiting = getattr(iterator, "_task_info", None)
    return waiting is None or (task < iterator._send_idx and task not in waiting)
