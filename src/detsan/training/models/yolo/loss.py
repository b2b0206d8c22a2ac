"""YOLOv3's loss: a box and classes for each chosen slot, and objectness for every slot.

A slot is one anchor of one grid cell. Tensor shapes depend only on the number of objects, so
nothing here waits for the GPU.
"""

from dataclasses import dataclass
from typing import Literal

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import box_iou

from detsan.training.models.detector import Target
from detsan.training.models.yolo.head import Grid

_DIOU_WEIGHT = 2.0


@dataclass(frozen=True)
class Assignment:
    """Each object has A candidate slots: one per anchor, in the cell that holds its center."""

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
    boxes = boxes_xyxy.float()  # half precision would put a center in the next cell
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
    """Return the (N, A) IoU of boxes and anchors, as if they had the same center."""
    shared = torch.minimum(sizes_wh[:, None], anchors_wh).prod(2)
    return shared / (sizes_wh.prod(1, keepdim=True) + anchors_wh.prod(1) - shared)


def _candidates(centers: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """Return the (N, A) candidate slots, and their (A, 2) anchor sizes."""
    slots, anchors_wh, first = [], [], 0
    for stride, anchors in grid.scales:
        rows, columns = (side // stride for side in grid.size_hw)
        # A center on the right or bottom edge belongs to the last cell.
        column = (centers[:, 0] / stride).long().clamp(0, columns - 1)
        row = (centers[:, 1] / stride).long().clamp(0, rows - 1)
        numbers = torch.arange(first, first + len(anchors), device=centers.device)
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


class LossConfig(msgspec.Struct, frozen=True):
    """The options of the loss. The defaults are Darknet's."""

    box: Literal["darknet", "diou"] = "darknet"
    shared_anchor_iou: float | None = None  # anchors above this shape IoU also predict the object
    spared_iou: float | None = 0.7  # Darknet's ignore_thresh: no background loss above this IoU
    graded_objectness: bool = False  # the objectness target is the box's IoU instead of 1


def yolo_loss(
    raw: Tensor, grid: Grid, targets: list[Target], ignored: Tensor | None, config: LossConfig
) -> dict[str, Tensor]:
    """Return the loss terms, each summed per image and averaged over the batch.

    `raw` is (B, S, F). `ignored` is (B, S), and marks the slots that get no background loss.
    """
    boxes = torch.cat([target["boxes"] for target in targets]).float()
    labels = torch.cat([target["labels"] for target in targets])
    images = torch.cat([torch.full_like(t["labels"], n) for n, t in enumerate(targets)])
    assignment = assign(boxes, images, len(raw), grid, config.shared_anchor_iou)
    slots, chosen = assignment.slots, assignment.chosen
    # Slots that were not chosen are weighted by zero, since selecting them would stall a GPU.
    outputs, ground_truth = raw[images[:, None], slots], boxes[:, None].expand(*slots.shape, 4)
    predicted = grid.decode(outputs, slots)
    if config.box == "diou":
        box = _DIOU_WEIGHT * _distance_iou_loss(predicted, ground_truth)
    else:
        box = _darknet_box_loss(outputs, ground_truth, slots, grid)
    is_class = labels[:, None, None] == torch.arange(raw.shape[2] - 5, device=raw.device)
    classes = _cross_entropy(outputs[..., 5:], is_class.float().expand_as(outputs[..., 5:])).sum(2)

    with torch.no_grad():
        quality = _paired_iou(predicted, ground_truth) if config.graded_objectness else 1.0
        indices = (slots + images[:, None] * len(grid)).flatten()
        is_chosen = _scatter(chosen.float(), indices, raw) > 0
        objectness_target = _scatter(chosen * quality, indices, raw)
        overlaps = _overlaps_object(raw, grid, targets, config.spared_iou)
        is_counted = is_chosen | ~(overlaps if ignored is None else overlaps | ignored)
    objectness = _cross_entropy(raw[..., 4], objectness_target)
    terms = {"objectness": objectness * is_counted, "class": classes * chosen, "box": box * chosen}
    return {name: values.sum() / len(raw) for name, values in terms.items()}


def _darknet_box_loss(outputs: Tensor, ground_truth: Tensor, slots: Tensor, grid: Grid) -> Tensor:
    """Return the loss whose gradient is Darknet's delta. Small boxes weigh up to twice as much."""
    near, far = ground_truth[..., :2], ground_truth[..., 2:]
    centers, sizes = (near + far) / 2, far - near
    offsets = (centers / grid.strides[slots] - grid.cells[slots]).clamp(0, 1)
    log_sizes = (sizes / grid.anchors_wh[slots]).log()
    errors = (
        _cross_entropy(outputs[..., :2], offsets) + (outputs[..., 2:4] - log_sizes).square() / 2
    )
    return errors.sum(2) * (2 - sizes.prod(2) / (grid.size_hw[0] * grid.size_hw[1]))


def _overlaps_object(raw: Tensor, grid: Grid, targets: list[Target], iou: float | None) -> Tensor:
    overlaps = torch.zeros(raw.shape[:2], dtype=torch.bool, device=raw.device)
    if iou is not None:
        for n, (boxes, target) in enumerate(zip(grid.decode(raw), targets, strict=True)):
            overlaps[n] = (box_iou(boxes, target["boxes"].float()) > iou).any(1)
    return overlaps


def _scatter(values: Tensor, indices: Tensor, raw: Tensor) -> Tensor:
    """Scatter `values` into (B, S) zeros. At most one value per slot may be non-zero."""
    empty = raw.new_zeros(raw.shape[0] * raw.shape[1])
    return empty.scatter_reduce(0, indices, values.flatten(), "amax").view(raw.shape[:2])


def _distance_iou_loss(predicted: Tensor, ground_truth: Tensor) -> Tensor:
    """Return the DIoU loss. torchvision's version indexes by a mask, which stalls a GPU."""
    gaps = (predicted - ground_truth)[..., :2] + (predicted - ground_truth)[..., 2:]
    far = predicted[..., 2:].maximum(ground_truth[..., 2:])
    hull = far - predicted[..., :2].minimum(ground_truth[..., :2])
    distance = (gaps / 2).square().sum(-1) / hull.square().sum(-1)
    return 1 - _paired_iou(predicted, ground_truth) + distance


def _paired_iou(first: Tensor, second: Tensor) -> Tensor:
    near = torch.maximum(first[..., :2], second[..., :2])
    shared = (torch.minimum(first[..., 2:], second[..., 2:]) - near).clamp(min=0).prod(-1)
    areas = [(boxes[..., 2:] - boxes[..., :2]).prod(-1) for boxes in (first, second)]
    return shared / (areas[0] + areas[1] - shared)


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
