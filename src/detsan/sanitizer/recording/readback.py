"""Copying values to the CPU. Each read stalls a GPU, so many values are read at once."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from detsan.detection.targets.batch import NumpyArrays
from detsan.detection.targets.masks import IdMap
from detsan.sanitizer import internals


def plain(tensor: Tensor) -> Tensor:
    """The tensor without its graph, and without a subclass such as torchvision's BoundingBoxes."""
    if type(tensor) is not Tensor:
        tensor = tensor.as_subclass(Tensor)
    return tensor.detach() if tensor.requires_grad else tensor


def read_arrays(tensors: Sequence[Tensor], together: bool) -> list[NDArray[Any]]:
    """Tensors as arrays: in one transfer per device with `together`, otherwise one by one."""
    tensors = [plain(t).float() if t.dtype is torch.bfloat16 else plain(t) for t in tensors]
    if not together:
        return [(tensor if tensor.is_cpu else tensor.cpu()).numpy() for tensor in tensors]
    arrays: dict[int, NDArray[Any]] = {}
    for members in _group(tensors, lambda tensor: tensor.device):
        # As bytes, tensors of any dtype can be joined, and none loses precision.
        data = torch.cat([_as_bytes(tensors[n]) for n in members]).cpu().numpy()
        start = 0
        for n in members:
            dtype = _numpy_dtype(tensors[n].dtype)
            arrays[n] = np.ndarray(tensors[n].shape, dtype, data, start)
            start += arrays[n].nbytes
    return [arrays[n] for n in range(len(tensors))]


def read_values(values: Sequence[Any], deferred: bool) -> list[NDArray[Any]]:
    """Tensors and arrays as arrays. With `deferred`, a CPU is read in the same way as a GPU."""
    tensors = [value for value in values if isinstance(value, Tensor)]
    together = len(tensors) > 1 and (deferred or not all(tensor.is_cpu for tensor in tensors))
    arrays = iter(read_arrays(tensors, together))
    return [next(arrays) if isinstance(value, Tensor) else np.asarray(value) for value in values]


def read_scalars(scalars: Sequence[Tensor]) -> list[Any]:
    """Many 0-dimensional tensors as Python numbers, in one transfer per device."""
    groups = _group(scalars, lambda scalar: (scalar.device, scalar.dtype))
    stacks = [torch.stack([scalars[n] for n in members]) for members in groups]
    values: list[Any] = [None] * len(scalars)
    for members, array in zip(groups, read_arrays(stacks, len(stacks) > 1), strict=True):
        for n, value in zip(members, array.tolist(), strict=True):
            values[n] = value
    return values


def all_finite(tensors: Sequence[Tensor]) -> bool:
    floats = [plain(internals.local_values(t)) for t in tensors if t.is_floating_point()]
    return all(read_scalars([tensor.isfinite().all() for tensor in floats]))


def _as_bytes(tensor: Tensor) -> Tensor:
    # A one-element tensor is contiguous at any stride, but viewing it as bytes needs stride 1.
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


@cache
def _numpy_dtype(dtype: torch.dtype) -> "np.dtype[Any]":
    return np.dtype(str(dtype).removeprefix("torch."))


def _group(tensors: Sequence[Tensor], key: Any) -> list[list[int]]:
    groups: dict[Any, list[int]] = defaultdict(list)
    for n, tensor in enumerate(tensors):
        groups[key(tensor)].append(n)
    return list(groups.values())


class TorchArrays(NumpyArrays):
    """The reductions that the target rules need, run on the tensors' own device."""

    def __init__(self, deferred: bool) -> None:
        self._deferred = deferred

    def value_range(self, array: Any) -> Sequence[Any]:
        if not isinstance(array, Tensor):
            return super().value_range(array)
        return torch.aminmax(plain(array))

    def project(self, masks: Any) -> Sequence[Any]:
        if isinstance(masks, IdMap) and isinstance(masks.ids, Tensor):
            return _project_ids(plain(masks.ids), masks.count)
        if not isinstance(masks, Tensor):
            return super().project(masks)
        masks = plain(masks)
        masks = masks.view(torch.uint8) if masks.dtype == torch.bool else masks
        projections = masks.amax(2), masks.amax(1)
        if masks.dtype == torch.uint8:
            return projections
        lowest = masks.amin((1, 2))
        if not masks.is_floating_point():
            return (*projections, lowest, torch.zeros_like(lowest))
        return (*projections, lowest, masks.frac().amax((1, 2)) != 0)

    def read(self, arrays: list[Any]) -> list[NDArray[Any]]:
        return read_values(arrays, self._deferred)


def _project_ids(ids: Tensor, count: int) -> tuple[Tensor, Tensor]:
    planes = ids == torch.arange(1, count + 1, device=ids.device)[:, None, None]
    return planes.any(2).view(torch.uint8), planes.any(1).view(torch.uint8)


def sample_pixels(images: Tensor) -> Tensor:
    """A copy of 32 to 63 evenly spaced rows and columns of (..., H, W). It takes one kernel."""
    down, across = (max(side // 32, 1) for side in images.shape[-2:])
    return plain(images)[..., down // 2 :: down, across // 2 :: across].clone()
