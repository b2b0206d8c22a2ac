"""Reads the layout and the values of a TIFF file, with any number of channels and planes."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from detsan.datasets import limits
from detsan.datasets.images.arrays import QUARTER_TURNS, Values, upright

if TYPE_CHECKING:
    import tifffile

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_UNNAMED_AXES = "IQ"
_MAX_TRAILING_CHANNELS = 16
_ORIENTATION_TAG, _NO_DATA_TAG = 274, 42113  # the second is GDAL's
_WHITE_IS_ZERO, _PALETTE = 0, 3  # of Photometric
_ALPHA = (1, 2)  # of ExtraSamples
_COLOR_SAMPLES = {2: 3, 5: 4, 6: 3, 8: 3}  # by Photometric: RGB, CMYK, YCbCr and Lab
_PILLOW_GRAYS = ("<b1", ">b1", "<u1", ">u1", "<u2", ">u2", "<i2", "<i4", "<f4")
_PILLOW_INVERTS = ("<b1", ">b1", "<u1", ">u1")
_PILLOW_WHITE_IS_ZERO = (*_PILLOW_INVERTS, "<u2", "<f4")
_FLOAT32_EXTREME = 3.4e38  # writers round this no-data value in many ways
_PILLOW_COMPRESSIONS = (1, 2, 3, 4, 5, 6, 7, 8, 32773, 32946)


class Tiff:
    """The first plane of an open TIFF file.

    The file may not say what its pages are. They are then planes, unless `pages_are_channels`.
    """

    def __init__(self, file: "tifffile.TiffFile", pages_are_channels: bool) -> None:
        self._series = file.series[0]
        self._page = self._series.keyframe
        self._is_big, self._file_bytes = file.is_bigtiff, file.filehandle.size
        self._type = file.byteorder + self._series.dtype.str[1:]
        named = zip(self._series.axes, self._series.shape, strict=True)
        axes, self._shape = zip(*((a, n) for a, n in named if n > 1 or a in "YX"), strict=True)
        self._axes = _name_axes("".join(axes), self._shape, pages_are_channels)
        lengths = dict(zip(self._axes, self._shape, strict=True))
        self._orientation = int(self._page.tags.valueof(_ORIENTATION_TAG, 1))
        height, width = lengths["Y"], lengths["X"]
        self.size_hw = (width, height) if self._orientation in QUARTER_TURNS else (height, width)
        self.channels: int = lengths.get("C", 1)
        self.is_deep: bool = self._series.dtype.itemsize > 1
        # Smaller series are thumbnails. Those of the same shape were appended one by one.
        repeats = sum(
            series.shape == self._series.shape and series.keyframe.is_mask == self._page.is_mask
            for series in file.series
        )
        self.planes: int = repeats * math.prod(self._shape) // (height * width * self.channels)
        # A tile is decoded whole, however small the image is.
        samples = max(height * width * self.channels, self._page.size, math.prod(self._page.chunks))
        self.decoded_bytes: int = samples * self._series.dtype.itemsize
        self.is_white_at_zero: bool = self._page.photometric == _WHITE_IS_ZERO

    @property
    def is_ordinary(self) -> bool:
        """Whether Pillow reads every value. It needs no extra codecs, and knows color spaces."""
        page = self._page
        if page.compression not in _PILLOW_COMPRESSIONS or self.channels != page.samplesperpixel:
            return False
        is_sparse = 0 in page.databytecounts  # GDAL leaves out tiles that hold no data
        if is_sparse or (self._is_big and self._type.startswith(">")):
            return False
        if self.is_white_at_zero:
            return self.channels == 1 and self._type in _PILLOW_WHITE_IS_ZERO
        if self.channels == 1:
            return self._type in _PILLOW_GRAYS
        colors = _COLOR_SAMPLES.get(page.photometric, 1)
        return self._series.dtype == np.uint8 and self.channels == colors + self._declares_alpha

    @property
    def pages(self) -> int:
        """Count the planes, and each channel that is stored as its own page."""
        return self.planes * (self.channels if self._page.samplesperpixel == 1 else 1)

    @property
    def samples(self) -> int:
        """Count the channels of one page."""
        return int(self._page.samplesperpixel)

    @property
    def is_inverted_by_pillow(self) -> bool:
        return self.is_ordinary and self.is_white_at_zero and self._type in _PILLOW_INVERTS

    @property
    def has_palette(self) -> bool:
        return self._page.photometric == _PALETTE and self.channels == 1

    @cached_property
    def no_data(self) -> float | None:
        """The value that marks a pixel as not measured, if the file names one."""
        with suppress(ValueError):
            return float(str(self._page.tags.valueof(_NO_DATA_TAG, "")).replace(",", "."))
        return None

    @property
    def needs_tags(self) -> bool:
        """Whether `as_shown` changes the values that the decoder gives."""
        if self.is_deep and self.no_data is not None:
            return True
        if self.is_white_at_zero:
            return not self.is_inverted_by_pillow
        return self.has_palette and not self.is_ordinary

    def without_no_data(self, values: Values) -> Values:
        """Return stored values as a masked array, if the file has a value for "no data"."""
        if self.no_data is None:
            return values
        if math.isnan(self.no_data):
            missing = np.isnan(values)
        elif values.dtype == np.float32 and abs(self.no_data) >= _FLOAT32_EXTREME:
            missing = (
                values <= -_FLOAT32_EXTREME if self.no_data < 0 else values >= _FLOAT32_EXTREME
            )
        else:
            missing = values == self.no_data
        return np.ma.MaskedArray(values, missing)

    def as_shown(self, values: Values) -> Values:
        """Apply the tags to stored (H, W, C) values. 8-bit values for "no data" are kept."""
        if self.has_palette and (colors := self._page.colormap) is not None:
            return np.asarray((colors.T >> 8).astype(np.uint8)[values[..., 0].astype(np.intp)])
        values = self.without_no_data(values) if self.is_deep else values
        if not self.is_white_at_zero:
            return values
        if values.dtype.kind != "f":
            return ~values
        # Without masked arithmetic, which would hide the pixels that are not finite.
        return np.ma.MaskedArray(1 - np.asarray(values, float), np.ma.getmask(values))

    @property
    def has_alpha(self) -> bool:
        """Whether the last channel is transparency. Writers also declare a fourth band as alpha."""
        if not self._declares_alpha or self.is_ordinary:
            return self._declares_alpha
        last = self.values[..., -1]
        return bool(np.count_nonzero((last > last.min()) & (last < last.max())) < last.size / 2)

    @cached_property
    def values(self) -> Values:
        """(H, W, C) as stored, but upright."""
        limits.require_decodable(self.decoded_bytes, self._file_bytes)
        order = [axis for axis in self._axes if axis in "YXC"]
        plane = self._first_plane().transpose([order.index(a) for a in "YXC" if a in order])
        return np.asarray(upright(np.atleast_3d(plane), self._orientation))

    def _first_plane(self) -> Values:
        """Decode only the pages that are needed, since a stack may not fit in memory."""
        series, shape = self._series, self._shape
        index = tuple(slice(None) if axis in "YXC" else 0 for axis in self._axes)
        if self.planes == 1 or series.dataoffset is not None:  # the second needs no decoding
            return series.asarray(out="memmap" if self.planes > 1 else None).reshape(shape)[index]
        outer = next(n for n in range(len(shape) + 1) if math.prod(shape[n:]) <= self._page.size)
        limits.require_pages(math.prod(shape[:outer]))
        pages = np.arange(math.prod(shape[:outer])).reshape(shape[:outer])[index[:outer]]
        stored = series.asarray(key=pages.ravel().tolist()).reshape(*pages.shape, *shape[outer:])
        return stored[(..., *index[outer:])]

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
        limits.require_pages(len(file.pages))
        if len(file.pages) > limits.MAX_LOOSE_PAGES and not _is_one_stack(file):
            raise limits.LimitError(
                f"it exceeds the limit of {limits.MAX_LOOSE_PAGES:,} pages that are not one stack"
            )
        if len(set(re.findall(r'FileName="([^"]*)"', file.ome_metadata or ""))) > 1:
            file.is_ome = False
        else:  # tifffile makes a list of all the pages that the text declares
            limits.require_pages(_count_declared_pages(file.ome_metadata or ""))
        yield Tiff(file, pages_are_channels)


def _is_one_stack(file: "tifffile.TiffFile") -> bool:
    if file.is_shaped:  # tifffile wrote it, and describes each stack on its first page
        return not any(file.pages[n].aspage().is_shaped for n in range(1, limits.MAX_LOOSE_PAGES))
    return bool(file.is_ome or file.is_imagej or file.is_uniform)


def _count_declared_pages(ome_xml: str) -> int:
    def numbers(names: str, text: str) -> list[int]:
        return [int(n) for n in re.findall(rf"""\b(?:{names})\s*=\s*["']\s*(\d+)""", text)]

    images = re.findall(r"Pixels\s[^<>]*", ome_xml)
    planes = sum(math.prod(numbers("Size[ZCT]", image)) for image in images)
    return max(planes, sum(numbers("PlaneCount|NumPlanes", ome_xml)))


def _name_axes(axes: str, shape: tuple[int, ...], pages_are_channels: bool) -> str:
    """Return tifffile's axes with at most one "C", for the channels. Others but YX are planes."""
    if "S" in axes:
        return axes.replace("C", "Q").replace("S", "C")
    if len(axes) == 3 and axes[0] in _UNNAMED_AXES:
        if shape[2] <= _MAX_TRAILING_CHANNELS < min(shape[:2]):  # (H, W, C), saved as H pages
            return "YXC"
        return "CYX" if pages_are_channels else axes
    return axes
