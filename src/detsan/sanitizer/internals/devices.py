"""CUDA's streams, graphs and random generators."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from detsan.runtime.import_hooks import when_imported
from detsan.runtime.patches import Function, Patches


class _GraphTrees(threading.local):
    is_warming_up = False


_graph_trees = _GraphTrees()


def is_capturing() -> bool:
    """Whether a CUDA graph is being built. Then nothing may be read, or allocated and kept."""
    if not torch.cuda.is_initialized():
        return False
    return _graph_trees.is_warming_up or torch.cuda.is_current_stream_capturing()


def watch_graph_trees(patches: Patches) -> None:
    """torch.compile's CUDA graphs have a warm-up that is no capture, but uses the graph's pool."""

    def noting(original: Function) -> Function:
        @contextmanager
        def use_pool(*args: Any, **kwargs: Any) -> Iterator[None]:
            with original(*args, **kwargs):
                outer, _graph_trees.is_warming_up = _graph_trees.is_warming_up, True
                try:
                    yield
                finally:
                    _graph_trees.is_warming_up = outer

        return use_pool

    def patch(trees: ModuleType) -> None:
        if hasattr(trees, "_use_cuda_memory_pool_manager"):
            patches.wrap(trees, "_use_cuda_memory_pool_manager", noting)

    patches.callback(when_imported("torch._inductor.cudagraph_trees", patch))


def current_stream_key(tensor: Tensor) -> tuple[int, int, int]:
    """The stream of the tensor's device. A `Stream` object takes much longer to get."""
    return torch._C._cuda_getCurrentStream(tensor.get_device())


def wait_for_streams(keys: set[tuple[int, int, int]]) -> None:
    """Make the current streams wait for these, and empty the set. The host does not wait."""
    while keys:
        stream_id, index, kind = key = keys.pop()
        if key != torch._C._cuda_getCurrentStream(index):
            other = torch.cuda.Stream(stream_id=stream_id, device_index=index, device_type=kind)
            torch.cuda.current_stream(index).wait_stream(other)
