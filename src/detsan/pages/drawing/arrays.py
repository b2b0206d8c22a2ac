"""Making a model's input viewable, by undoing its normalization."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

_OVERSHOOT = 0.05  # of the range from black to white: resizing and added noise pass it a little
_OUTLIERS = 0.1  # percent of the values, at each end
_MIN_CONTRAST = 0.35  # a normalization that leaves less of the range in use is a poor guess
_MIN_WHITE = 16  # with no value above this, the range is not 0..255


@dataclass(frozen=True)
class Normalization:
    """The model's values are (colour - mean) / std, with colours in 0..1."""

    description: str
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    def undo(self, values: NDArray[Any]) -> NDArray[np.float32]:
        """(..., 1 or 3) values as colours, which are not clipped."""
        return np.asarray(values * np.array(self.std) + np.array(self.mean), np.float32)

    def pixels(self, image: NDArray[Any]) -> NDArray[np.uint8]:
        """An (H, W, 1 or 3) image as RGB. What is not finite becomes magenta."""
        colours = np.broadcast_to(self.undo(image), (*image.shape[:2], 3)).copy()
        colours[~np.isfinite(colours).all(2)] = 1, 0, 1
        return np.asarray((255 * colours.clip(0, 1)).round(), np.uint8)

    def clipped_share(self, images: Sequence[NDArray[Any]]) -> float:
        """The share of the values that lie clearly past black or white."""
        return float((np.abs(self.undo(_sampled(images)) - 0.5) > 0.5 + _OVERSHOOT).mean())


_UNIT = Normalization("0 is black and 1 is white, so no normalization was undone")
_BYTES = Normalization(
    "0 is black and 255 is white, so no normalization was undone", std=(1 / 255,)
)
_IMAGENET_MEAN = 0.485, 0.456, 0.406
_USUAL = (
    Normalization(
        "the values fit ImageNet's mean and standard deviation, which were undone",
        _IMAGENET_MEAN,
        (0.229, 0.224, 0.225),
    ),
    Normalization("the values fit -1..1, which was undone", (0.5,), (0.5,)),
    Normalization(
        "the values fit 0..255 minus ImageNet's mean, which was undone", _IMAGENET_MEAN, (1 / 255,)
    ),
    Normalization(
        "the values fit 0..255 minus ImageNet's mean in BGR order, which was undone",
        _IMAGENET_MEAN[::-1],
        (1 / 255,),
    ),
)


def guess_normalization(images: Sequence[NDArray[Any]]) -> Normalization:
    """The usual normalization that fits these (H, W, 1 or 3) images best, or else a stretch."""
    values = _sampled(images)
    ends = np.percentile(values, (_OUTLIERS, 100 - _OUTLIERS), axis=0)
    lowest, highest = float(ends.min()), float(ends.max())
    if _fits(_UNIT, ends) and highest > 1 / _MIN_WHITE:
        return _UNIT
    if _fits(_BYTES, ends) and highest > _MIN_WHITE:
        return _BYTES
    channels = max(image.shape[2] for image in images)
    usual = [each for each in _USUAL if len(each.mean) <= channels and _fits(each, ends)]
    best = max(usual, key=lambda each: _contrast(each, ends), default=None)
    if best and lowest < 0 and _contrast(best, ends) >= _MIN_CONTRAST:
        return best
    if lowest == highest:
        lowest, highest = min(lowest, 0), max(highest, 1)
    span = highest - lowest
    description = f"the values were stretched so that {lowest:.4g} is black and {highest:.4g} white"
    return Normalization(description, (-lowest / span,), (1 / span,))


def shown_channels(image: NDArray[Any]) -> NDArray[Any]:
    """Of an (H, W, C) image: the first three channels, or the first alone if it has fewer."""
    return image[..., : 3 if image.shape[2] >= 3 else 1]


def viewable(image: NDArray[Any]) -> NDArray[np.uint8]:
    """One image as RGB. It is (H, W), (H, W, C), or (C, H, W) with at most four channels."""
    if image.ndim == 3 and len(image) <= 4:
        image = np.moveaxis(image, 0, -1)
    image = shown_channels(np.atleast_3d(image))
    return guess_normalization([image]).pixels(image)


def _sampled(images: Sequence[NDArray[Any]]) -> NDArray[np.float64]:
    """(N, 3): some of the finite pixels, and at least one."""
    parts = (image[:: len(image) // 128 + 1, :: image.shape[1] // 128 + 1] for image in images)
    rows = [np.broadcast_to(part, (*part.shape[:2], 3)).reshape(-1, 3) for part in parts]
    values = np.concatenate(rows, dtype=np.float64)
    values = values[np.isfinite(values).all(1)]
    return values if len(values) else np.zeros((1, 3))


def _fits(normalization: Normalization, ends: NDArray[Any]) -> bool:
    return bool((np.abs(normalization.undo(ends) - 0.5) <= 0.5 + _OVERSHOOT).all())


def _contrast(normalization: Normalization, ends: NDArray[Any]) -> float:
    darkest, brightest = normalization.undo(ends).clip(0, 1)
    return float((brightest - darkest).mean())
