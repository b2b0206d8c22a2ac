"""Keeping a step's inputs, so that the step can be run again if it fails."""

import random
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from detsan.sanitizer import internals
from detsan.sanitizer.recording.trees import SMALL, Parts, map_tensors

MAX_BYTES = 256 * 2**20  # the most that one step's large tensors may keep alive


class Snapshot:
    """A tree of tensors as it was. Nothing here keeps an autograd graph alive.

    Small tensors are copied, since scripts change targets in place. Large tensors share their
    memory with the script's, and past `max_bytes` they are held only while the script holds them.
    So is any object with a `__del__`, which may give back a buffer that the script needs.
    """

    def __init__(self, tree: Any, max_bytes: int = MAX_BYTES) -> None:
        self.nbytes, self._max_bytes = 0, max_bytes
        self._large: list[_Large] = []
        self._finalized: list[_Finalized] = []
        self._parts = map_tensors(self._keep, tree, Parts.of, self._keep_weakly)

    @property
    def intact(self) -> bool:
        """Whether the large tensors still exist, unchanged."""
        return self._has_all_objects and all(large.is_intact for large in self._large)

    @property
    def is_whole(self) -> bool:
        """Whether the large tensors still exist, changed or not."""
        return self._has_all_objects and not any(large.get().is_meta for large in self._large)

    @property
    def tree(self) -> Any:
        """The tree, for reading only. A tensor that was freed is replaced by a meta tensor."""
        return _build(self._parts)

    def fresh(self) -> Any:
        """A copy that is safe to hand to the script."""
        return map_tensors(_copy, self.tree)

    def release(self) -> None:
        """From now on, hold large tensors on a device only while the script holds them."""
        for large in self._large:
            large.release()

    def drop_large(self) -> None:
        for large in self._large:
            large.drop()

    @property
    def _has_all_objects(self) -> bool:
        return all(reference() is not None for reference in self._finalized)

    def _keep_weakly(self, leaf: Any) -> Any:
        if not type(leaf).__weakrefoffset__:
            return leaf
        self._finalized.append(reference := _Finalized(leaf))
        return reference

    def _keep(self, tensor: Tensor) -> "Tensor | _Large":
        if tensor.is_nested:  # it has no shape to keep
            return torch.empty(0, device="meta")
        count = tensor.numel()
        if count > SMALL:
            self.nbytes += count * tensor.element_size()
            self._large.append(large := _Large(tensor, weakly=self.nbytes > self._max_bytes))
            return large
        if tensor.requires_grad:
            return tensor.detach().clone().requires_grad_()
        return tensor.clone()


class _Finalized(weakref.ref[Any]):
    """An object with a `__del__`."""


class _Large:
    """A tensor that is shared with the script, and not copied."""

    __slots__ = ("_kept", "_needs_grad", "_original", "_ref", "_shape", "_version")

    def __init__(self, tensor: Tensor, weakly: bool) -> None:
        self._shape, self._needs_grad = tensor.shape, tensor.requires_grad
        # `detach` makes a new object, so the script's own tensor object is freed as usual.
        self._kept = None if weakly else tensor.detach()
        self._ref: Any = weakref.ref(tensor if self._kept is None else self._kept)
        self._version = internals.version_of(tensor)
        # Even a weak reference to a parameter makes `torch.utils.swap_tensors` fail.
        can_release = not (tensor.is_cpu or isinstance(tensor, nn.Parameter))
        self._original = weakref.ref(tensor) if can_release else None

    @property
    def is_intact(self) -> bool:
        return (tensor := self._ref()) is not None and internals.version_of(tensor) == self._version

    def get(self) -> Tensor:
        tensor: Tensor | None = self._ref()
        if tensor is None:
            return torch.empty(self._shape, device="meta")
        return tensor.detach().requires_grad_() if self._needs_grad else tensor

    def release(self) -> None:
        if self._original:
            self._kept, self._ref = None, self._original

    def drop(self) -> None:
        self._kept, self._original, self._ref = None, None, lambda: None


def _build(node: Any) -> Any:
    kind = type(node)
    if kind is _Large:
        return node.get()
    if kind is Parts:
        return Parts(node.kind, node.attributes, _build(node.children)).build()
    if kind is dict:
        return {key: _build(value) for key, value in node.items()}
    if kind is list or kind is tuple:
        return kind(map(_build, node))
    return node() if kind is _Finalized else node


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


@dataclass(frozen=True)
class RandomState:
    cpu: Tensor
    devices: list[Tensor]  # of every CUDA device, since a script need not use the current one
    mps: Tensor | None = None

    @classmethod
    def now(cls) -> "RandomState":
        generators = () if internals.is_capturing() else torch.cuda.default_generators
        devices = [generator.get_state() for generator in generators]
        return cls(torch.get_rng_state(), devices, internals.mps_random_state())

    @property
    def cuda(self) -> Tensor | None:
        return self.devices[torch.cuda.current_device()] if self.devices else None

    def restore(self) -> None:
        torch.set_rng_state(self.cpu)
        for generator, state in zip(torch.cuda.default_generators, self.devices, strict=False):
            generator.set_state(state)
        if self.mps is not None:
            torch.mps.set_rng_state(self.mps)


@contextmanager
def random_state_kept() -> Iterator[None]:
    """Restore the generators of torch, NumPy and Python after the block."""
    of_torch, python, numpy = RandomState.now(), random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        of_torch.restore()
        random.setstate(python)
        np.random.set_state(numpy)
