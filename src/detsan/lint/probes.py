"""Opens each of a dataset's images, and reads its header or all of its pixels."""

import math
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Literal

import msgspec
import numpy as np
from PIL import Image

from detsan.datasets import Dataset
from detsan.datasets.folders import name_of
from detsan.datasets.normalization import Values
from detsan.datasets.pixels import (
    Header,
    PixelConversion,
    UnreadableImageError,
    annotated_size,
    in_threads,
)
from detsan.lint import near_duplicates
from detsan.lint.cache import FileCache
from detsan.targets.objects import Flags, Integers

ImageDepth = Literal["decode", "headers", "none"]
Progress = Callable[[int, int], None]  # images done, and the total

_CACHE_NAME = "images-2"  # increase the number whenever a file's probe would change
_HUGE_PIXELS = 50_000_000
_ONE_HUGE_IMAGE = threading.Lock()


class Probe(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The result of opening one image."""

    header: Header = Header()
    file_bytes: int = 0
    thumbnail: bytes = b""  # only of an image that was decoded
    rule: str | None = None  # the rule it breaks, if it cannot be used
    message: str = ""


@dataclass(frozen=True)
class Probes:
    depth: ImageDepth
    conversion: PixelConversion
    of_image: Sequence[Probe]  # empty at the depth "none"
    size_hw: Integers  # (M, 2) as `load_image` gives it; 0 where the file was not read

    @property
    def were_read(self) -> Flags:
        return self.size_hw[:, 0] > 0


def probe_images(
    dataset: Dataset, depth: ImageDepth, conversion: PixelConversion, progress: Progress | None
) -> Probes:
    if depth == "none":
        return Probes(depth, conversion, (), np.zeros((len(dataset.images), 2), np.int64))
    paths = [os.path.join(dataset.root, file) for file in dataset.images.file]
    probes = []
    name = "-".join(map(str, [_CACHE_NAME, conversion.normalization, *(conversion.channels or ())]))
    with warnings.catch_warnings(), FileCache(name, dataset.root, Probe) as cache:
        warnings.simplefilter("ignore")  # Pillow's warnings do not say which file they are about
        if depth == "decode":
            results = in_threads(lambda path: _probe(path, conversion, cache), paths)
        else:  # headers are parsed in Python, so threads would not help
            results = (_probe(path, conversion, None) for path in paths)
        for probe in results:
            probes.append(probe)
            if progress:
                progress(len(probes), len(paths))
    sizes = [
        annotated_size(probe.header.stored_hw, probe.header.orientation, tuple(declared))[0]
        for probe, declared in zip(probes, dataset.images.declared_size_hw.tolist(), strict=True)
    ]
    return Probes(depth, conversion, probes, np.array(sizes, np.int64).reshape(-1, 2))


def _probe(path: str, conversion: PixelConversion, cache: FileCache[Probe] | None) -> Probe:
    """Decode one image, or read only its header if there is no cache.

    Failures are not cached, because they may be temporary.
    """
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return Probe(rule="image-missing", message=f"{name_of(path)} does not exist")
    try:
        if cache is None:
            return Probe(conversion.header(path), status.st_size)
        if not (probe := cache.get(path, status)):
            probe = _decoded(path, conversion, status.st_size)
            cache.put(path, status, probe)
    except UnreadableImageError as error:
        message = f"{name_of(path)} cannot be read: {error.reason}"
        return Probe(rule="image-unreadable", message=message)
    return probe


def _decoded(path: str, conversion: PixelConversion, file_bytes: int) -> Probe:
    """Decode an image, the only way to find truncation. A JPEG is decoded at 1/8 size."""
    header = conversion.header(path)
    if conversion.missing_channel(header.channels):
        return Probe(header, file_bytes)
    is_huge = math.prod(header.stored_hw) > _HUGE_PIXELS
    with _ONE_HUGE_IMAGE if is_huge else nullcontext(), conversion.open(path) as image:
        thumbnail = near_duplicates.thumbnail(image, conversion)
        not_finite = _count_not_finite(image, conversion) if header.is_deep else 0
    if not_finite:
        message = f"an image has NaN or infinite pixels: {not_finite:,} of them"
        return Probe(header, rule="image-range", message=message)
    return Probe(header, file_bytes, thumbnail)


def _count_not_finite(image: Values | Image.Image, conversion: PixelConversion) -> int:
    values = np.atleast_3d(np.asarray(image))
    channels = conversion.channels or range(min(3, values.shape[2]))
    return sum(int(np.count_nonzero(~np.isfinite(values[..., channel]))) for channel in channels)
