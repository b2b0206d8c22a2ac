"""Recognizing an 8-bit image in an array of a wider type, which would otherwise be stretched."""

import numpy as np

from detsan.datasets.images.arrays import Values

_OVERSHOOT = 0.25  # of the range: bicubic resizing and sharpening go a little past it
_ROUNDING = 0.005  # of the range. Normalized to -1..1, a bright image may barely go below 0
_MAX_NORMALIZED = 8  # standard deviations


def as_in_training(image: Values, deep_images: bool | None) -> Values:
    """Return `image` as bytes if it is a photo from 0 to 255 or from 0 to 1, and else unchanged.

    `deep_images` is as in `RunSettings`. A model that was trained on deep images gets every array
    unchanged, since a dim deep image has low values too. If that is not known, only values that
    are exactly those of bytes count, and never in a camera's 16-bit integers.
    """
    kind = image.dtype.kind
    if deep_images or image.dtype == np.uint8 or kind not in "uif" or not image.size:
        return image
    low, high = float(image.min()), float(image.max())
    slack = _OVERSHOOT if kind == "f" and deep_images is not None else 0
    top = 1 if kind == "f" and high <= 1 + slack else 255
    if not (low >= -slack * high and high <= (1 + slack) * top):  # also for NaN
        return image
    if top == 255 and high < _MAX_NORMALIZED and (image % 1).any():  # bright, and normalized
        return image
    values = image.astype(np.float32) * np.float32(255 / top)
    rounded: Values = np.rint(values).clip(0, 255).astype(np.uint8)
    if deep_images is None:
        is_from_camera = kind != "f" and image.dtype.itemsize == 2
        tolerance = 255 * max(np.finfo(image.dtype).eps, 1e-6) if kind == "f" else 0
        return image if is_from_camera or np.abs(values - rounded).max() > tolerance else rounded
    return rounded


def overshoots(photo: Values) -> bool:
    """Return whether `as_in_training` clips these values, which it takes for a photo."""
    low, high = float(photo.min()), float(photo.max())
    top = 1 if high <= 1 + _OVERSHOOT else 255
    return low < -_ROUNDING * top or high > (1 + _ROUNDING) * top
