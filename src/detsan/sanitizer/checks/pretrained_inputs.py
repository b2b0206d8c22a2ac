"""The first images that a pretrained model gets, which may all be scaled wrongly."""

from functools import partial
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from detsan.detection.arrays import Floats
from detsan.detection.targets.images import check_standardized
from detsan.sanitizer import internals
from detsan.sanitizer.engine.check import Check
from detsan.sanitizer.engine.events import Forward
from detsan.sanitizer.recording.readback import plain, sample_pixels
from detsan.sanitizer.recording.stacks import Stack
from detsan.sanitizer.recording.weights import is_plain

_IMAGES = 4  # one image may really be black
_MAX_CALLS = 16


class PretrainedInputCheck(Check):
    """Reports images that were standardized wrongly for a model with loaded weights."""

    runs_under_trainer = False

    def start(self) -> None:
        self._pixels: list[Floats] = []
        self._wanted, self._calls_left = _IMAGES, _MAX_CALLS
        self._trains = False

    def on_optimizer(self, optimizer: Optimizer) -> None:
        self._trains = True

    def on_forward(self, forward: Forward) -> None:
        if not (self._wanted and self._calls_left):
            self.pause_hooks()
            return
        if self._trains and not forward.call.grad_enabled:
            return  # `preprocessing-mismatch` compares these images with those of training
        self._calls_left -= 1
        if not any(layer in self.engine.origins.loaded for layer in forward.module.modules()):
            return
        images = forward.images
        if _is_readable(images if isinstance(images, Tensor) else next(iter(images), None)):
            grids = [sample_pixels(image) for image in images[: self._wanted] if len(image) == 3]
            self._wanted -= len(grids)
            self.read(grids, partial(self._add, forward.call.stack))

    def _add(self, stack: Stack, grids: list[Any]) -> None:
        self._pixels += (grid.reshape(3, -1) for grid in grids)
        if len(self._pixels) < _IMAGES or "image-range" in self.engine.state.rules:
            return
        if finding := check_standardized(np.concatenate(self._pixels, axis=1)):
            self.engine.report(finding, stack)


def _is_readable(image: Any) -> bool:
    return isinstance(image, Tensor) and internals.has_values(image) and is_plain(plain(image))
