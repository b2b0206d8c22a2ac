"""Opens image files within the limits, and says why one cannot be read."""

import os
import re
import stat
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import numpy as np
import PIL
from PIL import ExifTags, Image, UnidentifiedImageError

from detsan.datasets import limits
from detsan.datasets.images import deep_color, tiff
from detsan.datasets.images.arrays import QUARTER_TURNS, Values
from detsan.datasets.images.failures import MachineError, machine_failures
from detsan.errors import DetsanError

_MAX_WEBP_PIXELS = 16_383**2
_TIFF_YCBCR, _TIFF_JPEG = 6, 7
_OTHER_FORMATS = {
    "HEIC": rb"....ftyp(he|mif1|msf1)",
    "JPEG XL": rb"\xff\x0a|....JXL ",
    "OpenEXR": rb"v/1\x01",
    "NumPy": rb"\x93NUMPY",
    "DICOM": rb".{128}DICM",
}
_IS_BEFORE_PILLOW_11_3 = tuple(map(int, PIL.__version__.split(".")[:2])) < (11, 3)
Item = TypeVar("Item")
Result = TypeVar("Result")
_MAX_THREADS = 8
_ITEMS_PER_TASK = 16


class UnreadableImageError(DetsanError):
    """The file is at fault, unless it `may_be_valid`. For the machine, see `MachineError`."""

    def __init__(self, path: Path, reason: str, may_be_valid: bool = False) -> None:
        super().__init__(path, reason, may_be_valid)
        self.path, self.reason, self.may_be_valid = path, reason, may_be_valid

    def __str__(self) -> str:
        return f"cannot read {self.path}: {self.reason}"


@contextmanager
def opened_header(path: Path | str) -> Iterator[Image.Image]:
    """Open an image with Pillow, to read only its header. Errors are as in `reading`."""
    # Given a path, Pillow maps an uncompressed TIFF that is turned with the wrong row length.
    with reading(path), limits.OUR_PIXEL_LIMIT, open(path, "rb") as file:
        # libwebp takes its memory before it tells the size.
        with machine_failures(path, _MAX_WEBP_PIXELS if file.read(4) == b"RIFF" else 0):
            image = Image.open(file)
        with image:
            limits.require_size(image.height, image.width)
            yield image


@contextmanager
def opened(path: Path | str) -> Iterator[Image.Image]:
    """Open an image with Pillow, to decode it. Errors are as in `reading`."""
    with opened_header(path) as image:
        if _IS_BEFORE_PILLOW_11_3 and _is_turned_ycbcr_tiff(image):
            raise MachineError(f'to read {path}, run: pip install "pillow>=11.3"')
        size = _decoded_bytes(image)
        limits.require_decodable(size, os.path.getsize(path))
        with limits.one_huge_image(size), machine_failures(path, size):
            yield image


@contextmanager
def opened_tiff(path: Path | str, pages_are_channels: bool = False) -> Iterator[tiff.Tiff | None]:
    """Open a TIFF with tifffile, or yield None for another file. Errors are as in `reading`."""
    with reading(path), tiff.opened(path, pages_are_channels) as file:
        if file:
            limits.require_size(*file.size_hw)
        with limits.one_huge_image(file.decoded_bytes if file else 0):
            yield file


@contextmanager
def opened_mask(path: Path) -> Iterator[Values | Image.Image]:
    """Open a mask. Yield (H, W, C) values if Pillow would change those that are stored.

    A mask's values are ids, not shades, so they are never inverted. "No data" becomes 0.
    """
    with opened_tiff(path) as file:
        if file and not (file.is_ordinary and file.has_palette):
            has_no_data = file.no_data is not None and file.samples == 1
            if has_no_data or file.is_white_at_zero or not file.is_ordinary:
                values = tiff_values(file, path)[..., : file.samples]
                yield np.ma.filled(file.without_no_data(values), 0) if has_no_data else values
                return
    with opened(path) as image:
        yield deep_color.read(image, path) if deep_color.count_channels(image) else image


def tiff_values(file: tiff.Tiff, path: Path | str) -> Values:
    """Return the stored (H, W, C) values, upright. Pillow decodes what it can, for its codecs."""
    if not file.is_ordinary:
        return file.values
    with opened(path) as image:
        values = np.atleast_3d(np.asarray(image))
    return ~values if file.is_inverted_by_pillow else values


