"""A picture of one sample, from tensors whose roles have to be told by their shapes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from detsan.drawing import draw_objects
from detsan.sanitizer.recording.readback import read_arrays
from detsan.targets.objects import to_xyxy

_SMALLEST_SIDE = 512
_RELATIVE = 1.5


def draw_sample(tensors: list[Tensor]) -> Image.Image | None:
    arrays = read_arrays([tensor for tensor in tensors if not tensor.is_meta], together=False)
    image = next((a for a in arrays if a.ndim == 3 and len(a) in (1, 3, 4) and a.size), None)
    if image is None:
        return None
    others = [array for array in arrays if array is not image]
    boxes, labels = _objects(others, image.shape[1:])
    masks = next((array for array in others if array.ndim == 3 and array.shape[2] > 4), None)
    return draw_objects(_viewable(image), boxes, labels, masks, min_side=_SMALLEST_SIDE)


def _viewable(image: NDArray[Any]) -> NDArray[np.uint8]:
    """Stretched to the full range, however it was normalised."""
    pixels = np.nan_to_num(image[:3].astype(np.float32), nan=0, posinf=0, neginf=0)
    lowest, highest = min(pixels.min(), 0), pixels.max()
    stretched = (pixels - lowest) / (highest - lowest or 1) * 255
    return np.moveaxis(stretched, 0, -1).astype(np.uint8)


def _objects(arrays: list[NDArray[Any]], size_hw: tuple[int, ...]) -> tuple[NDArray[Any], Any]:
    """Boxes in pixels and their labels. A table's last four columns are its box."""
    table = next((a for a in arrays if a.ndim == 2 and 4 <= a.shape[1] <= 6), np.zeros((0, 4)))
    boxes = table[:, -4:].astype(float)
    labels: Any
    if table.shape[1] > 4:
        labels = table[:, -5]
    else:
        labels = next((a.ravel() for a in arrays if a.size == len(table) and a.ndim), None)
    if boxes.size and np.nanmedian(np.abs(boxes)) <= _RELATIVE:  # as in YOLO and DETR
        boxes = to_xyxy(boxes, "cxcywh") * np.tile(size_hw[::-1], 2)
    return boxes, None if labels is None else [f"{label:g}" for label in labels]
