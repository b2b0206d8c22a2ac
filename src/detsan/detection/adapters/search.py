"""Searching a batch, a sample or a call's arguments with every adapter."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from detsan.detection.adapters.adapter import Adapter, DetectionBatch
from detsan.detection.adapters.detectron2 import Detectron2Adapter
from detsan.detection.adapters.detr import DetrAdapter, with_predictions
from detsan.detection.adapters.lists import CocoAdapter, DictListAdapter, ParallelListAdapter
from detsan.detection.adapters.mmdetection import MMDetectionAdapter
from detsan.detection.adapters.tables import PaddedAdapter, YoloTableAdapter
from detsan.detection.adapters.torchvision import TorchvisionAdapter
from detsan.detection.adapters.ultralytics import UltralyticsAdapter
from detsan.detection.arrays import first_of, parts_of, plain
from detsan.detection.images import images_among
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


@cache
def adapters() -> tuple[Adapter, ...]:
    return tuple(kind() for kind in (*load_plugins("adapters"), *_BUILT_IN))


def adapter_for(module: Any) -> Adapter | None:
    """Return the adapter that knows how this module is called, if there is one."""
    return next((adapter for adapter in adapters() if adapter.knows(module)), None)


def parse_call(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> DetectionBatch | None:
    """Find the targets in a module's call, through the adapter that knows it if there is one."""
    adapter = adapter_for(module)
    return adapter.parse_call(module, args, kwargs) if adapter else parse_batch((args, kwargs))


def parse_batch(data: Any, images: Sequence[Any] = ()) -> DetectionBatch | None:
    """Find the targets in a loader's batch or a call's arguments, by their shapes and keys.

    `images` are those of the batch, in case `data` holds none.
    """
    parts = parts_of(data)
    found = (a.parse(part) for group in _by_priority(adapters()) for part in parts for a in group)
    if (batch := next(filter(None, found), None)) is None:
        return None
    if not len(batch.images):
        batch = replace(batch, images=_chosen(images_among(parts), images))
    return with_predictions(batch, parts)


def parse_sample(sample: Any) -> DetectionBatch:
    """Parse a dataset's sample as a batch of one. It may lack an image, a target, or both."""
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


@cache
def _by_priority(known: tuple[Adapter, ...]) -> list[list[Adapter]]:
    return [[a for a in known if a.goes_by_shape == by_shape] for by_shape in (False, True)]


def _chosen(*candidates: Sequence[Any]) -> Sequence[Any]:
    return next((images for images in candidates if len(images)), ())
