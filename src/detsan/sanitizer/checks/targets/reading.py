"""Bringing a live batch's targets to the host, with few tensor operations and no waiting."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from detsan.detection.adapters import DetectionBatch
from detsan.detection.images import ImageShape
from detsan.detection.targets import Objects
from detsan.detection.targets.batch import BatchFindings, BatchLayout, MaskProjections, NumpyArrays
from detsan.detection.targets.objects import Contract
from detsan.sanitizer import internals
from detsan.sanitizer.engine.check import Check
from detsan.sanitizer.recording.readback import TorchArrays, plain, read_values

_NO_CONTRACT = Contract(image_max=None)
_MAX_JOINED = 2**21  # elements: copying more masks costs more than the calls that it saves


class _JoiningArrays(TorchArrays):
    """Concatenates each field on its device, so that a batch is a few arrays at any size."""

    def join(self, arrays: list[Any]) -> list[Any]:
        kinds = set(map(type, arrays))
        if len(arrays) < 2 or not all(issubclass(kind, Tensor) for kind in kinds):
            return arrays
        if len({array.device for array in arrays}) > 1:
            return arrays
        if arrays[0].dim() == 3:
            is_small = sum(array.numel() for array in arrays) <= _MAX_JOINED
            if not (is_small and len({array.shape[1:] for array in arrays}) == 1):
                return arrays
        return [torch.cat(arrays if kinds == {Tensor} else list(map(plain, arrays)))]


_ARRAYS = _JoiningArrays(deferred=False)


@dataclass
class HostTargets:
    """A batch's targets on the host. Their shapes have been checked, and their values not yet."""

    batch: DetectionBatch  # it keeps its images and its targets only if it has a contract
    size: int
    result: BatchFindings
    masks: list[Any]  # each image's, on their device. Empty in a step that does not check masks.
    extras: list[Any]  # the values of what else was asked for


class TargetReader:
    """Reads at once on a CPU, and otherwise with the engine's next transfer."""

    def __init__(self, check: Check) -> None:
        self._check = check

    def read(
        self,
        found: DetectionBatch,
        sizes_hw: list[Any],
        then: Callable[[HostTargets], None],
        extras: Sequence[Tensor] = (),
        defer: bool = False,
    ) -> None:
        """Call `then`, unless the values show these to be no targets."""
        if found.unpack or found.contract:
            self._read_by_image(found, sizes_hw, then, extras, defer)
            return
        size, masks = len(found.targets), self._masks_of(found)
        layout = BatchLayout(found.targets, _one_each(sizes_hw, size), _NO_CONTRACT, _ARRAYS)
        batch, count = replace(found, images=(), targets=(), predictions=None), len(layout.to_read)

        def gather(read: list[Any]) -> None:
            then(HostTargets(batch, size, layout.gather(read[:count]), masks, read[count:]))

        self._read_soon([*layout.to_read, *extras], gather, defer)

    def read_masks(
        self, masks: list[Any], objects: Objects, then: Callable[[Objects], None]
    ) -> None:
        """Call `then` with the objects and their masks, if any masks fit their boxes."""
        sizes_hw, counts = objects.image_size_hw.copy(), np.bincount(objects.image).tolist()
        usable = []
        for position in np.flatnonzero(counts).tolist():
            shape = _shape_of(masks[position])
            # Boxes in 0..1 fit masks of any resolution.
            if len(shape) == 3 and (objects.convention.relative or np.isnan(sizes_hw[position, 0])):
                sizes_hw[position] = shape[1:]
            fits = shape == (counts[position], *sizes_hw[position].tolist())
            usable.append(masks[position] if fits else None)
        projections = MaskProjections(usable, list(filter(None, counts)), _ARRAYS)
        sized = replace(objects, image_size_hw=sizes_hw)
        if projections.to_read:
            self._read_soon(
                projections.to_read, lambda read: then(projections.added_to(sized, read))
            )

    def _read_by_image(
        self,
        found: DetectionBatch,
        sizes_hw: list[Any],
        then: Callable[[HostTargets], None],
        extras: Sequence[Tensor],
        defer: bool,
    ) -> None:
        """Read targets that only their values can split by image, or that a bundle may need."""
        contract, values = found.contract or _NO_CONTRACT, found.values_to_read()
        if not (found.contract and len(found.images)):
            shapes = [ImageShape(size) for size in sizes_hw]
            found = replace(found, images=shapes, predictions=None)

        def gather(read: list[Any]) -> None:
            if (batch := found.with_values(read[: len(values)])) is None:
                return
            sizes = _one_each(sizes_hw, len(batch.targets))
            if contract.convention.relative:  # such boxes fit masks of any resolution
                shapes = (_shape_of(target.get("masks"))[1:] for target in batch.targets)
                sizes = [shape or size for shape, size in zip(shapes, sizes, strict=True)]
            layout = BatchLayout(batch.targets, sizes, contract, NumpyArrays())
            result, masks = layout.gather(layout.to_read), self._masks_of(batch)
            batch = batch if batch.contract else replace(batch, targets=())
            then(HostTargets(batch, len(sizes), result, masks, read[len(values) :]))

        self._read_soon([*values, *extras], gather, defer)

    def _masks_of(self, batch: DetectionBatch) -> list[Any]:
        """Return each image's masks, in sampled steps only: reducing them is slow."""
        if not self._check.engine.state.is_sampled:
            return []
        masks = [t.get("masks") if isinstance(t, Mapping) else None for t in batch.targets]
        return masks if any(stack is not None for stack in masks) else []

    def _read_soon(
        self, values: list[Any], then: Callable[[list[Any]], None], defer: bool = False
    ) -> None:
        tensors = [value for value in values if isinstance(value, Tensor)]
        if not all(map(internals.has_values, tensors)):
            return
        if not defer and all(tensor.is_cpu for tensor in tensors):
            then(read_values(values, deferred=False))
        else:  # the script may change its targets before the read
            copies = [plain(v).clone() if isinstance(v, Tensor) else v for v in values]
            self._check.read(copies, then)


def image_ranges(images: Any) -> list[Tensor]:
    """Return one (B, 2) tensor of each image's lowest and highest value, if they are floats."""
    if not (len(images) and isinstance(images[0], Tensor) and images[0].is_floating_point()):
        return []
    if isinstance(images, Tensor):
        return [torch.stack(plain(images).flatten(1).aminmax(dim=1), 1)]
    return [torch.stack([torch.stack(plain(image).aminmax()) for image in images])]


def _one_each(sizes_hw: list[Any], count: int) -> list[Any]:
    return sizes_hw if len(sizes_hw) == count else [None] * count


def _shape_of(masks: Any) -> tuple[int, ...]:
    return tuple(getattr(masks, "shape", ()))
