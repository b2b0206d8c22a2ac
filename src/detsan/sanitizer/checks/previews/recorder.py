"""Filling one preview from the batches, the module calls and the outputs of one pass."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from detsan.detection.adapters import DetectionBatch, adapter_for, parse_batch
from detsan.detection.adapters.frames import SizeHW, images_in, original_frames, unpadded_sizes
from detsan.detection.adapters.outputs import parse_output
from detsan.detection.adapters.parts import is_list_of
from detsan.detection.adapters.raw_outputs import decode_output
from detsan.findings import Sample
from detsan.sanitizer import internals
from detsan.sanitizer.attribution.finder import SampleFinder
from detsan.sanitizer.attribution.layout import Layout
from detsan.sanitizer.attribution.result import Attribution
from detsan.sanitizer.checks.previews.copies import copy_annotations, copy_image, is_padded
from detsan.sanitizer.recording.readback import read_values
from detsan.sanitizer.runtime.previews import Preview, PreviewImage

_MAX_IMAGES = 8
_LOADER = "the loader"


class ModuleCall:
    """A call's arguments, and what the adapters find in them. It must not outlive its hook."""

    def __init__(self, module: nn.Module | None, args: Sequence[Any], kwargs: Any) -> None:
        """Without a module, the one argument is a loader's batch."""
        module = None if module is None else _unwrapped(module)
        self.name = None if module is None else type(module).__name__
        self.inputs = [*args, kwargs]
        adapter = None if module is None else adapter_for(module)
        self._known = adapter.parse_call(module, tuple(args), kwargs) if adapter else None
        self.is_known = self._known is not None
        self.images = _readable(images_in(self.inputs))

    def targets(self, images: Sequence[Any]) -> DetectionBatch | None:
        """With their values, if the call has one target for each of the batch's images."""
        found = self._known or parse_batch(self.inputs, images)
        if found is None or not is_list_of(found.targets, Mapping):
            return None
        batch = found.on_host()
        return batch if batch and len(batch.targets) == len(images) else None


class Recorder:
    def __init__(self, preview: Preview, folder: Path, key: object) -> None:
        self.preview, self.folder, self.key = preview, folder, key
        self._batch: list[PreviewImage] = []  # those of the latest batch that there was room for
        self._size = 0  # of that whole batch
        self._output_frames: Sequence[SizeHW] = ()
        self._has_given_targets = False

    @property
    def is_full(self) -> bool:
        return len(self.preview.images) >= _MAX_IMAGES

    def add_batch(self, call: ModuleCall, finder: SampleFinder) -> None:
        """Copy the call's images, with its targets or else with those that their loader served."""
        preview, images = self.preview, call.images
        shown = range(min(len(images), _MAX_IMAGES - len(preview.images)))
        layout = Layout(call.inputs, len(images))
        origins = [_origin(finder, layout, n) for n in shown]
        if preview.is_from_loader and not any(origin.batch for origin in origins):
            self._batch = []  # a dummy input, as for an export
            return
        unpadded: list[Any] = [None] * len(images)
        if sizes := unpadded_sizes(call.inputs):
            heights, widths = read_values(sizes, deferred=False)
            unpadded = list(zip(heights.tolist(), widths.tolist(), strict=True))
        self._batch = [copy_image(images[n], origins[n].samples[0], unpadded[n]) for n in shown]
        self._size, self._has_given_targets = len(images), False
        preview.images += self._batch
        preview.model = preview.model or call.name
        preview.is_from_loader |= any(origin.batch for origin in origins)

        sizes_hw = [tuple(image.shape[1:]) for image in images]
        self._output_frames = original_frames(call.inputs, sizes_hw) or sizes_hw
        if not self.add_targets(call):
            self._add_served_targets(origins)
            self.save()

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
            image.targets = copy_annotations(target, frame if is_original else image.shape[1:])
        self._has_given_targets = True
        self._describe_targets(found, call.name or _LOADER)
        self.save()
        return True

    def add_predictions(self, module: nn.Module, output: Any) -> None:
        if not self._batch or any(image.predictions for image in self._batch):
            return
        found, frames = parse_output(output), self._output_frames
        if found is None or len(found) != self._size:
            sizes_hw = [image.unpadded_hw for image in self._batch]
            found = decode_output(_unwrapped(module), output, sizes_hw)
            frames = [image.shape[1:] for image in self._batch]
        if found:
            for image, own, frame in zip(self._batch, found, frames, strict=False):
                image.predictions = copy_annotations(own, frame)
            self.save()

    def save(self) -> None:
        self.preview.save(self.folder, len(self.preview.images) - len(self._batch))

    def _add_served_targets(self, origins: list[Attribution]) -> None:
        if (served := origins[0].batch) is None:
            return
        loaded = ModuleCall(None, [served.layout().tree], {})
        found = parse_batch(loaded.inputs, loaded.images)
        if not (found := found and found.on_host()):
            return
        for n, (image, origin) in enumerate(zip(self._batch, origins, strict=True)):
            if image.sample.dataset and len(found.targets) == len(served.keys):
                place = image.sample.position if origin.batch is served else None
            else:  # the collate function has dropped samples
                place = n if len(found.targets) == self._size else None
            if place is not None:
                frame = image.shape[1:]
                if place < len(loaded.images):  # the script may have resized the images since
                    size_hw = tuple(loaded.images[place].shape[1:])
                    frame = frame if is_padded(image, size_hw) else size_hw
                image.targets = copy_annotations(found.targets[place], frame)
        self._describe_targets(replace(found, contract=None), _LOADER)

    def _describe_targets(self, found: DetectionBatch, source: str) -> None:
        preview = self.preview
        preview.targets_from, preview.habit = source, found.habit or preview.habit
        preview.convention = found.contract.convention if found.contract else None
        preview.is_rotated = found.is_rotated


def _origin(finder: SampleFinder, layout: Layout, position: int) -> Attribution:
    """The sample at this position of a call, and the batch that served it."""
    origin = finder.holding({position: layout.tensors_of(position)}, layout.size)
    served = origin.batch or finder.batches.newest
    # If the collate function has dropped samples, the sampler's indices name the wrong ones.
    if served and len(images_in([served.layout().tree])) == layout.size < len(served.keys):
        return Attribution(samples=(Sample(position=position),), batch=served)
    return origin


def _unwrapped(module: nn.Module) -> nn.Module:
    module = internals.uncompiled(module)
    return module.module if isinstance(module, nn.DataParallel) else module


def _readable(images: Sequence[Any]) -> Sequence[Any]:
    def has_values(image: Any) -> bool:
        is_real = not isinstance(image, Tensor) or internals.has_values(image)
        return is_real and 0 not in image.shape and "complex" not in str(image.dtype)

    return images if all(map(has_values, images)) else ()
