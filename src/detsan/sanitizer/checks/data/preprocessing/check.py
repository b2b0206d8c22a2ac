"""Sampling a model's input in training and in evaluation, and comparing the two."""

import threading
import weakref
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from types import CodeType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from detsan.detection.adapters import DetectionBatch, parse_batch
from detsan.detection.adapters.search import find_any_images
from detsan.detection.targets import BoxConvention
from detsan.sanitizer import internals
from detsan.sanitizer.checks.data.preprocessing import models
from detsan.sanitizer.checks.data.preprocessing.colours import compare_colours
from detsan.sanitizer.checks.data.preprocessing.geometry import compare_geometry
from detsan.sanitizer.checks.data.preprocessing.pictures import Boxes, Picture
from detsan.sanitizer.checks.data.preprocessing.values import compare_values
from detsan.sanitizer.checks.data.reading import read_boxes
from detsan.sanitizer.engine.check import Check
from detsan.sanitizer.engine.events import Forward
from detsan.sanitizer.engine.pending import PendingFinding
from detsan.sanitizer.recording.readback import sample_pixels
from detsan.sanitizer.recording.stacks import Stack
from detsan.sanitizer.recording.timeline import LoaderPass, StepInfo
from detsan.sanitizer.recording.trees import tensors_in
from detsan.sanitizer.runtime.ownership import owner_of

_IMAGES_PER_CALL = 8
_ENOUGH_IMAGES = 64  # of each side. After these, training is sampled only now and then.
_MAX_PICTURES = 96
_MIN_TRAINING_PICTURES = 4
_MAX_EVALUATIONS = 8
_MIN_CALLS = 4
_UNINITIALIZED = {"empty", "empty_like", "new_empty", "FloatTensor"}
_MAX_BOXES = 64  # of one image


@dataclass(eq=False)
class _Album:
    """The latest pictures of one side, each once."""

    pictures: dict[int, Picture] = field(default_factory=dict)
    images_seen: int = 0

    def add(self, picture: Picture) -> None:
        self.pictures[hash(picture.pixels.tobytes())] = picture
        if len(self.pictures) > _MAX_PICTURES:
            del self.pictures[next(iter(self.pictures))]


@dataclass(eq=False)
class _Evaluation(_Album):
    """The images that one line of the script takes from one dataset, or from no loader."""

    training: _Album | None = None
    stack: Stack = field(default_factory=list)
    step_info: StepInfo | None = None
    has_loader: bool = False
    calls: int = 0  # that brought a new picture
    compared: int = 0  # the number of pictures at the latest comparison


@dataclass
class _Look:
    """A call that is being sampled. Its images are those of the innermost model that got any."""

    album: _Evaluation | None  # None in training
    loader_pass: LoaderPass | None
    parts: set[int] = field(default_factory=set)  # that may be the model
    convolution: int = 0
    watched: set[int] = field(default_factory=set)  # by the engine, for this call only
    model: "weakref.ref[nn.Module] | None" = None
    pixels: list[Tensor] = field(default_factory=list)
    sizes_hw: list[tuple[int, ...]] = field(default_factory=list)
    convolved_hw: tuple[int, ...] | None = None
    lock: threading.RLock = field(default_factory=threading.RLock)  # replicas run in threads


@dataclass
class _Loop:
    look: _Look | None = None
    images_seen: int = 0  # in training, since the latest optimizer was built
    next_step: int = 0
    evaluated: tuple[Any, Any] = None, None  # the latest batch, and the first line to evaluate it


