"""Clips boxes to their images. `check`, training and `fix` all use this, so they agree."""

from dataclasses import dataclass

import numpy as np

from detsan.datasets import Dataset
from detsan.detection.targets import Defect, Objects
from detsan.detection.targets.objects import Flags, Floats, Integers

# A box often covers a whole object that is partly outside the image. If less than this share of
# the box is inside, the box is probably in the wrong place.
_MIN_VISIBLE_SHARE = 0.25
_SHARE_DECIMALS = 9  # so that floating-point noise cannot put an exact quarter under the limit


@dataclass(frozen=True)
class ClippedBoxes:
    original: Objects
    corners: Floats  # (N, 4) xyxy after clipping, in the dataset's own units

    @property
    def pixels_xyxy(self) -> Floats:
        return self.original.in_pixels(self.corners)

    def are_usable(self, defect: Defect) -> Flags:
        """Flag the boxes that are still usable after clipping. `defect` is why they are clipped.

        If it is a note, they are outside only by a rounding error, so any visible part is enough.
        """
        share = (_sizes(self.corners) / _sizes(self.original.corners)).prod(1)
        if defect.severity == "note":
            return np.asarray(share > 0)
        return np.asarray(share.round(_SHARE_DECIMALS) >= _MIN_VISIBLE_SHARE)


def clip_boxes(
    dataset: Dataset, image_size_hw: Floats, rows: Integers | slice = slice(None)
) -> ClippedBoxes:
    """Clip these objects' boxes to (M, 2) image sizes. A size of NaN sets no upper limit."""
    table, convention = dataset.objects, dataset.convention
    objects = Objects(table.boxes[rows], table.image[rows], image_size_hw, convention)
    limit = 1 if convention.relative else objects.canvas_xyxy
    return ClippedBoxes(objects, np.fmin(objects.corners.clip(0), limit))


def _sizes(corners: Floats) -> Floats:
    return corners[:, 2:] - corners[:, :2]
