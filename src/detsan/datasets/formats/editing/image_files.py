"""Encodes an image anew, for the few fixes that need it. All others are copied unchanged."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from detsan.datasets.images import deep_color
from detsan.datasets.images.arrays import Values, annotated_size, upright
from detsan.datasets.images.files import (
    opened,
    opened_header,
    opened_mask,
    opened_tiff,
    orientation_of,
)
from detsan.datasets.pixels import DEFAULT_CONVERSION, UnreadableImageError

_QUALITY = 95


def without_orientation(path: Path, declared_hw: tuple[float, ...]) -> bytes:
    """Re-encode an image in the orientation that was annotated, without the EXIF orientation."""
    with opened(path) as image:
        orientation = orientation_of(image)
        _, turn = annotated_size((image.height, image.width), orientation, declared_hw)
        if deep_color.count_channels(image):
            values = upright(deep_color.read(image, path), orientation if turn else 1)
            return deep_color.encode(values, image.format, path)
        turned = ImageOps.exif_transpose(image) if turn else image
        assert turned is not None
        exif = turned.getexif()
        exif.pop(ExifTags.Base.Orientation, None)
        profile = image.info.get("icc_profile")
        return encoded(turned, image.format, exif=exif, icc_profile=profile, quality=_QUALITY)


def resized_mask(path: Path, height: int, width: int) -> bytes:
    """Resize a mask with nearest neighbor, since interpolating two ids creates a third."""
    with opened_mask(path) as mask:
        if isinstance(mask, Image.Image):
            return encoded(mask.resize((width, height), Image.Resampling.NEAREST), mask.format)
        rows, columns = (
            ((np.arange(new) + 0.5) * old / new).astype(int)
            for old, new in zip(mask.shape[:2], (height, width), strict=True)
        )
        values = mask[rows[:, None], columns]
        with opened_tiff(path) as file:
            if file:
                return _as_tiff(values)
        with opened_header(path) as image:
            return deep_color.encode(values, image.format, path)


def _as_tiff(values: Values) -> bytes:
    import tifffile

    buffer, channels = io.BytesIO(), values.shape[2]
    tifffile.imwrite(
        buffer,
        values if channels > 1 else values[..., 0],
        photometric="rgb" if channels > 2 else "minisblack",
        planarconfig="contig" if channels > 1 else None,
        compression="zlib",
    )
    return buffer.getvalue()


def encoded(image: Image.Image, format: str | None, **options: Any) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG" if format == "MPO" else format, **options)
    return buffer.getvalue()


@dataclass(frozen=True)
class Replacement:
    """The file to write for an image that a format's own tools skip."""

    action: str
    reason: str
    suffix: str
    content: Callable[[], bytes]


def holds_image(path: Path) -> bool:
    """Return whether a file starts like an image, whatever its name."""
    try:
        DEFAULT_CONVERSION.header(path)
    except UnreadableImageError as error:
        return error.may_be_valid
    return True
