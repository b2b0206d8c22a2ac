"""Loads image files as 8-bit RGB."""

import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray
from PIL import Image, ImageOps

from detsan.datasets.images import deep_color, tiff
from detsan.datasets.images.arrays import Normalization, Values, annotated_size, to_bytes, upright
from detsan.datasets.images.files import (
    UnreadableImageError,
    is_deep_gray,
    opened,
    opened_header,
    opened_tiff,
    orientation_of,
    size_of,
    tiff_values,
)
from detsan.datasets.table import Dataset
from detsan.errors import DetsanError
from detsan.findings import counted

__all__ = ["UnreadableImageError"]

Pixels = NDArray[np.uint8]
Channels = int | str | Sequence[int]

_VERSION = 2


class Header(Struct, frozen=True, array_like=True, gc=False):
    """What an image file holds."""

    stored_hw: tuple[int, int] = (0, 0)
    orientation: int = 1  # that the loader still has to apply
    is_deep: bool = False  # whether it has more than 8 bits, and so is stretched
    channels: int = 0
    has_alpha: bool = False  # as the last of them
    planes: int = 1

    def size_hw(self, declared_hw: tuple[float, ...] | None = None) -> tuple[int, int]:
        """Return the size that `PixelConversion.read` gives."""
        return annotated_size(self.stored_hw, self.orientation, declared_hw)[0]


class PixelConversion(Struct, frozen=True):
    """How stored values become (H, W, 3) bytes. A run stores it, so field names must not change.

    Channels with more than 8 bits are stretched one by one, since cameras rarely use the full
    range. One channel gives gray, two give red and green, and three give RGB.
    """

    normalization: Normalization = "percentile"
    channels: tuple[int, ...] | None = None  # None: the first three, without alpha
    # Version 1 keeps the top 8 bits of deep color files, and ignores TIFF's tags for "no data" and
    # for white at zero. Its runs were trained on those pixels.
    version: int = _VERSION

    @property
    def is_outdated(self) -> bool:
        """Whether it belongs to a run from an older detsan."""
        return self.version < _VERSION or self.normalization == "min-max"

    def with_channels(self, channels: Channels | None) -> "PixelConversion":
        """Return a copy that reads the user's `channels`. None changes nothing."""
        return structs.replace(self, channels=parse_channels(channels) or self.channels)

    def read(self, path: str | Path, declared_hw: tuple[float, ...] | None = None) -> Pixels:
        """Load a file. Its EXIF orientation is applied, unless `declared_hw` is the stored size."""
        with self.open(path, declared_hw) as image:
            if isinstance(image, np.ndarray):
                return self.convert_stored(image)
            stored_hw = (image.height, image.width)
            if annotated_size(stored_hw, orientation_of(image), declared_hw)[1]:
                image = ImageOps.exif_transpose(image) or image
            return self.convert(image)

    def convert(self, image: Values | Image.Image) -> Pixels:
        """Convert a PIL image, or an array of numbers: (H, W), (H, W, C) or (C, H, W)."""
        if isinstance(image, Image.Image):
            mode = _color_mode(image)
            return self.convert_stored(np.atleast_3d(np.array(_in_mode(image, mode))), mode == "LA")
        if image.ndim not in (2, 3) or not image.size or image.dtype.kind not in "buif":
            raise DetsanError(
                "an image must be an array of numbers with shape (H, W), (H, W, C) or (C, H, W), "
                f"not {image.dtype} with shape {image.shape}"
            )
        is_channels_first = image.ndim == 3 and image.shape[2] > max(4, image.shape[0])
        return self.convert_stored(
            np.moveaxis(image, 0, 2) if is_channels_first else np.atleast_3d(image)
        )

    def convert_stored(self, values: Values, has_alpha: bool = False) -> Pixels:
        """Convert values whose shape is known to be (H, W, C)."""
        height, width, count = values.shape
        if reason := self.missing_channel(count):
            raise DetsanError(reason)
        channels = self.channels or tuple(range(min(count - has_alpha, 3)))
        if values.dtype == np.uint8 and count == 3 and channels == (0, 1, 2):
            return np.ascontiguousarray(values)
        pixels = np.zeros((height, width, 3), np.uint8)
        for position, channel in enumerate(channels):
            colors = slice(3) if len(channels) == 1 else slice(position, position + 1)
            pixels[..., colors] = to_bytes(values[..., channel], self.normalization)[..., None]
        return pixels

    @contextmanager
    def open(
        self, path: str | Path, declared_hw: tuple[float, ...] | None = None
    ) -> Iterator[Values | Image.Image]:
        """Open a file. One that Pillow would misread gives its (H, W, C) values.

        They are turned as in `read`, and masked where the file marks them as "no data".
        """
        with self._tiff(path) as file:
            needs_tags = file and file.needs_tags and not self.is_outdated
            if file and (needs_tags or not file.is_ordinary):
                values = tiff_values(file, path)
                values = values[..., :-1] if file.has_alpha and not self.channels else values
                yield file.as_shown(values) if needs_tags else values
                return
        with opened(path) as image:
            if not (count := self._deep_channels(image)):
                yield image
                return
            orientation, values = orientation_of(image), deep_color.read(image, path)
            if annotated_size(size_of(image), orientation, declared_hw)[1]:
                values = upright(values, orientation)
            yield values[..., :-1] if count in (2, 4) and not self.channels else values

    def header(self, path: str | Path) -> Header:
        with self._tiff(path) as file:
            if file and not file.is_ordinary:
                is_deep = file.is_deep and (self.is_outdated or not file.has_palette)
                return Header(file.size_hw, 1, is_deep, file.channels, file.has_alpha, file.planes)
        with opened_header(path) as image:
            if count := self._deep_channels(image):
                return Header(size_of(image), orientation_of(image), True, count, count in (2, 4))
            mode = _color_mode(image)
            bands, planes = Image.getmodebands(mode), file.planes if file else 1
            is_deep = is_deep_gray(image)
            return Header(
                size_of(image), orientation_of(image), is_deep, bands, "A" in mode, planes
            )

    def unread(self, path: str | Path) -> list[str]:
        """Describe what `read` leaves out of a file: planes of a stack, channels, bits or tags."""
        try:
            header = PixelConversion(channels=self.channels).header(path)
            older = self._misread_part(path, header) if self.is_outdated else ""
        except DetsanError:  # reported when the file is read
            return []
        parts = [self.unread_planes(header), older or self.unread_channels(header)]
        return list(filter(None, parts))

    def _misread_part(self, path: str | Path, header: Header) -> str:
        start, again = "this run is from an older detsan, which", "train again to read it in full"
        differs = header.channels > 1 and self.header(path) != header
        with opened_tiff(path) as file:
            if file and differs and self._is_pillow_only:
                return (
                    f"{start} reads only a part of this TIFF's values; "
                    "pass --channels to read them in full"
                )
            if file and file.needs_tags:
                return f"{start} ignores this TIFF's no-data value or Photometric tag; {again}"
        return f"{start} reads only the top 8 bits of this file; {again}" if differs else ""

    def unread_planes(self, header: Header) -> str:
        message = f"an image is a stack of {header.planes:,} planes, and only the first is read"
        return message if header.planes > 1 else ""

    def unread_channels(self, header: Header) -> str:
        count = header.channels - header.has_alpha
        message = f"an image has {count} channels, and only 0, 1 and 2 are read"
        return message if count > 3 and not self.channels else ""

    def missing_channel(self, count: int) -> str:
        """Explain why an image with `count` channels cannot be read. Return "" if it can."""
        if not self.channels or max(self.channels) < count:
            return ""
        return (
            f"channel {max(self.channels)} is to be read, but the image has "
            f"{counted(count, 'channel')}; --channels counts from 0"
        )

    @property
    def _is_pillow_only(self) -> bool:
        """Runs that stretch by min-max were trained on what Pillow makes of a TIFF."""
        return self.normalization == "min-max" and not self.channels

    def _deep_channels(self, image: Image.Image) -> int:
        return 0 if self.is_outdated else deep_color.count_channels(image)

    def _tiff(self, path: str | Path) -> AbstractContextManager[tiff.Tiff | None]:
        return nullcontext() if self._is_pillow_only else opened_tiff(path, bool(self.channels))


