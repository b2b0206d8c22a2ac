"""Which slot must predict which object.

Every tensor's shape follows from the number of objects, so nothing here waits for a GPU.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from detsan.models.yolo.grid import Grid


@dataclass(frozen=True)
class Assignment:
    """Each object has one candidate slot for each of the A anchors: that of its centre's cell."""

    slots: Tensor  # (N, A) within the object's own image
    chosen: Tensor  # (N, A) no slot of an image is chosen twice


def assign(
    boxes_xyxy: Tensor, images: Tensor, batch_size: int, grid: Grid, shared_iou: float | None = None
) -> Assignment:
    """`boxes_xyxy` is (N, 4) in pixels, and `images` (N,) their places in the batch. N may be 0.

    An object asks for the anchor nearest to it in shape, and for every other that overlaps it by
    more than `shared_iou`. Where objects ask for one slot, a first choice beats a second, then the
    better fit wins, and then the earlier object.
    """
    boxes = boxes_xyxy.float()  # half precision would put a centre in the next cell
    slots, anchors_wh = _candidates((boxes[:, :2] + boxes[:, 2:]) / 2, grid)
    fit = shape_iou(boxes[:, 2:] - boxes[:, :2], anchors_wh)
    first_choice = fit.argmax(1, keepdim=True) == torch.arange(len(anchors_wh), device=fit.device)
    asks = first_choice if shared_iou is None else first_choice | (fit > shared_iou)

    places = slots + images[:, None] * len(grid)
    claims = torch.where(asks, fit + 2 * first_choice, -1.0)
    strongest = asks & (claims == _highest_in_place(claims, places, batch_size * len(grid)))
    earliness = torch.arange(len(boxes), 0, -1, device=boxes.device)[:, None] * strongest
    earliest = earliness == _highest_in_place(earliness, places, batch_size * len(grid))
    return Assignment(slots, strongest & earliest)


def shape_iou(sizes_wh: Tensor, anchors_wh: Tensor) -> Tensor:
    """(N, A) overlaps, as if all had one centre."""
    shared = torch.minimum(sizes_wh[:, None], anchors_wh).prod(2)
    return shared / (sizes_wh.prod(1, keepdim=True) + anchors_wh.prod(1) - shared)


def _candidates(centres: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """(N, A) slots, and the (A, 2) anchors that they stand for."""
    slots, anchors_wh, first = [], [], 0
    for stride, anchors in grid.scales:
        rows, columns = (side // stride for side in grid.size_hw)
        # A centre on the far edge belongs to the last cell: there is none beyond it.
        column = (centres[:, 0] / stride).long().clamp(0, columns - 1)
        row = (centres[:, 1] / stride).long().clamp(0, rows - 1)
        own = torch.arange(first, first + len(anchors), device=centres.device)
        slots.append((row * columns + column)[:, None] * len(anchors) + own)
        anchors_wh.append(grid.anchors_wh[first : first + len(anchors)])
        first += rows * columns * len(anchors)
    return torch.cat(slots, 1), torch.cat(anchors_wh)


def _highest_in_place(values: Tensor, places: Tensor, size: int) -> Tensor:
    """For each entry, the highest value among the entries that share its place."""
    highest = values.new_full((size,), -1).scatter_reduce(
        0, places.flatten(), values.flatten(), "amax"
    )
    return highest[places]
