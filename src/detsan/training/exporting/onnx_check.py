"""Holding an ONNX model to the detections that PyTorch gives."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import Tensor

from detsan.datasets import read_pixels
from detsan.datasets.folders import IMAGE_SUFFIXES
from detsan.datasets.pixels import Pixels, UnreadableImageError
from detsan.errors import DetsanError
from detsan.models import Detections, Detector
from detsan.training.data.transforms import to_input
from detsan.training.settings import RunSettings

_TRIED_IN_A_FOLDER, _TRIED_IN_ALL = 4, 16
_BOX_SLACK_PX, _SCORE_SLACK, _MASK_SLACK = 0.1, 1e-3, 0.02
# Rounding can tip a near tie in NMS either way. A fault in the model spoils far more.
_MIN_AGREEMENT = 0.9


@torch.no_grad()
def find_test_image(detector: Detector, settings: RunSettings, image: Path | None) -> Tensor:
    """An input with detections: on one without, any two models agree."""
    own = islice(_images_under(settings.dataset), _TRIED_IN_ALL)
    for pixels in [read_pixels(image)] if image else chain(own, _mosaics()):
        picture = to_input(pixels, settings.image_size)
        if len(detector.detect([picture])[0].scores):
            return picture
    raise DetsanError(
        f"the detector finds nothing in {image or 'any picture at hand'}, so the ONNX model cannot "
        "be checked: give a picture of its objects with --image"
    )


@torch.no_grad()
def check_model(model: bytes, detector: Detector, picture: Tensor) -> None:
    """Compare the two on `picture`, and on a part of it that has another shape."""
    height, width = picture.shape[1:]
    agreed = total = 0
    pictures = [picture, picture[:, : height - height // 3, : width - width // 7]]
    for image, outputs in zip(pictures, _run(model, pictures), strict=True):
        (wanted,) = detector.detect([image])
        agreed += _count_agreed(wanted, image.shape[1:], *outputs)
        total += max(len(wanted.scores), len(outputs[0]))
    if agreed < _MIN_AGREEMENT * total:
        raise DetsanError(
            f"onnxruntime agrees with PyTorch on only {agreed} of {total} detections, so the ONNX "
            "model was not kept. --format state-dict gives the weights"
        )


def _run(model: bytes, pictures: list[Tensor]) -> list[list[Tensor]]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    try:
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        outputs: list[Any] = [
            session.run(None, {"image": p.contiguous().numpy()}) for p in pictures
        ]
    except Exception as error:  # onnxruntime's have no base class of their own
        raise DetsanError(
            f"onnxruntime cannot run the model, so it was not kept: {error}"
        ) from error
    return [list(map(torch.from_numpy, arrays)) for arrays in outputs]


def _count_agreed(
    wanted: Detections,
    size_hw: Sequence[int],
    boxes: Tensor,
    labels: Tensor,
    scores: Tensor,
    masks: Tensor | None = None,
) -> int:
    is_twin = (
        ((wanted.boxes_xyxy[:, None] - boxes).abs() <= _BOX_SLACK_PX).all(2)
        & ((wanted.scores[:, None] - scores).abs() <= _SCORE_SLACK)
        & (wanted.labels[:, None] == labels)
    )
    if masks is not None:
        for twins, mask in zip(is_twin, wanted.masks(size_hw), strict=True):
            differing = ((masks[twins] >= 0.5) != mask).sum((1, 2))
            twins[twins.clone()] = differing <= 1 + _MASK_SLACK * mask.sum()
    return int(is_twin.any(1).sum())


def _images_under(root: str) -> Iterator[Pixels]:
    """A few from each folder, as some hold masks. The dataset may be gone by now."""
    for folder, subfolders, names in os.walk(root):
        subfolders.sort()
        images = sorted(name for name in names if name.lower().endswith(IMAGE_SUFFIXES))
        for name in images[:_TRIED_IN_A_FOLDER]:
            with suppress(UnreadableImageError):
                yield read_pixels(Path(folder, name))


def _mosaics() -> Iterator[Pixels]:
    """Coloured squares, in which most detectors see something. Grain keeps scores from tying."""
    rng = np.random.default_rng(0)
    for side in (16, 40, 80):
        squares = rng.integers(0, 224, (240 // side, 320 // side, 3), np.uint8)
        yield squares.repeat(side, 0).repeat(side, 1) + rng.integers(0, 32, (240, 320, 3), np.uint8)
