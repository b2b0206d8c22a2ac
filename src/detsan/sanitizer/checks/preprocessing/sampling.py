"""Sampling a model's input in training and in evaluation, and comparing the two."""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from types import CodeType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from detsan.detection.adapters import DetectionBatch, adapter_for
from detsan.detection.adapters.adapter import library_of
from detsan.detection.adapters.torchvision import TorchvisionAdapter, resize_factors
from detsan.detection.arrays import Floats, is_list_of
from detsan.detection.boxes import BoxConvention
from detsan.detection.images import find_images, image_sizes
from detsan.sanitizer import internals
from detsan.sanitizer.checks.preprocessing.geometry import compare_geometry
from detsan.sanitizer.checks.preprocessing.images import GivenBoxes, SampledImage
from detsan.sanitizer.checks.preprocessing.values import compare_colors, compare_values
from detsan.sanitizer.engine.check import Check
from detsan.sanitizer.engine.events import Forward
from detsan.sanitizer.engine.pending import PendingFinding
from detsan.sanitizer.engine.reading import read_boxes
from detsan.sanitizer.recording.readback import sample_pixels
from detsan.sanitizer.recording.stacks import Stack
from detsan.sanitizer.recording.timeline import LoaderPass, StepInfo
from detsan.sanitizer.recording.trees import tensors_in
from detsan.sanitizer.recording.user_names import mentions_uninitialized_memory
from detsan.sanitizer.runtime.ownership import owner_of

_Kind = tuple[type, tuple[tuple[int, ...], ...]]  # a class, and shapes of weights

_PADDED_TO = (1, 16, 32, 64)
_IMAGES_PER_CALL = 8
_ENOUGH_IMAGES = 64  # of each side. After these, fewer steps of training are sampled.
_MAX_IMAGES = 96
_MIN_TRAINING_IMAGES = 4
_MAX_EVALUATIONS = 8
_MIN_CALLS = 4
_MAX_BOXES = 64  # of one image
_MAY_BE_WARM_UP = "Ignore this if the call is a warm-up on uninitialized memory (torch.empty)."


@dataclass(eq=False)
class _ImageSample:
    """The latest images of one side, each once."""

    images: dict[int, SampledImage] = field(default_factory=dict)
    images_seen: int = 0

    def add(self, image: SampledImage) -> None:
        self.images[hash(image.pixels.tobytes())] = image
        if len(self.images) > _MAX_IMAGES:
            del self.images[next(iter(self.images))]


@dataclass(eq=False)
class _Evaluation(_ImageSample):
    """The images that one line of the script takes from one dataset, or from no loader."""

    training: _ImageSample | None = None
    stack: Stack = field(default_factory=list)
    step_info: StepInfo | None = None
    has_loader: bool = False
    calls: int = 0  # that brought a new image
    compared: int = 0  # the number of images at the latest comparison


@dataclass
class _SampledCall:
    """A call that is being sampled. Its images are those of the innermost model that got any."""

    evaluation: _Evaluation | None  # None in training
    loader_pass: LoaderPass | None
    parts: set[int] = field(default_factory=set)  # that may be the model
    convolution: int = 0
    unwatch: Callable[[], None] = lambda: None
    boxes: list[GivenBoxes] = field(default_factory=list)
    model: "weakref.ref[nn.Module] | None" = None
    pixels: list[Tensor] = field(default_factory=list)
    sizes_hw: list[tuple[int, int]] = field(default_factory=list)
    convolved_hw: tuple[int, ...] | None = None
    lock: threading.RLock = field(default_factory=threading.RLock)  # replicas run in threads


@dataclass
class _Loop:
    sampled: _SampledCall | None = None
    images_seen: int = 0  # in training, since the latest optimizer was built
    evaluated: tuple[Any, Any] = None, None  # the latest batch, and the first line to evaluate it


