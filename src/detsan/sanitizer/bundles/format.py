"""Storing nested tensors as JSON and NumPy arrays, so that reading a bundle runs no code."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from detsan.sanitizer.recording.readback import plain
from detsan.sanitizer.recording.trees import children

VERSION = 1
MANIFEST, TENSORS, PICTURE = "bundle.json", "tensors.npz", "sample.png"

_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_MAX_DEPTH = 8


class Packer:
    """Packs nested tensors. Once the size limit is reached, only shapes and dtypes are kept."""

    def __init__(self, cap_bytes: int) -> None:
        self.arrays: dict[str, NDArray[Any]] = {}
        self.left_out = 0
        self._room = cap_bytes
        self._names: dict[tuple[Any, ...], str] = {}
        self._alive: list[Tensor] = []  # kept so that no memory address is reused

    def pack(self, node: Any, depth: int = 0) -> Any:
        if isinstance(node, np.ndarray) and node.dtype.kind in "biuf":
            return self._pack_tensor(torch.from_numpy(node.copy())) | {"numpy": True}
        if isinstance(node, Tensor):
            return self._pack_tensor(node)
        if isinstance(node, float) and not math.isfinite(node):
            return {"float": str(node)}
        if node is None or isinstance(node, bool | int | float | str):
            return node
        if isinstance(node, _CONSTANTS):
            return {"torch": str(node).removeprefix("torch.")}
        if isinstance(node, torch.device):
            return {"device": str(node)}
        if depth < _MAX_DEPTH and isinstance(node, list | tuple):
            return [self.pack(item, depth + 1) for item in node]
        if depth < _MAX_DEPTH and (isinstance(node, Mapping) or children(node)):
            return {"dict": {str(k): self.pack(v, depth + 1) for k, v in children(node).items()}}
        return {"unsaved": type(node).__name__}

    def _pack_tensor(self, tensor: Tensor) -> dict[str, Any]:
        record = {"shape": list(tensor.shape), "dtype": str(tensor.dtype).removeprefix("torch.")}
        return record | {"tensor": self._store(plain(tensor))}

    def _store(self, tensor: Tensor) -> str | None:
        readable = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized)
        identity = (
            (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype) if readable else ()
        )
        if identity not in self._names:
            values = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
            size = values.numel() * values.element_size()
            if not readable or size > self._room:
                self.left_out += 1
                return None
            self._room -= size
            self._alive.append(tensor)
            self._names[identity] = str(len(self.arrays))
            self.arrays[self._names[identity]] = values.cpu().numpy()
        return self._names[identity]


def unpack(node: Any, arrays: Mapping[str, NDArray[Any]]) -> Any:
    """Rebuild packed data on the CPU. A tensor that was left out becomes zeros, using no memory."""
    if isinstance(node, list):
        return [unpack(item, arrays) for item in node]
    if not isinstance(node, dict):
        return node
    if "dict" in node:
        return {key: unpack(value, arrays) for key, value in node["dict"].items()}
    if "tensor" in node:
        dtype = _constant(node["dtype"])
        if node["tensor"] is None:
            return torch.zeros((), dtype=dtype).expand(node["shape"])
        array = arrays[node["tensor"]]
        return array if node.get("numpy") else torch.from_numpy(array).to(dtype)
    if "float" in node:
        return float(node["float"])
    if "torch" in node:
        return _constant(node["torch"])
    return torch.device("cpu") if "device" in node else None


def _constant(name: str) -> Any:
    value = vars(torch).get(name)
    if not isinstance(value, _CONSTANTS):
        raise ValueError(f"{name!r} is not a dtype, layout or memory format")
    return value
