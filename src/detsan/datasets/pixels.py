"""Opens image files, and loads them as 8-bit RGB."""

import math
import os
import re
import stat
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TypeVar

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from detsan.datasets import tiff
from detsan.datasets.limits import MAX_PIXELS
from detsan.datasets.normalization import Normalization, Values, to_bytes
from detsan.datasets.table import Dataset
from detsan.errors import DetsanError
from detsan.findings import counted

Pixels = NDArray[np.uint8]
Channels = int | str | Sequence[int]
Item = TypeVar("Item")
Result = TypeVar("Result")

_QUARTER_TURNS = (5, 6, 7, 8)
_MAX_THREADS = 8
_ITEMS_PER_TASK = 16


class UnreadableImageError(DetsanError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        return f"cannot read {self.path}: {self.reason}"


class MissingCodecError(DetsanError):
    """Not an `UnreadableImageError`: the file is valid, so nothing may leave it out."""


class _PixelLimit:
    """Replaces Pillow's pixel limit with ours while any thread has an image open.

    Aerial photographs and microscope slides exceed Pillow's limit, which is global to the process.
    """

    def __init__(self) -> None:
        self._lock, self._holders = threading.Lock(), 0
        self._usual: int | None = None

    def __enter__(self) -> None:
        with self._lock:
            if not self._holders:
                self._usual, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS
            self._holders += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                Image.MAX_IMAGE_PIXELS = self._usual


_OUR_LIMIT = _PixelLimit()
_TOO_LARGE = f"it exceeds the limit of {MAX_PIXELS:,} pixels"


@contextmanager
def opened(path: Path | str) -> Iterator[Image.Image]:
    """Open an image with Pillow. Any error in the block becomes `UnreadableImageError`."""
    with _reading(path), _OUR_LIMIT, Image.open(path) as image:
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        yield image


@contextmanager
def opened_tiff(path: Path | str, pages_are_channels: bool = False) -> Iterator[tiff.Tiff | None]:
    """Like `opened`, with tifffile. Yield None if the file is not a TIFF."""
    with _reading(path), tiff.opened(path, pages_are_channels) as file:
        if file and math.prod(file.size_hw) > MAX_PIXELS:
            raise Image.DecompressionBombError
        yield file


@contextmanager
def _reading(path: Path | str) -> Iterator[None]:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise ValueError("it is not a regular file")
        yield
    except (UnreadableImageError, MissingCodecError):
        raise
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(Path(path), _TOO_LARGE) from error
    except UnidentifiedImageError as error:
        raise UnreadableImageError(Path(path), _why_unidentified(path)) from error
    except Exception as error:  # the decoders share no base class
        reason = getattr(error, "strerror", None) or str(error)
        if "requires the 'imagecodecs' package" in reason:
            raise MissingCodecError(f"to read {path}, run: pip install imagecodecs") from error
        raise UnreadableImageError(Path(path), reason) from error


def _why_unidentified(path: Path | str) -> str:
    with open(path, "rb") as file:
        head = file.read(32)
    if head.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; run git lfs pull"
    if head.startswith(tiff.SIGNATURES):
        return "it is a kind of TIFF that Pillow cannot read"
    return "it is not an image" if head else "it is empty"


def in_threads(work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Like `map`, but in threads. Meant for images: Pillow releases the GIL while it decodes."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = min(cores or 1, _MAX_THREADS)
    step = min(len(items) // threads + 1, _ITEMS_PER_TASK)
    tasks = (items[start : start + step] for start in range(0, len(items), step))
    with ThreadPoolExecutor(threads) as pool:
        for results in pool.map(lambda task: list(map(work, task)), tasks):
            yield from results


def orientation_of(image: Image.Image) -> int:
    """Return the EXIF orientation that the loader still has to apply; 1 is upright."""
    if image.format == "TIFF":  # Pillow rotates these itself
        return 1
    # A PNG's own getexif decodes the whole image, to look for a tag after the pixels.
    exif = Image.Image.getexif(image) if image.format == "PNG" else image.getexif()
    orientation = exif.get(ExifTags.Base.Orientation)
    return orientation if isinstance(orientation, int) and 1 <= orientation <= 8 else 1


def annotated_size(
    stored_hw: tuple[int, int], orientation: int, declared_hw: tuple[float, ...] | None
) -> tuple[tuple[int, int], bool]:
    """Return the size of the image as annotated, and whether to apply its EXIF orientation.

    Annotation tools are assumed to show it upright, unless the declared size shows otherwise.
    """
    height, width = stored_hw
    if orientation not in _QUARTER_TURNS or height == width:
        return stored_hw, orientation != 1
    return (stored_hw, False) if declared_hw == stored_hw else ((width, height), True)


class Header(Struct, frozen=True, array_like=True, gc=False):
    """What an image file holds."""

    stored_hw: tuple[int, int] = (0, 0)
    orientation: int = 1  # that the loader still has to apply
    is_deep: bool = False  # whether it has more than 8 bits, and so is stretched
    channels: int = 0
    has_alpha: bool = False  # as the last of them
    planes: int = 1


class PixelConversion(Struct, frozen=True):
    """How stored values become (H, W, 3) bytes. A run stores it, so field names must not change.

    Channels with more than 8 bits are stretched one by one, since cameras rarely use the full
    range. One channel gives grey, two give red and green, and three give RGB.
    """

    normalization: Normalization = "percentile"
    channels: tuple[int, ...] | None = None  # None: the first three, without alpha

    def with_channels(self, channels: Channels | None) -> "PixelConversion":
        """Return a copy that reads the user's `channels`. None changes nothing."""
        return PixelConversion(self.normalization, parse_channels(channels) or self.channels)

    def read(self, path: str | Path, declared_hw: tuple[float, ...] | None = None) -> Pixels:
        """Load a file. Its EXIF orientation is applied, unless `declared_hw` is the stored size."""
        with self.open(path) as image:
            if isinstance(image, np.ndarray):
                return self.convert_stored(image)
            stored_hw = (image.height, image.width)
            if annotated_size(stored_hw, orientation_of(image), declared_hw)[1]:
                image = ImageOps.exif_transpose(image) or image
            return self.convert(image)

    def convert(self, image: Values | Image.Image) -> Pixels:
        """Convert a PIL image, or an array of numbers: (H, W), (H, W, C) or (C, H, W)."""
        if isinstance(image, Image.Image):
            mode = _colour_mode(image)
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
            colours = slice(3) if len(channels) == 1 else slice(position, position + 1)
            pixels[..., colours] = to_bytes(values[..., channel], self.normalization)[..., None]
        return pixels

    @contextmanager
    def open(self, path: str | Path) -> Iterator[Values | Image.Image]:
        """Open a file. A TIFF that Pillow would misread gives its (H, W, C) values, upright."""
        with self._tiff(path) as file:
            if file and not file.is_ordinary:
                yield file.values[..., :-1] if file.has_alpha and not self.channels else file.values
                return
        with opened(path) as image:
            yield image

    def header(self, path: str | Path) -> Header:
        with self._tiff(path) as file:
            if file and not file.is_ordinary:
                return Header(
                    file.size_hw, 1, file.is_deep, file.channels, file.has_alpha, file.planes
                )
        with opened(path) as image:
            mode, stored_hw = _colour_mode(image), (image.height, image.width)
            bands, planes = Image.getmodebands(mode), file.planes if file else 1
            return Header(
                stored_hw, orientation_of(image), _is_deep(image), bands, "A" in mode, planes
            )

    def unread(self, path: str | Path) -> list[str]:
        """Describe what `read` leaves out of a file: planes of a stack, or channels."""
        try:
            header = PixelConversion(channels=self.channels).header(path)
            was_misread = self._is_pillow_only and self.header(path) != header
        except DetsanError:  # reported when the file is read
            return []
        parts = [self.unread_planes(header), self.unread_channels(header)]
        if was_misread and header.channels > 1:
            parts[1] = (
                "this run is from an older detsan, which reads only a part of this TIFF's values; "
                "pass --channels to read them in full"
            )
        return list(filter(None, parts))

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
    if _is_deep(image):
        image = Image.fromarray(to_bytes(np.asarray(image), "percentile"))
    return _in_mode(image, mode)


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _colour_mode(image: Image.Image) -> str:
    """Return the mode whose bands are the image's channels: grey or RGB, perhaps with alpha."""
    if _is_deep(image) or image.mode in ("L", "LA", "RGBA"):
        return image.mode
    return "L" if image.mode == "1" else "RGB"


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    if image.mode == "P":  # Pillow warns if a palette with alpha goes straight to RGB
        image = image.convert("RGBA")
    elif image.mode == "LAB":  # Pillow converts LAB only to RGB
        image = image.convert("RGB")
    return image if image.mode == mode else image.convert(mode)
