"""The images of a call, and the frames in which their boxes are measured."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from detsan.detection.adapters.detectron2 import is_record
from detsan.detection.adapters.parts import is_array, is_list_of
from detsan.detection.adapters.search import find_images

SizeHW = tuple[float, float]

_MAX_CHANNELS_LAST = 4
_MIN_SIDE = 16


def images_in(inputs: Sequence[Any]) -> Sequence[Any]:
    """The (C, H, W) images among a call's arguments, however many channels they have."""
    for part in _parts(inputs):
        if is_list_of(part, dict) and all(map(is_record, part)):
            return [record["image"] for record in part]
    if len(images := find_images(inputs)):
        return images
    for stack in (part for part in _parts(inputs) if is_array(part, 4)):
        if stack.shape[3] <= _MAX_CHANNELS_LAST and min(stack.shape[1:3]) >= _MIN_SIDE:
            return [image.swapaxes(0, 2).swapaxes(1, 2) for image in stack]
        if min(stack.shape[2:]) >= _MIN_SIDE:
            return list(stack)
    return ()


def unpadded_sizes(inputs: Sequence[Any]) -> tuple[Any, Any] | None:
    """The (B,) heights and the (B,) widths, on their device. None if there is no padding mask.

    The DETR family measures relative boxes against the image without its padding. Transformers'
    processors may include the padding, and then say so in each label's `size`.
    """
    for part in _parts(inputs):
        if isinstance(part, Mapping) and is_array(part.get("pixel_mask"), 3):
            is_image = part["pixel_mask"] != 0
            if sizes := _stated_sizes(part.get("labels"), len(is_image)):
                return sizes
        elif hasattr(part, "tensors") and is_array(getattr(part, "mask", None), 3):
            is_image = part.mask == 0
        else:
            continue
        return is_image.any(2).sum(1), is_image.any(1).sum(1)
    return None


def original_frames(inputs: Sequence[Any], sizes_hw: Sequence[SizeHW]) -> list[SizeHW] | None:
    """The input images' sizes in the pixels of the original files, if the call states them.

    Detectron2 and MMDetection give their predictions in those pixels.
    """
    for part in _parts(inputs):
        if not (is_list_of(part, object) and len(part) == len(sizes_hw)):
            continue
        if all(is_record(item) and {"height", "width"} <= item.keys() for item in part):
            return [(float(record["height"]), float(record["width"])) for record in part]
        if all(hasattr(item, "scale_factor") for item in part):
            factors = (item.scale_factor for item in part)  # of the width, then of the height
            return [(h / f[1], w / f[0]) for (h, w), f in zip(sizes_hw, factors, strict=True)]
    return None


def _stated_sizes(labels: Any, count: int) -> tuple[Any, Any] | None:
    if not (is_list_of(labels, Mapping) and len(labels) == count):
        return None
    sizes = [label.get("size") for label in labels]
    if not all(hasattr(size, "new_empty") and size.shape == (2,) for size in sizes):
        return None
    stack = sizes[0].new_empty((2, count))  # this package does not import torch
    for column, size in enumerate(sizes):
        stack[:, column] = size
    return stack[0], stack[1]


def _parts(inputs: Sequence[Any]) -> Iterator[Any]:
    for part in inputs:
        yield part
        if isinstance(part, Mapping):
            yield from part.values()
