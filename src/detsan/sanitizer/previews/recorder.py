"""Fills one preview with small NumPy copies of a pass's images, targets and predictions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from detsan.detection.adapters import DetectionBatch, parse_batch
from detsan.detection.adapters.outputs import (
    SizeHW,
    decode_output,
    original_frames,
    parse_output,
    unpadded_sizes,
)
from detsan.detection.arrays import dtype_name, is_list_of, to_numpy
from detsan.detection.images import find_images, image_sizes
from detsan.detection.targets.conventions import ConventionInference
from detsan.detection.targets.masks import IdMap
from detsan.findings import Sample
from detsan.sanitizer import internals
from detsan.sanitizer.attribution.finder import Attribution, SampleFinder
from detsan.sanitizer.attribution.layout import Layout
from detsan.sanitizer.previews.saved import Preview, PreviewImage, PreviewObjects, PreviewWriter
from detsan.sanitizer.recording.readback import read_values

_MAX_IMAGES = 8
_MAX_SIDE = 800
_MAX_MASK_SIDE = 512
_MAX_TARGETS = 400
_MAX_PREDICTIONS = 100
_LOADER = "the loader"


class ModuleCall:
    """A module's call, or a loader's batch as one argument. It must not outlive its hook.

    `inputs` are the positional arguments, and then the dict of the keyword arguments.
    """

    def __init__(
        self, module: nn.Module | None, inputs: Sequence[Any], parsed: DetectionBatch | None
    ) -> None:
        self.module, self.inputs, self._parsed = module, inputs, parsed
        self.name = None if module is None else type(internals.unwrapped(module)).__name__
        self.images = _readable(find_images(inputs, any_channels=True))

    def targets(self, images: Sequence[Any]) -> DetectionBatch | None:
        """Return the targets with their values, if the call has one for each of these images."""
        found = self._parsed
        if not (found and (found.contract or len(found.images))):
            found = parse_batch(self.inputs, images)
        if found is None or not is_list_of(found.targets, Mapping):
            return None
        batch = found.on_host()
        return batch if batch and len(batch.targets) == len(images) else None


class Recorder:
    """Copies the batches of one pass, and saves them at once. Copying waits for the device."""

    def __init__(self, preview: Preview, folder: Path, key: object, finder: SampleFinder) -> None:
        self.preview, self.folder, self.key = preview, folder, key
        self._writer, self._finder = PreviewWriter(folder), finder
        self._inference: ConventionInference | None = None  # by which the targets are checked
        self._batch: list[PreviewImage] = []  # those of the latest batch that there was room for
        self._size = 0  # of that whole batch
        self._output_frames: Sequence[SizeHW] = ()
        self._has_given_targets = False

    @property
    def is_full(self) -> bool:
        return len(self.preview.images) >= _MAX_IMAGES

    def add_batch(self, call: ModuleCall) -> None:
        """Copy the call's images, with its targets or else with those that their loader served."""
        preview, images = self.preview, call.images
        shown = range(min(len(images), _MAX_IMAGES - len(preview.images)))
        layout = Layout(call.inputs, len(images))
        origins = [_origin(self._finder, layout, n) for n in shown]
        if preview.is_from_loader and not any(origin.batch for origin in origins):
            self._batch = []  # a dummy input, as for an export
            return
        unpadded: list[Any] = [None] * len(images)
        if sizes := unpadded_sizes(call.inputs):
            heights, widths = read_values(sizes, deferred=False)
            unpadded = list(zip(heights.tolist(), widths.tolist(), strict=True))
        self._batch = [_read_image(images[n], origins[n].samples[0], unpadded[n]) for n in shown]
        self._size, self._has_given_targets = len(images), False
        preview.images += self._batch
        preview.model = preview.model or call.name
        preview.is_from_loader |= any(origin.batch for origin in origins)

        sizes_hw = image_sizes(images)
        self._output_frames = original_frames(call.inputs, sizes_hw) or sizes_hw
        try:
            if not self.add_targets(call):
                self._add_served_targets(origins)
                self.save()
        finally:
            self._writer.release_pixels(preview)

    def add_targets(self, call: ModuleCall, is_final: bool = False) -> bool:
        """Take the first targets that a module gets, unless a known model inside gets others."""
        if not self._batch or (self._has_given_targets and not is_final):
            return False
        # A criterion gets no images, and adapters need only their shapes.
        stand_ins = [SimpleNamespace(shape=self._batch[0].shape)] * self._size
        if (found := call.targets(stand_ins)) is None:
            return False
        # In validation, MMDetection leaves the targets in the original image's pixels too.
        is_original = not (self.preview.is_training or found.contract)
        for image, target, frame in zip(
            self._batch, found.targets, self._output_frames, strict=False
        ):
            image.targets = _copy_objects(target, frame if is_original else image.shape[1:])
        self._has_given_targets = True
        self._describe_targets(found, call.name or _LOADER)
        self._inference = None if call.module is None else self._finder.inferences.get(call.module)
        self.save()
        return True

    def add_predictions(self, module: nn.Module, output: Any) -> None:
        if not self._batch or any(image.predictions for image in self._batch):
            return
        found, frames = parse_output(output), self._output_frames
        if found is None or len(found) != self._size:
            sizes_hw = [image.unpadded_hw for image in self._batch]
            found = decode_output(internals.unwrapped(module), output, sizes_hw)
            frames = [image.shape[1:] for image in self._batch]
        if found:
            for image, fields, frame in zip(self._batch, found, frames, strict=False):
                image.predictions = _copy_objects(fields, frame)
            self.save()

    def save(self) -> None:
        if self.preview.is_training and self._inference and self._inference.count:
            self.preview.inferred_convention = self._inference.convention
        self._writer.save(self.preview)

    def _add_served_targets(self, origins: list[Attribution]) -> None:
        if (served := origins[0].batch) is None:
            return
        loaded = _readable(find_images(served.tree, any_channels=True))
        found = parse_batch(served.tree, loaded)
        if not (found := found and found.on_host()):
            return
        for n, (image, origin) in enumerate(zip(self._batch, origins, strict=True)):
            if image.sample.dataset and len(found.targets) == len(served.keys):
                place = image.sample.position if origin.batch is served else None
            else:  # the collate function has dropped samples
                place = n if len(found.targets) == self._size else None
            if place is not None:
                frame = image.shape[1:]
                if place < len(loaded):  # the script may have resized the images since
                    size_hw = tuple(loaded[place].shape[1:])
                    frame = frame if _is_padded(image, size_hw) else size_hw
                image.targets = _copy_objects(found.targets[place], frame)
        self._describe_targets(replace(found, contract=None), _LOADER)
        self._inference = served.inference

    def _describe_targets(self, found: DetectionBatch, source: str) -> None:
        preview = self.preview
        preview.targets_from = source
        preview.default_convention = found.default_convention or preview.default_convention
        preview.convention = found.contract.convention if found.contract else None
        preview.is_rotated = found.is_rotated


