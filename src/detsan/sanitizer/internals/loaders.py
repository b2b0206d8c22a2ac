"""Hooks into a DataLoader's iterator."""

import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Protocol

import torch
from torch.utils.data import BatchSampler, SequentialSampler, dataloader

from detsan.sanitizer.internals.common import need
from detsan.sanitizer.runtime.patches import Function, Patches


class LoaderListener(Protocol):
    def pass_began(self, iterator: object, loader: Any) -> None: ...

    def index_drawn(self, iterator: object, draw: Callable[[], Any]) -> Any: ...

    def next_batch(self, iterator: object, fetch: Callable[[], Any]) -> Any: ...

    def fetch(self, fetch: Function, fetcher: Any, index: Any, is_map_style: bool) -> Any:
        """Runs the dataset's own code, in a worker or in the main process.

        The fetcher has the loader's `dataset` and `collate_fn`. If its `auto_collation` is true,
        the index is a list.
        """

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
    need(fetchers, "_MapDatasetFetcher", "_IterableDatasetFetcher")
    by_index, streaming = fetchers._MapDatasetFetcher, fetchers._IterableDatasetFetcher
    patches.wrap(by_index, "fetch", lambda f: lambda it, index: listener.fetch(f, it, index, True))
    patches.wrap(
        streaming, "fetch", lambda f: lambda it, index: listener.fetch(f, it, index, False)
    )
    patches.wrap(base, "__init__", beginning)
    patches.wrap(base, "_reset", beginning)
    patches.wrap(base, "_next_index", lambda f: lambda it: listener.index_drawn(it, lambda: f(it)))
    patches.wrap(base, "__next__", lambda f: lambda it: listener.next_batch(it, lambda: f(it)))
    patches.wrap(torch._utils.ExceptionWrapper, "__init__", describing)
    patches.wrap(torch._utils.ExceptionWrapper, "reraise", announcing)


def on_worker_start(patches: Patches, action: Callable[[], None]) -> None:
    """Call `action` in each DataLoader worker, before it loads its first batch."""

    def starting(original: Function) -> Function:
        def start(*args: Any, **kwargs: Any) -> None:
            if torch.utils.data.get_worker_info():
                action()
            original(*args, **kwargs)

        return start

    need(torch.utils.data._utils.fetch, "_BaseDatasetFetcher")
    patches.wrap(torch.utils.data._utils.fetch._BaseDatasetFetcher, "__init__", starting)


def has_unforked_workers(iterator: Any) -> bool:
    return any(worker._popen.method != "fork" for worker in getattr(iterator, "_workers", ()))


def stop_workers(iterator: Any) -> None:
    """End the iterator's workers, even those that ignore SIGTERM."""
    if workers := getattr(iterator, "_workers", ()):
        try:
            iterator._shutdown_workers()
        finally:
            for worker in workers:
                worker.kill()
                worker.join()


class _LoaderLike(SimpleNamespace):
    """A subclass, since a loader is held weakly, which a plain namespace cannot be."""


def loader_like(iterator: Any) -> Any:
    """The loader's settings, as its iterator has copied them."""
    return _LoaderLike(
        dataset=iterator._dataset,
        batch_sampler=iterator._index_sampler if iterator._auto_collation else None,
        collate_fn=iterator._collate_fn,
        num_workers=iterator._num_workers,
        prefetch_factor=getattr(iterator, "_prefetch_factor", None),
    )


def tasks_in_flight(iterator: Any) -> dict[int, Any]:
    """The indices that were sent to the workers before we watched, where they can be worked out.

    That needs a sampler that goes in order. With any other they are None.
    """
    sampler = iterator._index_sampler
    in_order = type(sampler) is BatchSampler and type(sampler.sampler) is SequentialSampler
    tasks = getattr(iterator, "_task_info", ())
    if not in_order:
        return dict.fromkeys(tasks)
    indices, size = range(len(sampler.sampler)), sampler.batch_size
    return {task: list(indices[task * size : (task + 1) * size]) for task in tasks}


def task_being_sent(iterator: Any) -> int:
    """The number of the task being sent to a worker, one per batch. Always 0 without workers."""
    return int(getattr(iterator, "_send_idx", 0))


def task_is_finished(iterator: Any, task: int) -> bool:
    waiting = getattr(iterator, "_task_info", None)
    return waiting is None or (task < iterator._send_idx and task not in waiting)
