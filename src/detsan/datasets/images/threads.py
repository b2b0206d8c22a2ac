"""Works on many images at once. The decoders release the GIL."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from detsan.datasets.images.failures import machine_failures

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_THREADS = 8
_ITEMS_PER_TASK = 16


def in_threads(work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Like `map`, but in threads."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = min(cores or 1, _MAX_THREADS)
    step = min(len(items) // threads + 1, _ITEMS_PER_TASK)
    tasks = (items[start : start + step] for start in range(0, len(items), step))
    with machine_failures("the images"), ThreadPoolExecutor(threads) as pool:
        for results in pool.map(lambda task: list(map(work, task)), tasks):
            yield from results
