"""Comparing the sizes of objects with a model's anchors."""

import numpy as np

from detsan.detection.targets.objects import Floats

POOR_OVERLAP = 0.3  # below this IoU, an RPN labels an anchor as background


def best_overlap(sizes_wh: Floats, anchors_wh: Floats) -> Floats:
    """(N,) the IoU of each object with its best anchor, when both have the same centre."""
    shared = np.minimum(sizes_wh[:, None], anchors_wh).prod(2)
    overlap: Floats = shared / (sizes_wh.prod(1)[:, None] + anchors_wh.prod(1) - shared)
    best: Floats = overlap.max(1)
    return best