def _origin(finder: SampleFinder, layout: Layout, position: int) -> Attribution:
    """Return the sample at this position of a call, and the batch that served it."""
    origin = finder.holding({position: layout.tensors_of(position)}, layout.size)
    served = origin.batch or finder.batches.newest
    # If the collate function has dropped samples, the sampler's indices name the wrong ones.
    images = find_images(served.tree, any_channels=True) if served else ()
    if served and len(images) == layout.size < len(served.keys):
        return Attribution(samples=(Sample(position=position),), batch=served)
    return origin


def _readable(images: Sequence[Any]) -> Sequence[Any]:
    def has_values(image: Any) -> bool:
        is_real = not isinstance(image, Tensor) or internals.has_values(image)
        return is_real and 0 not in image.shape and "complex" not in str(image.dtype)

    return images if all(map(has_values, images)) else ()


def _read_image(image: Any, sample: Sample, unpadded_hw: SizeHW | None) -> PreviewImage:
    """Read a (C, H, W) image. The result may share its memory."""
    (values,) = read_values([image], deferred=False)
    channels, height, width = values.shape
    finite, (lowest, highest) = values, _range_of(values)
    if not np.isfinite([lowest, highest]).all():
        finite = values[np.isfinite(values)]
        lowest, highest = _range_of(finite)
    return PreviewImage(
        sample,
        _shrunk(values[: 3 if channels >= 3 else 1]),
        (channels, height, width),
        dtype_name(image),
        (lowest, highest),
        values.size - finite.size,
        unpadded_hw or (height, width),
    )


