"""Whether a box lies in an ignore region, in training and in evaluation alike."""

import torch
import torch.nn.functional as F
from torch import Tensor


def covered_fraction(boxes_xyxy: Tensor, region: Tensor) -> Tensor:
    """(N,) how much of each box's part inside the image lies in the (H, W) region."""
    height, width = region.shape
    # With these sums from the corner, any box takes four look-ups.
    sums = F.pad(region.bool().cumsum(0).cumsum(1), (1, 0, 1, 0))
    left, right = _pixel_span(boxes_xyxy[:, 0], boxes_xyxy[:, 2], width)
    top, bottom = _pixel_span(boxes_xyxy[:, 1], boxes_xyxy[:, 3], height)
    inside = sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left]
    return inside / ((right - left) * (bottom - top))


def is_ignored(boxes_xyxy: Tensor, region: Tensor) -> Tensor:
    """(N,) whether a box may show an unlabelled object: by its centre, or by a quarter of it."""
    centres = ((boxes_xyxy[:, :2] + boxes_xyxy[:, 2:]) / 2).floor()
    shares = covered_fraction(torch.cat([boxes_xyxy, centres.repeat(1, 2)]), region).view(2, -1)
    return (shares >= 0.25).any(0)


def _pixel_span(start: Tensor, end: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """At least one pixel."""
    first = start.float().round().long().clamp(0, size - 1)
    return first, torch.maximum(end.float().round().long().clamp(max=size), first + 1)