@contextmanager
def reading(path: Path | str) -> Iterator[None]:
    """Turn any error in the block into `MachineError` or `UnreadableImageError`."""
    try:
        with machine_failures(path):
            if not stat.S_ISREG(os.stat(path).st_mode):
                raise ValueError("it is not a regular file")
            try:
                yield
            except UnidentifiedImageError as error:
                raise _unidentified(Path(path)) from error
    except (UnreadableImageError, MachineError):
        raise
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(Path(path), limits.TOO_MANY_PIXELS, may_be_valid=True) from error
    except limits.LimitError as error:
        raise UnreadableImageError(Path(path), str(error), may_be_valid=True) from error
    except Exception as error:  # the decoders share no base class
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise UnreadableImageError(Path(path), reason) from error


def is_deep_gray(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def size_of(image: Image.Image) -> tuple[int, int]:
    """Return the height and width that an open image will have when it is loaded."""
    if image.format != "TIFF":
        return image.height, image.width
    # Pillow turns a TIFF as it loads it, and not every version foresees that.
    tags = image.getexif()
    height, width = tags[ExifTags.Base.ImageLength], tags[ExifTags.Base.ImageWidth]
    is_turned = tags.get(ExifTags.Base.Orientation) in QUARTER_TURNS
    return (width, height) if is_turned else (height, width)


def orientation_of(image: Image.Image) -> int:
    """Return the EXIF orientation that the loader still has to apply; 1 is upright."""
    if image.format == "TIFF":  # Pillow rotates these itself
        return 1
    # A PNG's own getexif decodes the whole image, to look for a tag after the pixels.
    exif = Image.Image.getexif(image) if image.format == "PNG" else image.getexif()
    orientation = exif.get(ExifTags.Base.Orientation)
    return orientation if isinstance(orientation, int) and 1 <= orientation <= 8 else 1


def _is_turned_ycbcr_tiff(image: Image.Image) -> bool:
    """Return whether this is a file that older versions of Pillow would turn twice."""
    if image.format != "TIFF":
        return False
    tags = image.getexif()
    return (
        tags.get(ExifTags.Base.PhotometricInterpretation) == _TIFF_YCBCR
        and tags.get(ExifTags.Base.Compression) != _TIFF_JPEG
        and tags.get(ExifTags.Base.Orientation, 1) != 1
    )


def _decoded_bytes(image: Image.Image) -> int:
    pixels = image.width * image.height
    if image.format == "TIFF":  # a tile is decoded whole, however small the image is
        tags = image.getexif()
        tile = tags.get(ExifTags.Base.TileLength, 0) * tags.get(ExifTags.Base.TileWidth, 0)
        pixels = max(pixels, tile)
    if is_deep_gray(image):
        return pixels * (2 if "16" in image.mode else 4)
    return pixels * (2 * deep_color.count_channels(image) or len(image.getbands()))


def _unidentified(path: Path) -> DetsanError:
    with open(path, "rb") as file:
        head = file.read(132)
    for name, signature in (("WebP", b"WEBP"), ("AVIF", b"avif")):
        if head[8:12] == signature and not _can_open(name.upper(), head):
            return MachineError(f"to read {path}, install a Pillow that supports {name}")
    if head.startswith(b"version https://git-lfs"):
        return UnreadableImageError(path, "it is a Git LFS pointer; run git lfs pull")
    if head.startswith(tiff.SIGNATURES):
        return UnreadableImageError(path, "it is a kind of TIFF that Pillow cannot read", True)
    for name, start in _OTHER_FORMATS.items():
        if re.match(start, head, re.DOTALL):
            return UnreadableImageError(path, f"detsan does not read {name} files", True)
    return UnreadableImageError(path, "it is not an image" if head else "it is empty")


def _can_open(format: str, head: bytes) -> bool:
    """Return whether Pillow has this format. Without its library, a plugin returns a message."""
    _, accepts = Image.OPEN.get(format, (None, None))
    return accepts is not None and not isinstance(accepts(head), str)


def in_threads(work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Yield the result for each item, in order. The work runs in threads: decoders free the GIL."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = min(cores or 1, _MAX_THREADS)
    step = min(len(items) // threads + 1, _ITEMS_PER_TASK)
    tasks = (items[start : start + step] for start in range(0, len(items), step))
    with machine_failures("the images"), ThreadPoolExecutor(threads) as pool:
        for results in pool.map(lambda task: list(map(work, task)), tasks):
            yield from results
