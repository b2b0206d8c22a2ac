"""Reads the layout and the values of a TIFF file, with any number of channels and planes."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from detsan.datasets.normalization import Values

if TYPE_CHECKING:
    import tifffile

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_UNNAMED_AXES = "IQ"
_MAX_TRAILING_CHANNELS = 16
_ORIENTATION_TAG = 274
_ALPHA = (1, 2)  # of ExtraSamples
_COLOUR_SAMPLES = {2: 3, 5: 4, 6: 3, 8: 3}  # by Photometric: RGB, CMYK, YCbCr and Lab
_PILLOW_GREYS = ("<b1", ">b1", "<u1", ">u1", "<u2", ">u2", "<i2", "<i4", "<f4")
_PILLOW_COMPRESSIONS = (1, 2, 3, 4, 5, 6, 7, 8, 32773, 32946)


class Tiff:
    """The first plane of an open TIFF file.

    The file may not say what its pages are. They are then planes, unless `pages_are_channels`.
    """

    def __init__(self, file: "tifffile.TiffFile", pages_are_channels: bool) -> None:
        self._series = file.series[0]
        self._page = self._series.keyframe
        self._byte_order, self._is_big = file.byteorder, file.is_bigtiff
        named = zip(self._series.axes, self._series.shape, strict=True)
        axes, self._shape = zip(*((a, n) for a, n in named if n > 1 or a in "YX"), strict=True)
        self._axes = _name_axes("".join(axes), self._shape, pages_are_channels)
        lengths = dict(zip(self._axes, self._shape, strict=True))
        self._orientation = int(self._page.tags.valueof(_ORIENTATION_TAG, 1))
        height, width = lengths["Y"], lengths["X"]
        self.size_hw = (width, height) if 5 <= self._orientation <= 8 else (height, width)
        self.channels: int = lengths.get("C", 1)
        self.is_deep: bool = self._series.dtype.itemsize > 1
        # Smaller series are thumbnails. Those of the same shape were appended one by one.
        repeats = sum(series.shape == self._series.shape for series in file.series)
        self.planes: int = repeats * math.prod(self._shape) // (height * width * self.channels)

    @property
    def is_ordinary(self) -> bool:
        """Whether Pillow reads every value. It needs no extra codecs, and knows colour spaces."""
        page = self._page
        if page.compression not in _PILLOW_COMPRESSIONS or self.channels != page.samplesperpixel:
            return False
        if self._is_big and self._byte_order == ">":
            return False
        if self.channels == 1:
            return self._byte_order + self._series.dtype.str[1:] in _PILLOW_GREYS
        colours = _COLOUR_SAMPLES.get(page.photometric, 1)
        return self._series.dtype == np.uint8 and self.channels == colours + self._declares_alpha

    @property
    def pages(self) -> int:
        """Count the planes, and each channel that is stored as its own page."""
        return self.planes * (self.channels if self._page.samplesperpixel == 1 else 1)

    @property
    def is_unusual_grey(self) -> bool:
        """Whether its pages are grey, and not for Pillow: a mask of 64-bit ids, say."""
        return self._page.samplesperpixel == 1 and not self.is_ordinary

    @property
    def has_alpha(self) -> bool:
        """Whether the last channel is transparency. Writers also declare a fourth band as alpha."""
        if not self._declares_alpha or self.is_ordinary:
            return self._declares_alpha
        last = self.values[..., -1]
        return bool(np.count_nonzero((last > last.min()) & (last < last.max())) < last.size / 2)

    @cached_property
    def values(self) -> Values:
        """(H, W, C), upright."""
        # Mapped, since a stack may not fit in memory.
        stored = self._series.asarray(out="memmap" if self.planes > 1 else None).reshape(
            self._shape
        )
        plane = stored[tuple(slice(None) if axis in "YXC" else 0 for axis in self._axes)]
        order = [axis for axis in self._axes if axis in "YXC"]
        plane = np.atleast_3d(plane.transpose([order.index(a) for a in "YXC" if a in order]))
        if 5 <= self._orientation <= 8:
            plane = plane.swapaxes(0, 1)
        plane = plane[::-1] if self._orientation in (3, 4, 7, 8) else plane
        return np.asarray(plane[:, ::-1] if self._orientation in (2, 3, 6, 7) else plane)

    @property
    def _declares_alpha(self) -> bool:
        return any(sample in _ALPHA for sample in self._page.extrasamples[-1:])


@contextmanager
def opened(path: Path | str, pages_are_channels: bool) -> Iterator[Tiff | None]:
    """Open a file with tifffile. Yield None if it is not a TIFF."""
    with open(path, "rb") as handle:
        if handle.read(4) not in SIGNATURES:
            yield None
            return
    import tifffile  # slow to import, and most datasets have no TIFF

    # A microscope's metadata can join many files into one series. To us, each file is an image.
    with tifffile.TiffFile(path, is_mmstack=False, is_ndtiff=False) as file:
        if not file.pages:
            raise ValueError("it is truncated, or holds no image")
        if len(set(re.findall(r'FileName="([^"]*)"', file.ome_metadata or ""))) > 1:
            file.is_ome = False
        yield Tiff(file, pages_are_channels)


def _name_axes(axes: str, shape: tuple[int, ...], pages_are_channels: bool) -> str:
    """Return tifffile's axes with at most one "C", for the channels. Others but YX are planes."""
    if "S" in axes:
        return axes.replace("C", "Q").replace("S", "C")
    if len(axes) == 3 and axes[0] in _UNNAMED_AXES:
        if shape[2] <= _MAX_TRAILING_CHANNELS < min(shape[:2]):  # (H, W, C), saved as H pages
            return "YXC"
        return "CYX" if pages_are_channels else axes
    return axes