class PreprocessingCheck(Check):
    def start(self) -> None:
        self._trained: weakref.WeakKeyDictionary[nn.Module, _Album] = weakref.WeakKeyDictionary()
        self._by_kind: dict[models.Kind, _Album] = {}  # for copies of the current job's models
        self._evaluations: dict[Hashable, _Evaluation] = {}
        self._looks = 0  # that are open, in all threads
        self._has_reported = False

    def on_fork(self) -> None:
        self._evaluations = {}

    def on_optimizer(self, optimizer: Optimizer) -> None:
        self._by_kind.clear()  # the next model of this class may be trained on other images
        loop = self.engine.state.scratch(_Loop)
        loop.images_seen = loop.next_step = 0

    def on_forward(self, forward: Forward) -> None:
        state, call = self.engine.state, forward.call
        if call.is_training and call.grad_enabled and not state.is_sampled:
            return
        if self._has_reported or not self.engine.checks_targets:
            return
        current = state.timeline.current
        current = None if current is None or current.exhausted else current
        is_in_epoch = current is not None and current.epoch is not None
        if call.grad_enabled and (call.is_training or is_in_epoch):
            if self._is_due(current):
                self._begin(forward, _Look(None, current))
        elif self._trained or self._by_kind:
            if is_in_epoch and any(model.training for model in self._trained):
                return  # a teacher, which may get other images than its student
            evaluation = self._evaluation_at(call.stack, None if is_in_epoch else current)
            if evaluation.images_seen < _ENOUGH_IMAGES:
                self._begin(forward, _Look(evaluation, current if evaluation.has_loader else None))

    def on_inner_forward(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._looks and (look := self.engine.state.scratch(_Loop).look):
            if id(module) in look.parts:
                with look.lock:
                    self._take_images(look, module, (args, kwargs))
            if id(module) == look.convolution and args and isinstance(args[0], Tensor):
                look.convolved_hw = look.convolved_hw or tuple(args[0].shape[-2:])

    def on_output(self, forward: Forward, output: Any) -> None:
        if self._looks and (look := self._end_look()):
            model = look.model() if look.model else None
            album = None if model is None else self._album_of(look, model)
            side = look.album or self.engine.state.scratch(_Loop)
            side.images_seen += len(look.sizes_hw) or 1
            if model is not None and album:
                self._read_pictures(look, model, album, self._targets_of(forward, look))

    def finish(self) -> None:
        for evaluation in self._evaluations.values():
            self._compare(evaluation, is_final=True)

    def _is_due(self, current: LoaderPass | None) -> bool:
        """True for the first steps, then for each epoch's first step and ever fewer of the rest."""
        state = self.engine.state
        loop, step = state.scratch(_Loop), state.timeline.steps
        if not state.is_sampled:
            return False
        if step > loop.next_step:
            loop.next_step = step if loop.images_seen < _ENOUGH_IMAGES else step * 3 // 2
        return step == loop.next_step or (current is not None and current.served == 1)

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
                self._compare(self._evaluations.pop(next(iter(self._evaluations))))
            step_info = self.engine.state.timeline.step_info()
            self._evaluations[key] = _Evaluation(
                stack=stack, step_info=step_info, has_loader=loader_pass is not None
            )
        return self._evaluations[key]

    def _begin(self, forward: Forward, look: _Look) -> None:
        self._end_look()  # of a call that raised
        inputs, module = (forward.args, forward.kwargs), models.unwrapped(forward.module)
        if any(tensor.grad_fn for tensor in tensors_in(inputs)):
            return  # a head or a loss
        parts = [models.core_of(module)]
        if look.album:
            kinds = {type(model) for model in self._trained} | {kind for kind, _ in self._by_kind}
            parts += [p for p in module.modules() if type(p) in kinds and self._training_of(p)]
        look.parts = {id(part) for part in parts if part is not module}
        look.convolution = id(models.first_convolution(parts[-1]) or module)
        look.watched = {*look.parts, look.convolution} - self.engine.inner_modules
        self.engine.inner_modules |= look.watched
        self.engine.state.scratch(_Loop).look, self._looks = look, self._looks + 1
        self._take_images(look, module, inputs)

    def _end_look(self) -> _Look | None:
        loop = self.engine.state.scratch(_Loop)
        look, loop.look = loop.look, None
        if look:
            self.engine.inner_modules -= look.watched
            self._looks -= 1
        return look

    def _take_images(self, look: _Look, model: nn.Module, inputs: Any) -> None:
        images = find_any_images(inputs)
        first = images if isinstance(images, Tensor) else next(iter(images), None)
        if not (len(images) and internals.has_values(first) and _is_plain(first)):
            return
        if look.model is None or look.model() is not model:
            look.model, look.convolved_hw = weakref.ref(model), None
            look.pixels, look.sizes_hw = [], []
        if len(images := images[: _IMAGES_PER_CALL - len(look.sizes_hw)]):
            look.sizes_hw += [tuple(image.shape[-2:]) for image in images]
            stacks = [images] if isinstance(images, Tensor) else [image[None] for image in images]
            look.pixels += map(sample_pixels, stacks)

    def _training_of(self, model: nn.Module) -> _Album | None:
        return self._trained.get(model) or self._by_kind.get(models.kind_of(model))

    def _album_of(self, look: _Look, model: nn.Module) -> _Album | None:
        """Where the call's pictures belong. None if that model has not been trained."""
        if look.album is None:
            album = self._trained.setdefault(model, _Album())
            self._by_kind[models.kind_of(model)] = album
            return album
        training = self._training_of(model)
        look.album.training = look.album.training or training
        return look.album if training and training is look.album.training else None

    def _targets_of(self, forward: Forward, look: _Look) -> DetectionBatch | None:
        """From the call, or else from the loader. The engine has copies of both."""
        served = self.engine.state.finder.batches.newest if look.loader_pass else None
        found = parse_batch(forward.call.inputs.tree)
        if not (found and len(found.images)) and served:
            tree = served.data.tree
            found = parse_batch(tree if served.loader_pass.batched else [tree])
        return found if found and len(found.images) else None

    def _read_pictures(
        self, look: _Look, model: nn.Module, album: _Album, found: DetectionBatch | None
    ) -> None:
        sizes = models.working_sizes(model, look.sizes_hw, look.convolved_hw)
        boxes: list[Boxes] = []

        def keep(values: list[Any]) -> None:
            known = set(album.pictures)
            grids = (grid.astype(np.float32) for stack in values for grid in stack)
            for n, grid in enumerate(grids):
                picture = Picture(grid, look.sizes_hw[n], sizes[n], next(iter(boxes[n:]), None))
                # Warming up, counting FLOPs and exporting use made-up images, from no loader.
                if not (picture.is_blank or (look.loader_pass is None and picture.is_noise)):
                    album.add(picture)
            if isinstance(album, _Evaluation):
                album.calls += not known.issuperset(album.pictures)
                is_full = album.images_seen >= _ENOUGH_IMAGES
                if is_full or len(album.pictures) >= 2 * album.compared:
                    self._compare(album)

        if found:
            frames = [tuple(image.shape[-2:]) for image in found.images]
            read_boxes(self, found, partial(_add_boxes, boxes, found.habit, frames))
        self.read(look.pixels, keep)

    def _compare(self, evaluation: _Evaluation, is_final: bool = False) -> None:
        given = list(evaluation.pictures.values())
        if self._has_reported or not (given and evaluation.training):
            return
        if _may_be_uninitialized(evaluation):
            return
        evaluation.compared, channels = len(given), len(given[0].pixels)
        trained, given = (
            [picture for picture in side.pictures.values() if len(picture.pixels) == channels]
            for side in (evaluation.training, evaluation)
        )
        if not all(picture.is_noise for picture in trained):
            given = [picture for picture in given if not picture.is_noise]
        if len(trained) < _MIN_TRAINING_PICTURES or not given:
            return
        finding = (
            compare_values(trained, given)
            or compare_colours(trained, given)
            or compare_geometry(trained, given, is_final)
        )
        if finding:
            self._has_reported = True
            pending = PendingFinding(finding, evaluation.stack, step_info=evaluation.step_info)
            self.engine.submit(pending)


def _callers(stack: Stack) -> Iterator[tuple[CodeType, int]]:
    return (frame for frame in stack if owner_of(frame[0].co_filename) in ("user", "library"))


def _may_be_uninitialized(evaluation: _Evaluation) -> bool:
    """A warm-up with torch.empty shows the model old memory, such as an unscaled image."""
    if evaluation.has_loader or evaluation.calls >= _MIN_CALLS:
        return False
    callers = islice(_callers(evaluation.stack), 3)
    return any(not _UNINITIALIZED.isdisjoint(code.co_names) for code, _ in callers)


def _is_plain(image: Any) -> bool:
    return not (image.is_complex() or image.is_quantized or image.is_sparse)


def _add_boxes(
    boxes: list[Boxes], habit: BoxConvention | None, frames: list[Any], read: list[Any] | None
) -> None:
    if read and len(read) == len(frames):
        boxes += (Boxes(own[:_MAX_BOXES], habit, hw) for own, hw in zip(read, frames, strict=True))
