"""Searching a batch, a sample or a call's arguments with every adapter."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from detsan.detection.adapters.adapter import Adapter, DetectionBatch
from detsan.detection.adapters.coco import CocoAdapter
from detsan.detection.adapters.detectron2 import Detectron2Adapter, is_record
from detsan.detection.adapters.detr import DetrAdapter
from detsan.detection.adapters.dicts import DictListAdapter
from detsan.detection.adapters.mmdetection import MMDetectionAdapter
from detsan.detection.adapters.padded import PaddedAdapter
from detsan.detection.adapters.parallel import ParallelListAdapter
from detsan.detection.adapters.parts import first_of, is_array, is_list_of, plain
from detsan.detection.adapters.predictions import with_predictions
from detsan.detection.adapters.torchvision import TorchvisionAdapter
from detsan.detection.adapters.ultralytics import UltralyticsAdapter
from detsan.detection.adapters.yolo_table import YoloTableAdapter
from detsan.plugins import load_plugins

# The most specific layouts come first.
_BUILT_IN = (
    TorchvisionAdapter,
    UltralyticsAdapter,
    Detectron2Adapter,
    MMDetectionAdapter,
    DetrAdapter,
    CocoAdapter,
    DictListAdapter,
    ParallelListAdapter,
    PaddedAdapter,
    YoloTableAdapter,
)
_IMAGE_KEYS = ("image", "img", "pixel_values", "images", "imgs", "inputs")
_MAX_DEPTH = 4
_MAX_PARTS = 16  # a longer list has one item per image, and is not searched item by item
_MAX_CHANNELS = 16
_MIN_SIDE = 8


@cache
def adapters() -> tuple[Adapter, ...]:
    return tuple(kind() for kind in (*load_plugins("adapters"), *_BUILT_IN))


def adapter_for(module: Any) -> Adapter | None:
    """The adapter that knows how this module is called, if there is one."""
    return next((adapter for adapter in adapters() if adapter.knows(module)), None)


def parse_batch(data: Any, images: Sequence[Any] = ()) -> DetectionBatch | None:
    """Find the targets in a loader's batch or a call's arguments, by their shapes and keys.

    `images` are those of the batch, in case `data` holds none.
    """
    parts = list(_parts(data, 0))
    found = (a.parse(part) for group in _by_priority(adapters()) for part in parts for a in group)
    if (batch := next(filter(None, found), None)) is None:
        return None
    batch = replace(batch, images=_chosen(batch.images, find_images(data), images))
    return with_predictions(batch, parts)


def parse_sample(sample: Any) -> DetectionBatch:
    """One sample of a dataset, as a batch of one. It may lack an image, a target, or both."""
    image: Any = None
    parts: list[Any] = []
    if isinstance(sample := plain(sample), Mapping):
        image = first_of(sample, _IMAGE_KEYS)
        parts = [
            sample,
            *(value for value in map(plain, sample.values()) if isinstance(value, Mapping)),
        ]
    elif isinstance(sample, list | tuple):
        image, *parts = [plain(part) for part in sample if not isinstance(part, str)] or [None]
    images = [] if image is None else [image]
    found = parse_batch(tuple([part] for part in parts), images)
    if found is None:
        # The rules then say what is wrong with the likeliest part.
        return DetectionBatch(images, [part for part in parts[:1] if not isinstance(part, int)])
    return replace(found, images=_chosen(images, found.images))


def find_images(data: Any) -> Sequence[Any]:
    """The first stack or list of channels-first images, or an empty tuple."""
    for part in _parts(data, 0):
        stack = getattr(part, "tensors", part)  # DETR's NestedTensor, torchvision's ImageList
        if _is_image(stack, 4):
            return stack  # type: ignore[no-any-return]
        if is_list_of(part, object) and all(_is_image(item, 3) for item in part):
            return part  # type: ignore[no-any-return]
    return ()


def find_any_images(data: Any) -> Sequence[Any]:
    """As `find_images`, and also those in a list of records, which may have no targets."""
    lists = (part for part in _parts(data, 0) if is_list_of(part, dict))
    records = next((part for part in lists if all(map(is_record, part))), ())
    return _chosen([record["image"] for record in records], find_images(data))


@cache
def _by_priority(known: tuple[Adapter, ...]) -> list[list[Adapter]]:
    return [[a for a in known if a.goes_by_shape == by_shape] for by_shape in (False, True)]


def _is_image(value: Any, ndim: int) -> bool:
    shape = () if getattr(value, "is_nested", False) else getattr(value, "shape", ())
    if not isinstance(shape, tuple) or len(shape) != ndim or getattr(value, "grad_fn", None):
        return False
    return bool(shape[-3] <= _MAX_CHANNELS and min(shape[-2:]) >= _MIN_SIDE)


def _chosen(*candidates: Sequence[Any]) -> Sequence[Any]:
    return next((images for images in candidates if len(images)), ())


def _parts(node: Any, depth: int) -> Iterator[Any]:
    """The node, and then whatever its dicts, tuples and short lists hold."""
    yield (node := plain(node))
    inside: Iterable[Any] = ()
    if isinstance(node, Mapping):
        inside = node.values()
    # A list of like items holds single images' targets, and none of them is a batch.
    elif isinstance(node, list | tuple) and len(node) <= _MAX_PARTS and not _is_per_image(node):
        inside = node
    for child in inside if depth < _MAX_DEPTH else ():
        yield from _parts(child, depth + 1)


def _is_per_image(items: Sequence[Any]) -> bool:
    if len(items) < 2:
        return False
    if is_list_of(items, Mapping):
        return all(item.keys() == items[0].keys() for item in items)
    if len(items) > 4 and all(_is_image(item, 3) for item in items):
        return True  # a shorter one may be (images, padded boxes), whose shapes can look alike
    return all(is_array(item, 2) and item.shape[1] == items[0].shape[1] for item in items)
