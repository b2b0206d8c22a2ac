"""Detects two files that show the same picture, even if resized, mirrored or re-encoded."""

from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from detsan.datasets.check.duplicates.candidates import THUMBNAIL_SIDE, Grays
from detsan.datasets.images.files import orientation_of
from detsan.datasets.images.orientation import QUARTER_TURNS, upright
from detsan.datasets.normalization import Values
from detsan.datasets.pixels import PixelConversion, in_eight_bits

Likeness = Literal["same", "mirrored"]

# Differences are in gray levels.
_BLANK_RANGE = 2

_MAX_COMPARED = 512
_BLUR_PX = (1.0, 3.0, 3.0)  # of Y, Cb and Cr: JPEG keeps color more coarsely
_MIN_ALLOWED, _MAX_ALLOWED = 6, 24
_MAX_SHARE_OF_RANGE = 0.15


def thumbnail(
    image: Values | Image.Image, conversion: PixelConversion, side: int = THUMBNAIL_SIDE
) -> bytes:
    """Return a small, upright, grayscale square. This decodes the image."""
    return _shrunk(*_picture(image, conversion), "L", (side, side)).tobytes()


def is_blank(path: Path, conversion: PixelConversion) -> bool:
    with conversion.open(path) as stored:
        image, _ = _picture(stored, conversion)
        image.draft("L", (1, 1))
        return bool(np.ptp(np.asarray(in_eight_bits(image, "L"))) <= _BLANK_RANGE)


def have_detail(thumbnails: Grays) -> NDArray[np.bool_]:
    """Flag the thumbnails that have detail. Blank images and fine textures give flat ones."""
    return np.asarray(np.ptp(thumbnails, axis=(1, 2)) > _BLANK_RANGE)


def compared_size(one_hw: tuple[int, int], other_hw: tuple[int, int]) -> tuple[int, int]:
    """Return the width and height at which to compare images of these sizes."""
    # A resized copy may have been made with a low-quality filter.
    size = np.minimum(one_hw, other_hw) / (2 if one_hw == other_hw else 4)
    height, width = np.ceil(size * min(1, _MAX_COMPARED / size.max())).astype(int).tolist()
    return width, height


def blurred(path: str, size_wh: tuple[int, int], conversion: PixelConversion) -> NDArray[np.uint8]:
    """Return (3, H, W) YCbCr, blurred to remove the detail that encoders and filters change."""
    with conversion.open(path) as image:
        bands = _shrunk(*_picture(image, conversion), "RGB", size_wh).convert("YCbCr").split()
    pairs = zip(bands, _BLUR_PX, strict=True)
    return np.stack([np.asarray(band.filter(ImageFilter.GaussianBlur(px))) for band, px in pairs])


def likeness(one: NDArray[np.uint8], other: NDArray[np.uint8], resized: bool) -> Likeness | None:
    """Return how two `blurred` images show the same picture, or None if they do not.

    Small differences everywhere are accepted, because re-encoding causes them. A large difference
    in one place is not, because that is how two frames of a video differ.
    """
    limit = min(_MAX_ALLOWED, _MAX_SHARE_OF_RANGE * int(np.ptp(one, axis=(1, 2)).max()))
    views: dict[Likeness, NDArray[np.uint8]] = {"same": other, "mirrored": other[:, :, ::-1]}
    for name, view in views.items():
        difference = np.abs(one.astype(np.int16) - view).max(0)
        if (worst := difference.max()) <= limit:
            typical = np.percentile(difference, 90) if worst > _MIN_ALLOWED else 0
            if worst <= _MIN_ALLOWED + (6 if resized else 3) * typical:
                return name
    return None


def _picture(image: Values | Image.Image, conversion: PixelConversion) -> tuple[Image.Image, int]:
    """Return the chosen channels and their orientation. An ordinary image is not decoded yet."""
    if isinstance(image, np.ndarray):
        return Image.fromarray(conversion.convert_stored(image)), 1
    chosen = Image.fromarray(conversion.convert(image)) if conversion.channels else image
    return chosen, orientation_of(image)


def _shrunk(image: Image.Image, orientation: int, mode: str, size: tuple[int, int]) -> Image.Image:
    width, height = size[::-1] if orientation in QUARTER_TURNS else size
    # A JPEG decoded at reduced size can end inside its last pixel; `box` gives the exact extent.
    _, box = image.draft(mode, (2 * width, 2 * height)) or (None, None)
    small = in_eight_bits(image, mode).resize((width, height), Image.Resampling.BILINEAR, box)
    return small if orientation == 1 else Image.fromarray(upright(np.asarray(small), orientation))