class PreprocessingCheck(Check):
    """Compares the images that a model is evaluated on with those that it was trained on."""

    runs_under_trainer = False

    def start(self) -> None:
        self._trained: weakref.WeakKeyDictionary[nn.Module, _ImageSample] = (
            weakref.WeakKeyDictionary()
        )
        self._by_kind: dict[_Kind, _ImageSample] = {}  # for copies of the current job's models

    def init_state(self) -> None:
        self._evaluations: dict[Hashable, _Evaluation] = {}
        self._open_calls = 0  # in all threads
        self._has_reported = False

    def on_optimizer(self, optimizer: Optimizer) -> None:
        self._by_kind.clear()  # the next model of this class may be trained on other images
        self.engine.state.scratch(_Loop).images_seen = 0

    def on_forward(self, forward: Forward) -> None:
        state, loader_pass = self.engine.state, forward.loader_pass
        if forward.phase == "train":
            if state.is_sampled and self._wants_training_images():
                self._begin(forward, _SampledCall(None, loader_pass))
        elif forward.phase == "evaluation" and (self._trained or self._by_kind):
            loader_pass = None if loader_pass and loader_pass.is_training else loader_pass
            evaluation = self._evaluation_at(forward.call.stack, loader_pass)
            if evaluation.images_seen < _ENOUGH_IMAGES:
                loader_pass = forward.loader_pass if evaluation.has_loader else None
                self._begin(forward, _SampledCall(evaluation, loader_pass))

    def on_inner_forward(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._open_calls and (sampled := self.engine.state.scratch(_Loop).sampled):
            if id(module) in sampled.parts:
                with sampled.lock:
                    self._take_images(sampled, module, find_images((args, kwargs)))
            if id(module) == sampled.convolution and args and isinstance(args[0], Tensor):
                sampled.convolved_hw = sampled.convolved_hw or tuple(args[0].shape[-2:])

    def on_output(self, forward: Forward, output: Any) -> None:
        if self._open_calls and (sampled := self._end_call()):
            model = sampled.model() if sampled.model else None
            sample = None if model is None else self._sample_of(sampled, model)
            side = sampled.evaluation or self.engine.state.scratch(_Loop)
            side.images_seen += len(sampled.sizes_hw) or 1
            if model is not None and sample:
                self._read_images(sampled, model, sample)

    def finish(self) -> None:
        for evaluation in self._evaluations.values():
            self._compare(evaluation, is_last=True, is_final=True)

    def _wants_training_images(self) -> bool:
        """Whether to use a sampled step: any at first, and then steps 1, 2, 4, ... of each pass."""
        state = self.engine.state
        is_early = state.scratch(_Loop).images_seen < _ENOUGH_IMAGES
        return is_early or state.timeline.position.bit_count() == 1

    def _evaluation_at(self, stack: Stack, loader_pass: LoaderPass | None) -> _Evaluation:
        line = tuple((id(code), at) for code, at in islice(_callers(stack), 3))
        if loader_pass:  # a pass that was left unfinished says nothing of another line's images
            loop, batch = self.engine.state.scratch(_Loop), (id(loader_pass), loader_pass.served)
            if loop.evaluated[0] != batch:
                loop.evaluated = batch, line
            loader_pass = loader_pass if loop.evaluated[1] == line else None
        key = line, loader_pass and id(loader_pass.dataset)
        if key not in self._evaluations:
            if len(self._evaluations) == _MAX_EVALUATIONS:
                self._compare(self._evaluations.pop(next(iter(self._evaluations))), is_last=True)
            step_info = self.engine.state.timeline.step_info()
            self._evaluations[key] = _Evaluation(
                stack=stack, step_info=step_info, has_loader=loader_pass is not None
            )
        return self._evaluations[key]

    def _begin(self, forward: Forward, sampled: _SampledCall) -> None:
        self._end_call()  # of a call that raised
        inputs, module = (forward.args, forward.kwargs), internals.unwrapped(forward.module)
        if any(tensor.grad_fn for tensor in tensors_in(inputs)):
            return  # a head or a loss
        parts = [_core_of(module)]
        if sampled.evaluation:
            kinds = {type(model) for model in self._trained} | {kind for kind, _ in self._by_kind}
            parts += [p for p in module.modules() if type(p) in kinds and self._training_of(p)]
        convolution = _first_convolution(parts[-1]) or module
        parts = [part for part in parts if part is not module]
        sampled.parts, sampled.convolution = set(map(id, parts)), id(convolution)
        sampled.unwatch = self.engine.watch_inner(convolution, *parts)
        self.engine.state.scratch(_Loop).sampled, self._open_calls = sampled, self._open_calls + 1
        self._take_images(sampled, module, forward.images)
        self._read_boxes(forward, sampled)

    def _end_call(self) -> _SampledCall | None:
        loop = self.engine.state.scratch(_Loop)
        sampled, loop.sampled = loop.sampled, None
        if sampled:
            sampled.unwatch()
            self._open_calls -= 1
        return sampled

    def _take_images(self, sampled: _SampledCall, model: nn.Module, images: Sequence[Any]) -> None:
        first = images if isinstance(images, Tensor) else next(iter(images), None)
        if not (len(images) and internals.has_values(first) and _is_plain(first)):
            return
        if sampled.model is None or sampled.model() is not model:
            sampled.model, sampled.convolved_hw = weakref.ref(model), None
            sampled.pixels, sampled.sizes_hw = [], []
        if len(images := images[: _IMAGES_PER_CALL - len(sampled.sizes_hw)]):
            sampled.sizes_hw += image_sizes(images)
            stacks = [images] if isinstance(images, Tensor) else [image[None] for image in images]
            sampled.pixels += map(sample_pixels, stacks)

    def _training_of(self, model: nn.Module) -> _ImageSample | None:
        return self._trained.get(model) or self._by_kind.get(_kind_of(model))

    def _sample_of(self, sampled: _SampledCall, model: nn.Module) -> _ImageSample | None:
        """Return where the call's images belong. None if that model has not been trained."""
        if sampled.evaluation is None:
            sample = self._trained.setdefault(model, _ImageSample())
            self._by_kind[_kind_of(model)] = sample
            return sample
        training = self._training_of(model)
        sampled.evaluation.training = sampled.evaluation.training or training
        return sampled.evaluation if training and training is sampled.evaluation.training else None

    def _read_boxes(self, forward: Forward, sampled: _SampledCall) -> None:
        """Ask for the boxes of the call, or else for those that its loader served."""
        found = forward.batch
        if not _has_images_and_targets(found) and sampled.loader_pass:
            served = self.engine.state.finder.batches.newest
            found = served.parse() if served else None
        if found and _has_images_and_targets(found):
            default, sizes_hw = found.default_convention, image_sizes(found.images)
            read_boxes(self, found, partial(_add_boxes, sampled.boxes, default, sizes_hw))

    def _read_images(self, sampled: _SampledCall, model: nn.Module, sample: _ImageSample) -> None:
        sizes, boxes = _working_sizes(model, sampled.sizes_hw, sampled.convolved_hw), sampled.boxes

        def keep(values: list[Any]) -> None:
            known = set(sample.images)
            grids = (grid.astype(np.float32) for stack in values for grid in stack)
            for n, grid in enumerate(grids):
                image = SampledImage(
                    grid, sampled.sizes_hw[n], sizes[n], next(iter(boxes[n:]), None)
                )
                # Warming up, counting FLOPs and exporting use made-up images, from no loader.
                if not (image.is_blank or (sampled.loader_pass is None and image.is_noise)):
                    sample.add(image)
            if isinstance(sample, _Evaluation):
                sample.calls += not known.issuperset(sample.images)
                is_full = sample.images_seen >= _ENOUGH_IMAGES
                if is_full or len(sample.images) >= 2 * sample.compared:
                    self._compare(sample)

        self.read(sampled.pixels, keep)

    def _compare(
        self, evaluation: _Evaluation, is_last: bool = False, is_final: bool = False
    ) -> None:
        """Compare the two sides. `is_last` is for this evaluation, and `is_final` for the run."""
        given = list(evaluation.images.values())
        if self._has_reported or not (given and evaluation.training):
            return
        may_be_warm_up = _may_be_uninitialized(evaluation)
        if may_be_warm_up and not is_last:
            return  # more calls would rule that out
        evaluation.compared, channels = len(given), len(given[0].pixels)
        trained, given = (
            [image for image in side.images.values() if len(image.pixels) == channels]
            for side in (evaluation.training, evaluation)
        )
        if not all(image.is_noise for image in trained):
            given = [image for image in given if not image.is_noise]
        if len(trained) < _MIN_TRAINING_IMAGES or not given:
            return
        finding = (
            compare_values(trained, given)
            or compare_colors(trained, given)
            or compare_geometry(trained, given, is_final)
        )
        if finding:
            if may_be_warm_up:
                finding = replace(finding, severity="note", notes=(*finding.notes, _MAY_BE_WARM_UP))
            self._has_reported = not may_be_warm_up
            pending = PendingFinding(finding, evaluation.stack, step_info=evaluation.step_info)
            self.engine.submit(pending)
            if self._has_reported:
                self.pause_hooks(self.on_forward)


def _core_of(module: nn.Module) -> nn.Module:
    """Return the innermost part that has all the weights. A wrapper may prepare its images."""
    while not _has_weights(module, recurse=False):
        parts = [part for part in module.children() if _has_weights(part, recurse=True)]
        if len(parts) != 1 or isinstance(parts[0], nn.ModuleList | nn.ModuleDict):
            break
        module = parts[0]
    return module


def _has_weights(module: nn.Module, recurse: bool) -> bool:
    return any(True for _ in nn.Module.parameters(module, recurse))  # a model may override this


def _kind_of(module: nn.Module) -> _Kind:
    """Return what a model shares with its copies, such as one with averaged weights."""
    kind: type = type(module)
    shapes = [
        tuple(weight.shape)
        for weight in nn.Module.parameters(module)
        if not is_lazy(weight) and weight.ndim > 1
    ]
    # Fusing layers changes a model's weights. But the class says nothing of torch's own modules.
    return kind, tuple(shapes if library_of(kind, "forward") == "torch" else shapes[:1])


def _first_convolution(module: nn.Module) -> nn.Module | None:
    return next((part for part in module.modules() if isinstance(part, nn.Conv2d)), None)


def _working_sizes(
    module: nn.Module, sizes_hw: list[tuple[int, int]], convolved_hw: tuple[int, ...] | None
) -> list[Floats | None]:
    """Return each image's size once the model has resized it, if that is known.

    `convolved_hw` is the size that the model's first convolution got.
    """
    sizes = np.array(sizes_hw, float)
    if isinstance(adapter_for(module), TorchvisionAdapter):
        if not hasattr(module.transform, "fixed_size"):
            return [None] * len(sizes)
        return list(sizes * resize_factors(module, sizes)[-1][:, ::-1])
    padded = (tuple(np.ceil(sizes.max(0) / step) * step) for step in _PADDED_TO)
    return list(sizes) if convolved_hw is None or convolved_hw in padded else [None] * len(sizes)


def _callers(stack: Stack) -> Iterator[tuple[CodeType, int]]:
    return (frame for frame in stack if owner_of(frame[0].co_filename) in ("user", "library"))


def _may_be_uninitialized(evaluation: _Evaluation) -> bool:
    """Whether it may be a warm-up on torch.empty, whose memory may hold an unscaled image."""
    if evaluation.has_loader or evaluation.calls >= _MIN_CALLS:
        return False
    return mentions_uninitialized_memory(code for code, _ in islice(_callers(evaluation.stack), 3))


def _has_images_and_targets(found: DetectionBatch | None) -> bool:
    if found is None or not is_list_of(found.targets, Mapping):
        return False
    sides = (getattr(image, "shape", ())[-2:] for image in found.images)
    return bool(len(found.images)) and all(len(pair) == 2 and all(pair) for pair in sides)


def _is_plain(image: Any) -> bool:
    return not (image.is_complex() or image.is_quantized or image.is_sparse)


def _add_boxes(
    boxes: list[GivenBoxes],
    default: BoxConvention | None,
    frames: list[Any],
    read: list[Any] | None,
) -> None:
    if read and len(read) == len(frames):
        boxes += (
            GivenBoxes(rows[:_MAX_BOXES], default, hw)
            for rows, hw in zip(read, frames, strict=True)
        )
