"""Opens image files, and loads them as 8-bit RGB."""

import os
import stat
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from detsan.datasets.limits import MAX_PIXELS
from detsan.datasets.table import Dataset
from detsan.errors import DetsanError

Pixels = NDArray[np.uint8]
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
    """Open an image. Anything that Pillow raises in the block becomes `UnreadableImageError`."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise ValueError("it is not a regular file")
        with _OUR_LIMIT, Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(Path(path), _TOO_LARGE) from error
    except UnidentifiedImageError as error:
        raise UnreadableImageError(Path(path), _why_unidentified(path)) from error
    except Exception as error:  # the decoders share no base class
        reason = getattr(error, "strerror", None) or str(error)
        raise UnreadableImageError(Path(path), reason) from error


def _why_unidentified(path: Path | str) -> str:
    with open(path, "rb") as file:
        head = file.read(32)
    if head.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; run git lfs pull"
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


def load_image(dataset: Dataset, image: int) -> Pixels:
    """Load an image as (H, W, 3) RGB, in the orientation that was annotated."""
    return read_pixels(dataset.image_path(image), tuple(dataset.images.declared_size_hw[image]))


def read_pixels(path: str | Path, declared_hw: tuple[float, ...] | None = None) -> Pixels:
    """Load a file as (H, W, 3) RGB.

    The EXIF orientation is applied, unless `declared_hw` is the size before rotation.

    Alpha is dropped. Floats within 0..1 are scaled to 0..255. Other images with more than 8 bits
    are stretched from their lowest value to their highest, since 16-bit cameras rarely use the full
    range.
    """
    with opened(Path(path)) as image:
        _, rotate = annotated_size((image.height, image.width), orientation_of(image), declared_hw)
        if rotate:
            image = ImageOps.exif_transpose(image) or image
        return np.array(in_eight_bits(image, "RGB"))


def in_eight_bits(image: Image.Image, mode: str) -> Image.Image:
    """Convert an image of any bit depth to "L" or "RGB"."""
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(_to_bytes(np.asarray(image)))
    elif image.mode == "P":  # Pillow warns if a palette with alpha goes straight to RGB
        image = image.convert("RGBA")
    elif image.mode == "LAB":  # Pillow converts LAB only to RGB
        image = image.convert("RGB")
    return image if image.mode == mode else image.convert(mode)


def _to_bytes(values: NDArray[Any]) -> Pixels:
    finite = values[np.isfinite(values)]
    lowest, highest = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    if values.dtype.kind == "f" and lowest >= 0 and highest <= 1:
        lowest, highest = 0.0, 1.0
    shares = np.nan_to_num((values.astype(float) - lowest) / (highest - lowest or 1))
    return np.asarray(np.rint(shares.clip(0, 1) * 255), np.uint8)
