"""Small NumPy copies of images, targets and predictions. Each of these waits for the device."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from detsan.detection.adapters.frames import SizeHW
from detsan.detection.targets.conversion import to_numpy
from detsan.detection.targets.layout import dtype_name
from detsan.detection.targets.masks import IdMap
from detsan.findings import Sample
from detsan.sanitizer.recording.readback import read_values
from detsan.sanitizer.runtime.previews import Annotations, PreviewImage

_MAX_SIDE = 800
_MAX_MASK_SIDE = 512
_MAX_TARGETS = 400
_MAX_PREDICTIONS = 100


def copy_image(image: Any, sample: Sample, unpadded_hw: SizeHW | None) -> PreviewImage:
    """`image` is (C, H, W)."""
    (values,) = read_values([image], deferred=False)
    channels, height, width = values.shape
    is_finite = np.isfinite(values)
    finite = values if is_finite.all() else values[is_finite]
    value_range = (float(finite.min()), float(finite.max())) if finite.size else (np.nan, np.nan)
    return PreviewImage(
        sample,
        _shrunk(values[: 3 if channels >= 3 else 1]),
        (channels, height, width),
        dtype_name(image),
        value_range,
        values.size - finite.size,
        unpadded_hw or (height, width),
    )


def copy_annotations(fields: Any, frame_hw: SizeHW) -> Annotations | None:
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
    copy = Annotations(boxes[rows], labels, scores, len(boxes), frame_hw)
    shape = tuple(getattr(fields.get("masks"), "shape", ()))
    if (len(shape) == 3 or shape[1:-2] == (1,)) and 0 not in shape:
        copy.mask_hw, copy.mask_step = shape[-2:], -(-max(shape[-2:]) // _MAX_MASK_SIDE)
        # A target may have more masks than boxes, or fewer, which is worth seeing.
        rows = np.arange(min(shape[0], _MAX_TARGETS)) if scores is None else rows[rows < shape[0]]
        planes = _planes(fields["masks"], rows, copy.mask_step, 0 if scores is None else 0.5)
        copy.masks = np.packbits(planes, axis=-1)
    return copy


def is_padded(image: PreviewImage, size_hw: SizeHW) -> bool:
    """Whether it is an image of this size with a plain margin, rather than a resized one."""
    shares = np.divide(size_hw, image.shape[1:])
    if (shares > 1).any():
        return False
    rows, columns = np.ceil(shares * image.values.shape[:2]).astype(int) + 1
    margins = image.values[rows:], image.values[:, columns:]
    return all((margin == margin[:1, :1]).all() for margin in margins)


def _shrunk(values: NDArray[Any]) -> NDArray[np.float32]:
    """(C, H, W) as (h, w, C), in which each pixel is the mean of a block."""
    step = -(-max(values.shape[1:]) // _MAX_SIDE)
    rows, columns = (min(step, side) for side in values.shape[1:])
    height, width = values.shape[1] // rows, values.shape[2] // columns
    total = np.zeros((len(values), height, width), np.float32)
    with np.errstate(all="ignore"):
        for row, column in np.ndindex(rows, columns):
            total += values[:, row::rows, column::columns][:, :height, :width]
    total /= rows * columns
    return np.moveaxis(total, 0, -1)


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
