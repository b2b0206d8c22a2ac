"""Opens each of a dataset's images, and reads its header or all of its pixels."""

import os
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Literal

import msgspec
import numpy as np

from detsan.datasets import Dataset
from detsan.datasets.folders import name_of
from detsan.datasets.pixels import (
    UnreadableImageError,
    annotated_size,
    in_threads,
    opened,
    orientation_of,
)
from detsan.lint import near_duplicates
from detsan.lint.cache import FileCache
from detsan.targets.objects import Flags, Integers

ImageDepth = Literal["decode", "headers", "none"]
Progress = Callable[[int, int], None]  # images done, and the total

_CACHE_NAME = "images-1"  # increase the number whenever a file's probe would change
_HUGE_PIXELS = 100_000_000
_ONE_HUGE_IMAGE = threading.Lock()


class Probe(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The result of opening one image."""

    stored_hw: tuple[int, int] = (0, 0)
    orientation: int = 1
    file_bytes: int = 0
    thumbnail: bytes = b""  # only of an image that was decoded
    rule: str | None = None  # the rule it breaks, if it cannot be used
    message: str = ""


@dataclass(frozen=True)
class Probes:
    depth: ImageDepth
    of_image: Sequence[Probe]  # empty at the depth "none"
    size_hw: Integers  # (M, 2) as `load_image` gives it; 0 where the file was not read

    @property
    def were_read(self) -> Flags:
        return self.size_hw[:, 0] > 0


def probe_images(dataset: Dataset, depth: ImageDepth, progress: Progress | None) -> Probes:
    if depth == "none":
        return Probes(depth, (), np.zeros((len(dataset.images), 2), np.int64))
    paths = [os.path.join(dataset.root, file) for file in dataset.images.file]
    probes = []
    with warnings.catch_warnings(), FileCache(_CACHE_NAME, dataset.root, Probe) as cache:
        warnings.simplefilter("ignore")  # Pillow's warnings do not say which file they are about
        if depth == "decode":
            results = in_threads(lambda path: _probe(path, cache), paths)
        else:  # headers are parsed in Python, so threads would not help
            results = (_probe(path, None) for path in paths)
        for probe in results:
            probes.append(probe)
            if progress:
                progress(len(probes), len(paths))
    sizes = [
        annotated_size(probe.stored_hw, probe.orientation, tuple(declared))[0]
        for probe, declared in zip(probes, dataset.images.declared_size_hw.tolist(), strict=True)
    ]
    return Probes(depth, probes, np.array(sizes, np.int64).reshape(-1, 2))


def _probe(path: str, cache: FileCache[Probe] | None) -> Probe:
    """Decode one image, or read only its header if there is no cache.

    Failures are not cached, because they may be temporary.
    """
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return Probe(rule="image-missing", message=f"{name_of(path)} does not exist")
    try:
        if cache is None:
            with opened(path) as image:
                return Probe((image.height, image.width), orientation_of(image), status.st_size)
        if not (probe := cache.get(path, status)):
            probe = _decoded(path, status.st_size)
            cache.put(path, status, probe)
    except UnreadableImageError as error:
        message = f"{name_of(path)} cannot be read: {error.reason}"
        return Probe(rule="image-unreadable", message=message)
    return probe


def _decoded(path: str, file_bytes: int) -> Probe:
    """Decode an image, the only way to find truncation. A JPEG is decoded at 1/8 size."""
    with opened(path) as image:
        stored_hw, orientation = (image.height, image.width), orientation_of(image)
        with _ONE_HUGE_IMAGE if image.height * image.width > _HUGE_PIXELS else nullcontext():
            thumbnail = near_duplicates.thumbnail(image, orientation)
            not_finite = (
                np.count_nonzero(~np.isfinite(np.asarray(image))) if image.mode == "F" else 0
            )
    if not_finite:
        message = f"an image has NaN or infinite pixels: {not_finite:,} of them"
        return Probe(stored_hw, orientation, rule="image-range", message=message)
    return Probe(stored_hw, orientation, file_bytes, thumbnail)
