"""The target rules as one call, for any framework."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from detsan.detection.adapters import DetectionBatch
from detsan.detection.adapters.lists import named_fields
from detsan.detection.arrays import to_numpy
from detsan.detection.boxes import BOX_FORMATS, BoxConvention, BoxFormat
from detsan.detection.targets import Classes
from detsan.detection.targets.batch import NumpyArrays, check_batch, target_to_numpy
from detsan.detection.targets.objects import Contract
from detsan.errors import DetsanError
from detsan.findings import Finding, Sample
from detsan.findings.wording import require_choice


def check_targets(
    images: Sequence[Any],
    targets: Sequence[Mapping[str, Any]],
    *,
    box_format: BoxFormat = "xyxy",
    num_classes: int | None = None,
    relative: bool | None = None,
    background: bool = False,
    image_max: float | None = 1.0,
) -> list[Finding]:
    """Check one batch, and return its findings. A valid batch gives an empty list.

    Args:
        images: Tensors, arrays or PIL images, or one stacked tensor.
        targets: One dict per image, with "boxes" and any of "labels", "masks" and "keypoints".
        box_format: "xyxy", "xywh" or "cxcywh".
        num_classes: Labels must be from 0 to `num_classes` - 1.
        relative: Whether boxes run from 0 to 1 and not in pixels. By default they are in pixels,
            but for "cxcywh", which is common in both units, the majority of the boxes decides.
        background: Whether label 0 is the background, which no object may have.
        image_max: The pixel value of white in float images, or None to accept any.

    In a finding's `samples`, each `index` is the position of a faulty image in the batch.
    """
    require_choice("box_format", box_format, BOX_FORMATS)
    if isinstance(targets, Mapping):
        raise DetsanError("targets must be a list with one dict per image, not a single dict")
    pixels = [to_numpy(image) for image in images]
    if any(not isinstance(image, np.ndarray) or image.ndim not in (2, 3) for image in pixels):
        raise DetsanError("images must be a list of images, or a stack of shape (B, C, H, W)")
    arrays = [target_to_numpy(_with_our_names(target)) for target in targets]
    if relative is None:
        relative = box_format == "cxcywh" and DetectionBatch((), arrays).inference().is_relative
    contract = Contract(
        BoxConvention(box_format, relative), Classes(num_classes, background), image_max=image_max
    )
    result = check_batch(pixels, arrays, contract, NumpyArrays())
    return [
        replace(finding, samples=tuple(Sample("batch", p) for p in faulty), count=len(faulty) or 1)
        for finding, faulty in result.findings
    ]


def _with_our_names(target: Any) -> Any:
    return {**target, **named_fields(target)} if isinstance(target, Mapping) else target
