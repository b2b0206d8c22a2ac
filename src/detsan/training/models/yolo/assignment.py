"""Assigning ground-truth objects to slots. A slot is one anchor of one grid cell.

Tensor shapes depend only on the number of objects, so nothing here waits for the GPU.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from detsan.training.models.yolo.grid import Grid


@dataclass(frozen=True)
class Assignment:
    """Each object has A candidate slots: one per anchor, in the cell that holds its centre."""

    slots: Tensor  # (N, A) within the object's own image
    chosen: Tensor  # (N, A) no slot of an image is chosen twice


def assign(
    boxes_xyxy: Tensor, images: Tensor, batch_size: int, grid: Grid, shared_iou: float | None = None
) -> Assignment:
    """Assign (N, 4) pixel boxes to slots. `images` is (N,) batch indices, and N may be 0.

    An object requests the anchor closest to it in shape, and every other anchor whose shape IoU is
    above `shared_iou`. If several objects request one slot, an object whose best anchor it is wins,
    then the higher IoU, and then the earlier object.
    """
    boxes = boxes_xyxy.float()  # half precision would put a centre in the next cell
    slots, anchors_wh = _candidates((boxes[:, :2] + boxes[:, 2:]) / 2, grid)
    iou = shape_iou(boxes[:, 2:] - boxes[:, :2], anchors_wh)
    is_best = iou.argmax(1, keepdim=True) == torch.arange(len(anchors_wh), device=iou.device)
    requests = is_best if shared_iou is None else is_best | (iou > shared_iou)

    indices = slots + images[:, None] * len(grid)
    priority = torch.where(requests, iou + 2 * is_best, -1.0)
    strongest = requests & (priority == _max_per_slot(priority, indices, batch_size * len(grid)))
    earliness = torch.arange(len(boxes), 0, -1, device=boxes.device)[:, None] * strongest
    earliest = earliness == _max_per_slot(earliness, indices, batch_size * len(grid))
    return Assignment(slots, strongest & earliest)


def shape_iou(sizes_wh: Tensor, anchors_wh: Tensor) -> Tensor:
    """Return the (N, A) IoU of boxes and anchors, as if they had the same centre."""
    shared = torch.minimum(sizes_wh[:, None], anchors_wh).prod(2)
    return shared / (sizes_wh.prod(1, keepdim=True) + anchors_wh.prod(1) - shared)


def _candidates(centres: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """Return the (N, A) candidate slots, and their (A, 2) anchor sizes."""
    slots, anchors_wh, first = [], [], 0
    for stride, anchors in grid.scales:
        rows, columns = (side // stride for side in grid.size_hw)
        # A centre on the right or bottom edge belongs to the last cell.
        column = (centres[:, 0] / stride).long().clamp(0, columns - 1)
        row = (centres[:, 1] / stride).long().clamp(0, rows - 1)
        numbers = torch.arange(first, first + len(anchors), device=centres.device)
        slots.append((row * columns + column)[:, None] * len(anchors) + numbers)
        anchors_wh.append(grid.anchors_wh[first : first + len(anchors)])
        first += rows * columns * len(anchors)
    return torch.cat(slots, 1), torch.cat(anchors_wh)


def _max_per_slot(values: Tensor, indices: Tensor, size: int) -> Tensor:
    """For each entry, return the maximum over the entries with the same index."""
    highest = values.new_full((size,), -1).scatter_reduce(
        0, indices.flatten(), values.flatten(), "amax"
    )
    return highest[indices]
