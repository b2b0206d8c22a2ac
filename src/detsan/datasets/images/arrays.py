"""Scales an image's values to 8 bits, and turns them upright."""

import math
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Values = NDArray[Any]
Normalization = Literal["percentile", "min-max"]

PERCENTILES = (0.1, 99.9)
# Percentiles come from a sample of at most this size, and values are scaled in blocks of it.
_BLOCK_PIXELS = 1 << 22
QUARTER_TURNS = (5, 6, 7, 8)  # of the eight orientations of EXIF and TIFF, where 1 is upright


def to_bytes(plane: Values, normalization: Normalization) -> NDArray[np.uint8]:
    """Scale one (H, W) channel to 0..255. 8-bit values stay as they are.

    NaN and the masked values of a masked array do not count, and become 0.
    """
    if plane.dtype == np.uint8:
        return np.ma.filled(plane, 0)
    low, high = _percentile_range(plane) if normalization == "percentile" else _full_range(plane)
    scaled = np.empty(plane.shape, np.uint8)
    rows = max(1, _BLOCK_PIXELS // plane.shape[1])
    for top in range(0, len(plane), rows):
        block = np.ma.filled(plane[top : top + rows].astype(float), low)
        shares = (block.clip(low, high) - low) / (high - low)
        scaled[top : top + rows] = np.rint(np.nan_to_num(shares, copy=False) * 255)
    return scaled


def _percentile_range(plane: Values) -> tuple[float, float]:
    step = math.ceil(math.sqrt(plane.size / _BLOCK_PIXELS))
    sample = _measured(plane[::step, ::step])
    sample = sample[np.isfinite(sample)].astype(float)
    if not sample.size or (plane.dtype.kind == "f" and _are_bytes_over_255(sample)):
        return _full_range(plane)
    low, high = np.percentile(sample, PERCENTILES, method="nearest").tolist()
    # They are equal if a few small objects lie on a flat background.
    return (low, high) if low < high else _full_range(plane)


def _measured(plane: Values) -> Values:
    return plane.compressed() if isinstance(plane, np.ma.MaskedArray) else plane


def _are_bytes_over_255(values: Values) -> bool:
    """Return whether these are the values of an 8-bit image that was divided by 255."""
    if values.min() < 0 or values.max() > 1:
        return False
    return bool(np.abs(values * 255 - np.rint(values * 255)).max() < 1e-4)


def _full_range(plane: Values) -> tuple[float, float]:
    plane = _measured(plane)
    finite = plane[np.isfinite(plane)] if plane.dtype.kind == "f" else plane
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    if plane.dtype.kind == "f" and low >= 0 and high <= 1:
        return 0.0, 1.0
    return low, high if high > low else low + max(1, abs(low))


def upright(values: Values, orientation: int) -> Values:
    """Return a view of (H, W, ...) values that were stored in this orientation."""
    values = values.swapaxes(0, 1) if orientation in QUARTER_TURNS else values
    values = values[::-1] if orientation in (3, 4, 7, 8) else values
    return values[:, ::-1] if orientation in (2, 3, 6, 7) else values


def annotated_size(
    stored_hw: tuple[int, int], orientation: int, declared_hw: tuple[float, ...] | None
) -> tuple[tuple[int, int], bool]:
    """Return the size of the image as annotated, and whether to apply its EXIF orientation.

    Annotation tools are assumed to show it upright, unless the declared size shows otherwise.
    """
    height, width = stored_hw
    if orientation not in QUARTER_TURNS or height == width:
        return stored_hw, orientation != 1
    return (stored_hw, False) if declared_hw == stored_hw else ((width, height), True)
