"""Access to a tensor's values, storage and version counter."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from detsan.sanitizer.internals.devices import is_capturing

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
