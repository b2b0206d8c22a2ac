"""Fitting the image size, strides and anchors to a dataset's objects."""

from dataclasses import dataclass, replace

import numpy as np

from detsan.targets.objects import Floats, Integers

_SMALLEST_OBJECT_PX = 14
_LARGE_OBJECT_PX = 48
_MIN_CELLS = 3  # across an object, to place its box well
_CELLS_IN_VIEW = 14  # about the receptive field of a ResNet-18 stage, in its own strides
_IMAGE_SIDES_PX = (256, 640)
_ONE_SHAPE_SPREAD = 2.5  # aspect ratios within this factor all overlap one anchor well
_ROUND_RATIO = 1.1


@dataclass(frozen=True)
class ObjectSizes:
    """The training objects, of which there is at least one."""

    sizes_hw: Floats  # (N, 2) in pixels
    image_sides: Floats  # (N,) the longer side of each one's image
    labels: Integers  # (N,)
    max_per_image: int

    def at(self, image_side: int) -> "ObjectSizes":
        """The sizes once every image's longer side is `image_side`."""
        sizes_hw = self.sizes_hw * (image_side / self.image_sides[:, None])
        return replace(self, sizes_hw=sizes_hw, image_sides=np.full(len(sizes_hw), image_side))

    def image_side(self) -> int:
        """The least longer side, within bounds, at which the small objects can still be seen."""
        least, most = _IMAGE_SIDES_PX
        needed = _SMALLEST_OBJECT_PX / self._quantile(self._scales / self.image_sides, 0.1)
        # Enlarging adds no detail, so only tiny images are enlarged, to fill a few more cells.
        own = self._quantile(self.image_sides, 0.5)
        useful = max(own, min(least, 2 * own))
        side = min(float(np.clip(needed, least, most)), useful)
        return max(64, 32 * round(side / 32))

    def are_large(self) -> bool:
        """Whether the usual object is large, as people in a street are, and cells are not."""
        return self._quantile(self._scales, 0.5) >= _LARGE_OBJECT_PX

    def are_isotropic(self) -> bool:
        """Whether each class is usually as tall as it is wide.

        Things that can lie any way up are, as under a microscope or from the air. Few others are.
        """
        leanings = np.log(self.sizes_hw[:, 0] / self.sizes_hw[:, 1])
        usual = [np.median(leanings[self.labels == label]) for label in np.unique(self.labels)]
        return bool(np.abs(usual).max() < np.log(_ROUND_RATIO))

    def strides(self) -> tuple[int, ...]:
        """From fine enough for the small objects to deep enough to see the large ones whole."""
        finest = 4 if self._quantile(self._scales, 0.1) < _MIN_CELLS * 8 else 8
        wanted = self._quantile(self.sizes_hw.max(1), 0.9) / _CELLS_IN_VIEW
        coarsest = np.clip(2 ** np.ceil(np.log2(wanted)), 2 * finest, 32)
        return tuple(stride for stride in (4, 8, 16, 32) if finest <= stride <= coarsest)

    def anchor_sizes(self, levels: int) -> tuple[tuple[int, ...], ...]:
        """Square roots of areas, by level. They span the objects, at most an octave apart."""
        low, high = (max(4.0, self._quantile(self._scales, share)) for share in (0.03, 0.97))
        low, high = min(low, high / 1.5), max(high, low * 1.5)
        each = max(2, int(np.ceil((np.log2(high / low) + 1) / levels)))
        sizes = np.geomspace(low, high, levels * each).round().astype(int)
        return tuple(tuple(level) for level in sizes.reshape(levels, each).tolist())

    def anchor_ratios(self) -> tuple[float, ...]:
        """Heights over widths: one where the objects share a shape, else three."""
        ratios = self.sizes_hw[:, 0] / self.sizes_hw[:, 1]
        flat, usual, tall = (self._quantile(ratios, share) for share in (0.1, 0.5, 0.9))
        chosen = (usual,) if tall / flat < _ONE_SHAPE_SPREAD else (flat, usual, tall)
        # Anchors are rounded to whole pixels, and a thinner one could round to nothing.
        return tuple(np.clip(chosen, 1 / 7, 7).round(2).tolist())

    @property
    def _scales(self) -> Floats:
        return np.sqrt(self.sizes_hw[:, 0] * self.sizes_hw[:, 1])

    def _quantile(self, values: Floats, share: float) -> float:
        """Each class weighs the same, as it does in AP."""
        order = np.argsort(values)
        weights = np.cumsum(1 / np.bincount(self.labels)[self.labels[order]])
        return float(values[order[np.searchsorted(weights, share * weights[-1])]])
