"""What is kept of each image that a model gets: a small grid of its pixels, its size and boxes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from detsan.detection.arrays import Flags, Floats
from detsan.detection.boxes import BoxConvention

_MAX_VALUE = 1e6  # more than any image has, and usual in uninitialized memory
_MIN_SPREAD = 1e-7
_NOISE_CORRELATION = 0.15
_NOISE_SKEW = 0.3


@dataclass(frozen=True)
class GivenBoxes:
    """An image's boxes, as a call or a loader gave them."""

    values: Floats  # (N, 4), in a convention that is yet to be inferred
    default_convention: BoxConvention | None
    image_hw: tuple[int, ...]  # of the image that came with them


@dataclass(eq=False)
class SampledImage:
    """What is kept of one image."""

    pixels: Floats  # (C, rows, columns), from `sample_pixels`
    given_hw: tuple[int, ...]
    size_hw: Floats | None  # after the model's own resizing. None if that is not known.
    boxes: GivenBoxes | None = None

    @property
    def is_blank(self) -> bool:
        """Whether it is of one color, or uninitialized memory."""
        if not (np.abs(self.pixels) < _MAX_VALUE).all():
            return True
        return bool(np.ptp(self.pixels, axis=(1, 2)).max() < _MIN_SPREAD)

    @cached_property
    def is_noise(self) -> bool:
        """Whether it may come from torch.rand or torch.randn."""
        scores = (self.pixels - self.pixels.mean()) / self.pixels.std()
        correlation = (scores[..., 1:] * scores[..., :-1]).mean()
        return bool(correlation < _NOISE_CORRELATION and abs((scores**3).mean()) < _NOISE_SKEW)

    @cached_property
    def content(self) -> Floats:
        """The pixels, without the bands of one color that pad them."""
        for corner in (self.pixels[:, -1:, -1:], self.pixels[:, :1, :1]):
            differs = (self.pixels != corner).any(0)
            inside = self.pixels[:, _span(differs.any(1)), _span(differs.any(0))]
            # Objects on a plain background have that color between them too.
            if inside.size < self.pixels.size and (inside != corner).any(0).mean() > 0.9:
                return inside if np.ptp(inside, axis=(1, 2)).any() else self.pixels
        return self.pixels

    @property
    def content_share_hw(self) -> Floats:
        return np.divide(self.content.shape[1:], self.pixels.shape[1:])


def pooled(images: Sequence[SampledImage], limit: int = 512) -> Floats:
    """Return the (C, N) pixels of all images without their padding: about `limit` of each."""
    rows: list[Any] = [image.content.reshape(len(image.content), -1) for image in images]
    return np.concatenate([row[:, :: row.shape[1] // limit | 1] for row in rows], axis=1)


def _span(flags: Flags) -> slice:
    return slice(int(flags.argmax()), len(flags) - int(flags[::-1].argmax()))
