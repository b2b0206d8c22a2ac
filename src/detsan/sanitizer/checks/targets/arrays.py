"""Preparing a live batch for the target rules, without reading its images or its masks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from detsan.detection.adapters import DetectionBatch
from detsan.detection.targets.batch import BatchCheck, NumpyArrays
from detsan.detection.targets.contract import Contract
from detsan.sanitizer.recording.readback import plain


class _WithoutMasks(NumpyArrays):
    def project(self, masks: Any) -> Sequence[Any]:
        return ()


WITHOUT_MASKS = _WithoutMasks()


def begin_check(batch: DetectionBatch, contract: Contract, arrays: NumpyArrays) -> BatchCheck:
    """The rules on the batch's targets, without its images' values."""
    sizes: list[Any] = [None] * len(batch.targets)
    if len(batch.images) == len(sizes):
        sizes = [tuple(image.shape[-2:]) for image in batch.images]
    if contract.convention.relative:  # such boxes fit masks of any resolution
        masks = (target.get("masks") for target in batch.targets)
        sizes = [tuple(getattr(m, "shape", ())[1:]) or s for m, s in zip(masks, sizes, strict=True)]
    return BatchCheck((), batch.targets, contract, arrays, sizes)


def image_ranges(images: Any) -> list[Tensor]:
    """One (B, 2) tensor of each image's lowest and highest value, or none for integer images."""
    if not (
        len(images) and all(isinstance(i, Tensor) and i.is_floating_point() for i in images[:1])
    ):
        return []
    if isinstance(images, Tensor):
        return [torch.stack(plain(images).flatten(1).aminmax(dim=1), 1)]
    return [torch.stack([torch.stack(plain(image).aminmax()) for image in images])]


def shapes_of(images: Any) -> list[Any]:
    """Objects with only the images' shapes."""
    if hasattr(images, "shape"):
        return [_Shape(tuple(images.shape[1:]))] * len(images)
    return [_Shape(tuple(image.shape)) for image in images]


@dataclass(frozen=True, slots=True)
class _Shape:
    shape: tuple[int, ...]


def as_tensors(target: Mapping[str, Any]) -> dict[str, Tensor]:
    arrays = {key: value for key, value in target.items() if isinstance(value, np.ndarray | Tensor)}
    return {key: torch.as_tensor(value) for key, value in arrays.items()}
