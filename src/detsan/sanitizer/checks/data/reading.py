"""Reading a batch's boxes, in whichever layout they come, without waiting for a device."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from detsan.detection.adapters import DetectionBatch
from detsan.detection.targets.conversion import to_numpy
from detsan.sanitizer import internals
from detsan.sanitizer.engine.check import Check


def read_boxes(
    check: Check, found: DetectionBatch, then: Callable[[list[Any] | None], None]
) -> None:
    """`then` gets one (N, 4) array per image, or None if the values show these to be no boxes.

    The arrays of `found` must not change before the engine's next read.
    """
    images = [np.broadcast_to(0, image.shape) for image in found.images]  # only the shapes are kept
    targets = [{key: t[key] for key in t if key != "masks"} for t in found.targets]
    found = replace(found, images=images, targets=targets, predictions=None)
    values = found.values_to_read()

    def unpack(read: list[Any]) -> None:
        batch = found.with_values(read)
        boxes = [to_numpy(target["boxes"]) for target in batch.targets] if batch else []
        if batch and all(map(_are_boxes, boxes)):
            then([own.astype(float).reshape(-1, 4) for own in boxes])
        else:
            then(None)

    if all(internals.has_values(value) for value in values if isinstance(value, Tensor)):
        check.read(values, unpack)
    else:
        then(None)


def _are_boxes(values: Any) -> bool:
    return isinstance(values, np.ndarray) and (not values.size or values.shape[-1:] == (4,))
