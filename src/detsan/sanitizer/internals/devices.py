"""Devices and their streams, and the values, storage and version of a tensor."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from operator import attrgetter
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from detsan.sanitizer.runtime.imports import when_imported
from detsan.sanitizer.runtime.patches import Function, Patches

_StreamKey = tuple[int, int, int]  # a `Stream` object takes much longer to get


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


class Captures:
    """Keeps a thread of ours away from CUDA while any other thread captures a graph.

    In torch's default mode, even a query of an event ends a capture with an error.
    """

    def __init__(self, patches: Patches) -> None:
        self._lock = threading.Lock()
        self._graphs: set[int] = set()
        patches.wrap(torch.cuda.CUDAGraph, "capture_begin", self._beginning)
        patches.wrap(torch.cuda.CUDAGraph, "capture_end", self._ending)

    @contextmanager
    def postponed(self) -> Iterator[bool]:
        """Let no capture begin in this block. Yields False if one has begun already."""
        with self._lock:
            yield not self._graphs

    def _beginning(self, original: Function) -> Function:
        def begin(graph: object, /, *args: Any, **kwargs: Any) -> None:
            with self._lock:
                original(graph, *args, **kwargs)
                self._graphs.add(id(graph))

        return begin

    def _ending(self, original: Function) -> Function:
        def end(graph: object, /, *args: Any, **kwargs: Any) -> None:
            try:
                original(graph, *args, **kwargs)
            finally:
                self._graphs.discard(id(graph))

        return end


class Streams:
    """The streams that write what we will read. CUDA does not order one stream after another."""

    def __init__(self) -> None:
        self._noted: set[_StreamKey] = set()
        self._of_step: _StreamKey | None = None

    @property
    def are_in_use(self) -> bool:
        return bool(self._noted or self._of_step)

    def note(self, values: Iterable[Any]) -> None:
        """Note the current streams of the devices of these tensors, until the next `wait`."""
        for value in values:
            if isinstance(value, Tensor) and value.is_cuda:
                self._noted.add(torch._C._cuda_getCurrentStream(value.get_device()))

    def note_step(self) -> None:
        """Note the current stream for every later `wait`. It writes the losses and the weights."""
        if torch.cuda.is_initialized():
            self._of_step = torch._C._cuda_getCurrentStream(torch._C._cuda_getDevice())

    def wait(self) -> None:
        """Make the current streams wait for the noted ones. The host does not wait."""
        if self._of_step:
            self._noted.add(self._of_step)
        while self._noted:
            stream_id, index, kind = key = self._noted.pop()
            if key != torch._C._cuda_getCurrentStream(index):
                other = torch.cuda.Stream(stream_id=stream_id, device_index=index, device_type=kind)
                torch.cuda.current_stream(index).wait_stream(other)


class _SyncDebugPause:
    """Turns off `torch.cuda.set_sync_debug_mode`, which is one setting for all threads."""

    def __init__(self) -> None:
        self.blocks = self._mode = 0
        self._lock = threading.RLock()  # the garbage collector may call us at any point

    def __enter__(self) -> None:
        with self._lock:
            self.blocks += 1
            if mode := _sync_debug_mode():
                self._mode = mode
                torch._C._cuda_set_sync_debug_mode(0)

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self.blocks -= 1
            if not self.blocks:
                torch._C._cuda_set_sync_debug_mode(_sync_debug_mode() or self._mode)
                self._mode = 0


_sync_debug_mode = getattr(torch._C, "_cuda_get_sync_debug_mode", int)  # 0 without CUDA
_pause, _no_pause = _SyncDebugPause(), nullcontext()


def forbids_waits() -> bool:
    """Whether the script has asked for a warning or an error at each wait for a device."""
    return bool(_sync_debug_mode() or _pause.blocks)


def waits_allowed() -> AbstractContextManager[None]:
    """A block of our own work, whose waits for a device are not counted as the script's."""
    return _pause if forbids_waits() else _no_pause


def mps_random_state() -> Tensor | None:
    """The state of the generator of Apple's GPU. None without one, and in a forked child."""
    if not torch.backends.mps.is_built() or torch.mps._is_in_bad_fork():
        return None
    return torch.mps.get_rng_state() if torch.backends.mps.is_available() else None


_SMALL_ON_AVERAGE = 2048  # elements


def has_values(tensor: Any) -> bool:
    """Whether the values can be read. False for fake or meta tensors, or in CUDA graph capture."""
    if type(tensor) is not Tensor and (
        not isinstance(tensor, Tensor) or type(tensor).__module__.startswith("torch._subclasses")
    ):
        return False
    return tensor.is_cpu or not (tensor.is_meta or (tensor.is_cuda and is_capturing()))


def version_of(tensor: Tensor) -> int:
    """The tensor's version counter, which increases with each in-place write."""
    return 0 if tensor.is_inference() else tensor._version


# As `version_of`, and faster, for a tensor that was not made in inference mode.
version_counter: Callable[[Tensor], int] = attrgetter("_version")


def storage_key(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def is_alias(one: Tensor, other: Tensor) -> bool:
    return (storage_key(one), one.storage_offset()) == (storage_key(other), other.storage_offset())


def value_range(tensor: Tensor) -> Tensor:
    """The minimum and the maximum as one tensor, from one kernel."""
    both = tensor.new_empty(2)
    torch.aminmax(tensor, out=both.unbind())
    return both


def norms(tensors: list[Tensor]) -> Sequence[Tensor]:
    """Norms that cover all of these tensors, which are on one device."""
    # A CPU has no fused kernel, and one call costs it as much as copying thousands of values.
    if tensors[0].is_cpu and sum(map(Tensor.numel, tensors)) < _SMALL_ON_AVERAGE * len(tensors):
        tensors = [torch._C._nn.flatten_dense_tensors(tensors)]
    return torch._foreach_norm(tensors)


def local_values(gradient: Tensor) -> Tensor:
    """The dense values that this process holds of a sparse or sharded gradient."""
    if type(gradient) is Tensor and not gradient.is_sparse:
        return gradient
    if gradient.is_sparse:
        return gradient._values()
    return getattr(gradient, "_local_tensor", gradient)
