"""Fitting the image size, strides and anchors to a dataset's objects."""

from dataclasses import dataclass, replace

import numpy as np

from detsan.detection.arrays import Floats, Integers

_SMALLEST_OBJECT_PX = 14
_LARGE_OBJECT_PX = 48
_MIN_CELLS = 3  # across an object, to place its box well
_RECEPTIVE_FIELD_CELLS = 14  # roughly that of a ResNet-18 stage, in cells of that stage
_IMAGE_SIDES_PX = (256, 640)
_ONE_ANCHOR_RATIO_RANGE = 2.5  # aspect ratios within this factor all overlap one anchor well
_MAX_ISOTROPIC_RATIO = 1.1


@dataclass(frozen=True)
class ObjectSizes:
    """The sizes of the training objects. There must be at least one."""

    sizes_hw: Floats  # (N, 2) in pixels
    image_sides: Floats  # (N,) the longer side of each object's image
    labels: Integers  # (N,)
    max_per_image: int

    def at(self, image_side: int) -> "ObjectSizes":
        """Return the sizes after resizing every image to a longer side of `image_side`."""
        sizes_hw = self.sizes_hw * (image_side / self.image_sides[:, None])
        return replace(self, sizes_hw=sizes_hw, image_sides=np.full(len(sizes_hw), image_side))

    def image_side(self) -> int:
        """Choose the smallest longer side, within limits, that keeps small objects visible."""
        min_side, max_side = _IMAGE_SIDES_PX
        needed = _SMALLEST_OBJECT_PX / self._quantile(self._scales / self.image_sides, 0.1)
        # Enlarging adds no detail, so only tiny images are enlarged, to fill a few more cells.
        original = self._quantile(self.image_sides, 0.5)
        useful = max(original, min(min_side, 2 * original))
        side = min(float(np.clip(needed, min_side, max_side)), useful)
        return max(64, 32 * round(side / 32))

    def small_side(self) -> float:
        return self._quantile(self._scales, 0.1)

    def large_side(self) -> float:
        return self._quantile(self.sizes_hw.max(1), 0.97)

    def visible_scale(self) -> float:
        """Return how far images can be shrunk while small objects stay visible. At most 1."""
        return min(1.0, _SMALLEST_OBJECT_PX / self.small_side())

    def are_large(self) -> bool:
        """Return whether the median object is large, like people in a street and unlike cells."""
        return self._quantile(self._scales, 0.5) >= _LARGE_OBJECT_PX

    def are_isotropic(self) -> bool:
        """Return whether the median object of each class is as tall as it is wide.

        This suggests that objects have no fixed orientation, as in microscope or aerial images.
        """
        log_ratios = np.log(self.sizes_hw[:, 0] / self.sizes_hw[:, 1])
        median = [np.median(log_ratios[self.labels == label]) for label in np.unique(self.labels)]
        return bool(np.abs(median).max() < np.log(_MAX_ISOTROPIC_RATIO))

    def strides(self) -> tuple[int, ...]:
        """Choose strides that are fine enough for small objects and deep enough for large ones."""
        finest = 4 if self.small_side() < _MIN_CELLS * 8 else 8
        needed = self._quantile(self.sizes_hw.max(1), 0.9) / _RECEPTIVE_FIELD_CELLS
        coarsest = np.clip(2 ** np.ceil(np.log2(needed)), 2 * finest, 32)
        return tuple(stride for stride in (4, 8, 16, 32) if finest <= stride <= coarsest)

    def anchor_sizes(self, levels: int) -> tuple[tuple[int, ...], ...]:
        """Choose anchor sizes per level. They cover the objects, at most a factor of 2 apart."""
        low, high = (max(4.0, self._quantile(self._scales, q)) for q in (0.03, 0.97))
        low, high = min(low, high / 1.5), max(high, low * 1.5)
        per_level = max(2, int(np.ceil((np.log2(high / low) + 1) / levels)))
        sizes = np.geomspace(low, high, levels * per_level).round().astype(int)
        return tuple(tuple(level) for level in sizes.reshape(levels, per_level).tolist())

    def anchor_ratios(self) -> tuple[float, ...]:
        """Choose height-to-width ratios: one if the objects have a similar shape, else three."""
        ratios = self.sizes_hw[:, 0] / self.sizes_hw[:, 1]
        flat, median, tall = (self._quantile(ratios, q) for q in (0.1, 0.5, 0.9))
        chosen = (median,) if tall / flat < _ONE_ANCHOR_RATIO_RANGE else (flat, median, tall)
        # Anchors are rounded to whole pixels, and a thinner one could get zero width.
        return tuple(np.clip(chosen, 1 / 7, 7).round(2).tolist())

    @property
    def _scales(self) -> Floats:
        return np.sqrt(self.sizes_hw[:, 0] * self.sizes_hw[:, 1])

    def _quantile(self, values: Floats, q: float) -> float:
        """Return a quantile in which each class has the same weight, as it does in AP."""
        order = np.argsort(values)
        weights = np.cumsum(1 / np.bincount(self.labels)[self.labels[order]])
        return float(values[order[np.searchsorted(weights, q * weights[-1])]])