def _copy_objects(fields: Any, frame_hw: SizeHW) -> PreviewObjects | None:
    """Copy a target, or a prediction's best detections. None if it has no table of boxes."""
    boxes = _numbers(fields.get("boxes")) if isinstance(fields, Mapping) else None
    if boxes is None or (boxes.size and boxes.shape[1:] != (4,)):
        return None
    boxes = boxes.reshape(-1, 4)
    labels, scores = (_column(fields.get(key), len(boxes)) for key in ("labels", "scores"))
    if scores is None:
        rows = np.arange(min(len(boxes), _MAX_TARGETS))
    else:
        rows = np.argsort(-scores, kind="stable")[:_MAX_PREDICTIONS]
        scores = scores[rows]
    labels = None if labels is None else labels[rows]
    copy = PreviewObjects(boxes[rows], labels, scores, len(boxes), frame_hw)
    shape = tuple(getattr(fields.get("masks"), "shape", ()))
    if (len(shape) == 3 or shape[1:-2] == (1,)) and 0 not in shape:
        copy.mask_hw, copy.mask_step = shape[-2:], -(-max(shape[-2:]) // _MAX_MASK_SIDE)
        # A target may have more masks than boxes, or fewer, which is worth seeing.
        rows = np.arange(min(shape[0], _MAX_TARGETS)) if scores is None else rows[rows < shape[0]]
        planes = _planes(fields["masks"], rows, copy.mask_step, 0 if scores is None else 0.5)
        copy.masks = np.packbits(planes, axis=-1)
    return copy


def _is_padded(image: PreviewImage, size_hw: SizeHW) -> bool:
    """Whether it is an image of this size with a plain margin, rather than a resized one."""
    shares = np.divide(size_hw, image.shape[1:])
    if (shares > 1).any():
        return False
    rows, columns = np.ceil(shares * image.values.shape[:2]).astype(int) + 1
    margins = image.values[rows:], image.values[:, columns:]
    return all((margin == margin[:1, :1]).all() for margin in margins)


def _range_of(values: NDArray[Any]) -> tuple[float, float]:
    return (float(values.min()), float(values.max())) if values.size else (np.nan, np.nan)


def _shrunk(values: NDArray[Any]) -> NDArray[Any]:
    """Return (C, H, W) values in a size to show, in which each pixel is the mean of a block."""
    if (step := -(-max(values.shape[1:]) // _MAX_SIDE)) == 1:
        return np.ascontiguousarray(values, np.uint8 if values.dtype == np.uint8 else np.float32)
    rows, columns = (min(step, side) for side in values.shape[1:])
    height, width = values.shape[1] // rows, values.shape[2] // columns
    total = np.zeros((len(values), height, width), np.float32)
    with np.errstate(all="ignore"):
        for row, column in np.ndindex(rows, columns):
            total += values[:, row::rows, column::columns][:, :height, :width]
    total /= rows * columns
    return total


def _planes(masks: Any, rows: NDArray[Any], step: int, threshold: float) -> NDArray[np.bool_]:
    if isinstance(masks, IdMap):
        return np.asarray(to_numpy(masks.ids[::step, ::step]) == rows[:, None, None] + 1)
    small = masks[: int(rows.max(initial=0)) + 1, ..., ::step, ::step]
    planes = to_numpy(small > threshold)[rows]
    return np.asarray(planes.reshape(len(rows), *planes.shape[-2:]))


def _numbers(value: Any) -> NDArray[np.float64] | None:
    if isinstance(value, list | tuple):  # of tensors, perhaps on a device
        value = [to_numpy(item) if isinstance(item, Tensor) else item for item in value]
    array = to_numpy(value)
    return array.astype(np.float64) if isinstance(array, np.ndarray) else None


def _column(value: Any, length: int) -> NDArray[np.float64] | None:
    column = _numbers(value)
    return column.ravel() if column is not None and column.size == length else None
