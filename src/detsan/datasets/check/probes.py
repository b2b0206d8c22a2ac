"""Opens each of a dataset's images, and reads its header or all of its pixels."""

import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import msgspec
import numpy as np
from PIL import Image

from detsan.datasets import Dataset
from detsan.datasets.check.cache import FileCache
from detsan.datasets.check.duplicates import comparison
from detsan.datasets.folders import name_of
from detsan.datasets.images.arrays import Values
from detsan.datasets.images.failures import machine_failures
from detsan.datasets.images.files import UnreadableImageError, in_threads
from detsan.datasets.pixels import Header, PixelConversion
from detsan.detection.arrays import Flags, Integers

ImageDepth = Literal["decode", "headers", "none"]
Progress = Callable[[int, int], None]  # images done, and the total

_CACHE_VERSION = 3  # increase it whenever a cached result of decoding would change


class ImageProbe(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The result of opening one image."""

    header: Header = Header()
    file_bytes: int = 0
    thumbnail: bytes = b""  # only of an image that was decoded
    is_jpeg: bool = False  # if so, it is shrunk while it is decoded
    rule: str | None = None  # the rule it breaks, if it cannot be used
    message: str = ""
    may_be_valid: bool = False


@dataclass(frozen=True)
class ImageProbes:
    """The results of opening all of a dataset's images."""

    depth: ImageDepth
    conversion: PixelConversion
    of_image: Sequence[ImageProbe]  # empty at the depth "none"
    size_hw: Integers  # (M, 2) as `load_image` gives it; 0 where the file was not read

    @property
    def were_read(self) -> Flags:
        return self.size_hw[:, 0] > 0


def probe_images(
    dataset: Dataset, depth: ImageDepth, conversion: PixelConversion, progress: Progress | None
) -> ImageProbes:
    if depth == "none":
        return ImageProbes(depth, conversion, (), np.zeros((len(dataset.images), 2), np.int64))
    paths = [os.path.join(dataset.root, file) for file in dataset.images.file]
    probes = []
    cache = FileCache(cache_name("images", conversion), dataset.root, ImageProbe)
    with warnings.catch_warnings(), cache:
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
        probe.header.size_hw(tuple(declared))
        for probe, declared in zip(probes, dataset.images.declared_size_hw.tolist(), strict=True)
    ]
    return ImageProbes(depth, conversion, probes, np.array(sizes, np.int64).reshape(-1, 2))


def cache_name(kind: str, conversion: PixelConversion) -> str:
    """Name the cache for one kind of result that depends on decoded pixels."""
    method = conversion.version, conversion.normalization, *(conversion.channels or ())
    return "-".join(map(str, [kind, _CACHE_VERSION, *method]))


def _probe(
    path: str, conversion: PixelConversion, cache: FileCache[ImageProbe] | None
) -> ImageProbe:
    """Decode one image, or read only its header if there is no cache.

    Failures are not cached, because they may be temporary. Those of the machine are raised.
    """
    try:
        with machine_failures(path):
            status = os.stat(path)
    except (OSError, ValueError):
        return ImageProbe(rule="image-missing", message=f"{name_of(path)} does not exist")
    try:
        if cache is None:
            return ImageProbe(conversion.header(path), status.st_size)
        if not (probe := cache.get(path, status)):
            probe = _decoded(path, conversion, status.st_size)
            cache.put(path, status, probe)
    except UnreadableImageError as error:
        message = f"{name_of(path)} cannot be read: {error.reason}"
        return ImageProbe(rule="image-unreadable", message=message, may_be_valid=error.may_be_valid)
    return probe


def _decoded(path: str, conversion: PixelConversion, file_bytes: int) -> ImageProbe:
    """Decode an image, the only way to find truncation. A JPEG is decoded at 1/8 size."""
    header = conversion.header(path)
    if conversion.missing_channel(header.channels):
        return ImageProbe(header, file_bytes)
    with conversion.open(path) as image:
        thumbnail = comparison.thumbnail(image, conversion)
        not_finite = _count_not_finite(image, conversion) if header.is_deep else 0
        is_jpeg = getattr(image, "format", None) in ("JPEG", "MPO")
    if not_finite:
        message = f"an image has NaN or infinite pixels: {not_finite:,} of them"
        return ImageProbe(header, rule="image-range", message=message)
    return ImageProbe(header, file_bytes, thumbnail, is_jpeg)


def _count_not_finite(image: Values | Image.Image, conversion: PixelConversion) -> int:
    """Count the values that are read and not finite, apart from those marked as "no data"."""
    values = np.atleast_3d(np.asanyarray(image))
    channels = conversion.channels or range(min(3, values.shape[2]))
    planes = (np.ma.filled(values[..., channel], 0) for channel in channels)
    return sum(int(np.count_nonzero(~np.isfinite(plane))) for plane in planes)
