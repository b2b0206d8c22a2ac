"""Opening image files, and loading them as 8-bit RGB."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from detsan.datasets.table import Dataset
from detsan.errors import DetsanError

Pixels = NDArray[np.uint8]
Item = TypeVar("Item")
Result = TypeVar("Result")

_QUARTER_TURNS = (5, 6, 7, 8)
_MOST_THREADS = 8


class UnreadableImageError(DetsanError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        return f"cannot read {self.path}: {self.reason}"


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    """An open image. Whatever Pillow raises in the block becomes `UnreadableImageError`."""
    try:
        with Image.open(path) as image:
            yield image
    except UnidentifiedImageError as error:
        reason = "it is not an image" if os.path.getsize(path) else "it is empty"
        raise UnreadableImageError(path, reason) from error
    except Exception as error:  # the decoders share no base class
        raise UnreadableImageError(path, getattr(error, "strerror", None) or str(error)) from error


def in_threads(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map`, for work on image files: Pillow releases the GIL while it decodes."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with ThreadPoolExecutor(min(cores or 1, _MOST_THREADS)) as pool:
        yield from pool.map(work, items)


def orientation_of(image: Image.Image) -> int:
    """The EXIF orientation that is left to the loader; 1 is upright."""
    if image.format == "TIFF":  # Pillow turns these itself
        return 1
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    return orientation if isinstance(orientation, int) and 1 <= orientation <= 8 else 1


def annotated_size(
    stored_hw: tuple[int, int], orientation: int, declared_hw: tuple[float, ...] | None
) -> tuple[tuple[int, int], bool]:
    """The size of the picture that was annotated, and whether that is the file turned upright.

    Annotation tools show it upright, unless the size that they declared proves otherwise.
    """
    height, width = stored_hw
    if orientation not in _QUARTER_TURNS or height == width:
        return stored_hw, orientation != 1
    return (stored_hw, False) if declared_hw == stored_hw else ((width, height), True)


def load_image(dataset: Dataset, image: int) -> Pixels:
    """(H, W, 3) RGB, turned the way that its annotations were drawn."""
    return read_pixels(dataset.image_path(image), tuple(dataset.images.declared_size_hw[image]))


def read_pixels(path: str | Path, declared_hw: tuple[float, ...] | None = None) -> Pixels:
    """(H, W, 3) RGB, upright by its EXIF tag unless `declared_hw` is its size as stored.

    Alpha is dropped. Floats within 0..1 are scaled to 0..255; other deep images are stretched from
    their lowest value to their highest, since 16-bit cameras seldom fill the range.
    """
    with opened(Path(path)) as image:
        _, turn = annotated_size((image.height, image.width), orientation_of(image), declared_hw)
        if turn:
            image = ImageOps.exif_transpose(image) or image
        if image.mode.startswith(("I", "F")):
            return np.repeat(_to_bytes(np.asarray(image))[..., None], 3, axis=2)
        if image.mode == "P":  # Pillow warns if a palette with alpha goes straight to RGB
            image = image.convert("RGBA")
        return np.array(image.convert("RGB"))


def _to_bytes(values: NDArray[Any]) -> Pixels:
    finite = values[np.isfinite(values)]
    lowest, highest = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    if values.dtype.kind == "f" and lowest >= 0 and highest <= 1:
        lowest, highest = 0.0, 1.0
    shares = np.nan_to_num((values.astype(float) - lowest) / (highest - lowest or 1))
    return np.asarray(np.rint(shares.clip(0, 1) * 255), np.uint8)