DEFAULT_CONVERSION = PixelConversion()


def parse_channels(channels: Channels | None) -> tuple[int, ...] | None:
    """Read the value of --channels: 1, "2,1,0" or (2, 1, 0)."""
    if channels is None:
        return None
    words = re.split(r"[,\s]+", " ".join(map(str, np.ravel(channels))).strip())
    if len(words) > 3 or not all(word.isdecimal() for word in words):
        raise DetsanError(
            "--channels takes one to three channel numbers, counted from 0, such as 1 or 2,1,0, "
            f"not {channels!r}"
        )
    return tuple(map(int, words))


def load_image(
    dataset: Dataset, image: int, conversion: PixelConversion = DEFAULT_CONVERSION
) -> Pixels:
    """Load an image as (H, W, 3) RGB, in the orientation that was annotated."""
    return conversion.read(dataset.image_path(image), tuple(dataset.images.declared_size_hw[image]))


def read_pixels(path: str | Path) -> Pixels:
    """Load a file as (H, W, 3) RGB, with the default conversion."""
    return DEFAULT_CONVERSION.read(path)


def in_eight_bits(image: Image.Image, mode: str) -> Image.Image:
    """Convert an image of any bit depth to "L" or "RGB"."""
    if is_deep_gray(image):
        image = Image.fromarray(to_bytes(np.asarray(image), "percentile"))
    return _in_mode(image, mode)


def _color_mode(image: Image.Image) -> str:
    """Return the mode whose bands are the image's channels: gray or RGB, perhaps with alpha."""
    if is_deep_gray(image) or image.mode in ("L", "LA", "RGBA"):
        return image.mode
    return "L" if image.mode == "1" else "RGB"


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    if image.mode == "P" and "transparency" in image.info:  # else Pillow warns
        image = image.convert("RGBA")
    elif image.mode == "LAB":  # Pillow converts LAB only to RGB
        image = image.convert("RGB")
    return image if image.mode == mode else image.convert(mode)
