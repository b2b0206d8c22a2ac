"""Testing whether boxes lie in an ignore region, for both training and evaluation."""

import torch
import torch.nn.functional as F
from torch import Tensor


def covered_fraction(boxes_xyxy: Tensor, region: Tensor) -> Tensor:
    """Return the (N,) fraction of each box, clipped to the image, that is in the (H, W) region."""
    height, width = region.shape
    # A summed-area table: each box takes four look-ups.
    sums = F.pad(region.bool().cumsum(0).cumsum(1), (1, 0, 1, 0))
    left, right = _pixel_span(boxes_xyxy[:, 0], boxes_xyxy[:, 2], width)
    top, bottom = _pixel_span(boxes_xyxy[:, 1], boxes_xyxy[:, 3], height)
    inside = sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left]
    return inside / ((right - left) * (bottom - top))


def is_ignored(boxes_xyxy: Tensor, region: Tensor) -> Tensor:
    """Return (N,) whether each box has its centre, or a quarter of its area, in the region."""
    centres = ((boxes_xyxy[:, :2] + boxes_xyxy[:, 2:]) / 2).floor()
    fractions = covered_fraction(torch.cat([boxes_xyxy, centres.repeat(1, 2)]), region).view(2, -1)
    return (fractions >= 0.25).any(0)


def _pixel_span(start: Tensor, end: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Round spans to whole pixels inside the image. Each covers at least one pixel."""
    first = start.float().round().long().clamp(0, size - 1)
    return first, torch.maximum(end.float().round().long().clamp(max=size), first + 1)
