"""The sizes of the images that a model gets."""

from collections.abc import Sequence
from typing import Any

from detsan.detection.adapters.detectron2 import is_record
from detsan.detection.adapters.parts import is_list_of
from detsan.detection.adapters.search import find_images


def input_sizes(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[int, int]]:
    """The height and width of each image in a call. Empty if it has none."""
    if args and is_list_of(args[0], dict) and all(map(is_record, args[0])):
        return sizes_of([record["image"] for record in args[0]])
    return sizes_of(find_images((args, kwargs)))


def sizes_of(images: Sequence[Any]) -> list[tuple[int, int]]:
    """Of a stack or a list of channels-first images."""
    if shape := getattr(images, "shape", None):
        return [(shape[-2], shape[-1])] * len(images)
    return [(image.shape[-2], image.shape[-1]) for image in images]
