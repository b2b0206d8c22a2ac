"""Fitting anchors to a dataset's boxes."""

import numpy as np
import torch

from detsan.training.models.sizing import ObjectSizes
from detsan.training.models.yolo.assignment import shape_iou

_KMEANS_ITERATIONS = 50
_MAX_BOXES = 50_000


def fit_anchors(sizes: ObjectSizes, count: int) -> list[tuple[float, float]]:
    """Return anchor widths and heights, smallest first, by k-means with IoU as in the paper.

    It starts from quantiles, so it needs no seed. Each class has the same weight, as it does in AP.
    """
    kept = slice(None, None, len(sizes.labels) // _MAX_BOXES + 1)
    labels = sizes.labels[kept]
    boxes = torch.tensor(np.maximum(sizes.sizes_hw[kept, ::-1], 1.0))
    weights = torch.tensor(1 / np.bincount(labels)[labels])
    order = boxes.prod(1).argsort()
    quantiles = (torch.arange(count) + 0.5) / count * weights.sum()
    # The slight spread keeps anchors apart if all boxes have the same size.
    spread = torch.linspace(0.9, 1.1, count)[:, None]
    anchors = boxes[order[torch.searchsorted(weights[order].cumsum(0), quantiles)]] * spread
    for _ in range(_KMEANS_ITERATIONS):
        members = torch.eye(count)[shape_iou(boxes, anchors).argmax(1)].T * weights  # (count, N)
        totals = members.sum(1, keepdim=True)
        anchors = torch.where(
            totals > 0, (members @ boxes.log() / totals.clamp(min=1e-12)).exp(), anchors
        )
    return [(round(w, 1), round(h, 1)) for w, h in anchors[anchors.prod(1).argsort()].tolist()]
