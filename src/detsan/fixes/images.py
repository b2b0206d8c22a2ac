"""The two fixes that rewrite pixels. Every other image is copied unchanged."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from detsan.datasets.pixels import annotated_size, opened, opened_tiff, orientation_of

_QUALITY = 95


def without_orientation(path: Path, declared_hw: tuple[float, ...]) -> bytes:
    """Re-encode an image in the orientation that was annotated, without the EXIF orientation."""
    with opened(path) as image:
        _, turn = annotated_size((image.height, image.width), orientation_of(image), declared_hw)
        upright = ImageOps.exif_transpose(image) if turn else image
        assert upright is not None
        exif = upright.getexif()
        exif.pop(ExifTags.Base.Orientation, None)
        profile = image.info.get("icc_profile")
        return _encoded(upright, image.format, exif=exif, icc_profile=profile, quality=_QUALITY)


def resized_mask(path: Path, height: int, width: int) -> bytes:
    """Resize a mask with nearest neighbour, since interpolating two ids creates a third."""
    with opened_tiff(path) as file:
        if file and file.is_unusual_grey:
            import tifffile

            rows, columns = (
                ((np.arange(new) + 0.5) * old / new).astype(int)
                for old, new in zip(file.size_hw, (height, width), strict=True)
            )
            buffer = io.BytesIO()
            tifffile.imwrite(buffer, file.values[rows[:, None], columns, 0], compression="zlib")
            return buffer.getvalue()
    with opened(path) as mask:
        return _encoded(mask.resize((width, height), Image.Resampling.NEAREST), mask.format)


def _encoded(image: Image.Image, format: str | None, **options: Any) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG" if format == "MPO" else format, **options)
    return buffer.getvalue()
