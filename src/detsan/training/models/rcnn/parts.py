"""The parts of our R-CNNs that differ from torchvision's.

Under autocast, each stack of layers returns float32. Autocast lowers only convolutions and matrix
products, so anchors, boxes, roi_align, sampling and losses then stay in float32 too. In bfloat16, a
coordinate above 256 would be rounded to an even number.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection import roi_heads, rpn
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor
from torchvision.models.detection.mask_rcnn import MaskRCNNPredictor
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import box_iou, clip_boxes_to_image

from detsan.training.models.backbone import Backbone
from detsan.training.models.detector import Target, is_ignored
from detsan.training.models.rcnn.fast_backward import SparseBackwardConv

_PerImage = list[Tensor]

_JITTER = 0.2  # the most that an edge moves, as a fraction of the box's side
_NORM_GROUPS = 8


class FPNBackbone(nn.Module):
    """A backbone and its FPN, with levels named "0", "1" and so on from the finest."""

    def __init__(self, stages: Backbone, fpn: nn.Module) -> None:
        super().__init__()
        self.stages, self.fpn = stages, fpn

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        features = {str(level): maps for level, maps in enumerate(self.stages(images))}
        return {level: maps.float() for level, maps in self.fpn(features).items()}


class NormalizeAndPad(GeneralizedRCNNTransform):  # type: ignore[misc]
    """torchvision's transform, without resizing (the loader does it) or pasting masks."""

    def __init__(self, backbone: Backbone, coarsest_stride: int) -> None:
        # torchvision respects `_skip_resize` only in training. The sanitizer reads it too.
        super().__init__(0, 0, backbone.mean, backbone.std, coarsest_stride, _skip_resize=True)

    def resize(self, image: Tensor, target: Target | None = None) -> tuple[Tensor, Target | None]:
        return image, target

    def postprocess(self, result: list[Target], *sizes: object) -> list[Target]:
        return result


class GroupNorm(nn.GroupNorm):
    """GroupNorm in float32, as under CUDA autocast. CPU bfloat16 is slow with channels last."""

    def __init__(self, channels: int) -> None:
        super().__init__(_NORM_GROUPS, channels)

    def forward(self, maps: Tensor) -> Tensor:
        return super().forward(maps.float())


class RPNHead(rpn.RPNHead):  # type: ignore[misc]
    def __init__(self, channels: int, anchors_per_position: int) -> None:
        super().__init__(channels, anchors_per_position)
        sparse = SparseBackwardConv(channels)
        sparse.load_state_dict(self.conv[0][0].state_dict())
        self.conv[0][0] = sparse

    def forward(self, levels: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        logits, deltas = super().forward(levels)
        return [maps.float() for maps in logits], [maps.float() for maps in deltas]


class BoxPredictor(FastRCNNPredictor):  # type: ignore[misc]
    """Predicts in float32. That is cheap, and rounded scores would give ties that hurt AP."""

    def forward(self, rois: Tensor) -> Any:
        with torch.autocast(rois.device.type, enabled=False):
            return super().forward(rois.float())


class MaskPredictor(MaskRCNNPredictor):  # type: ignore[misc]
    def forward(self, rois: Tensor) -> Any:
        return super().forward(rois).float()


class RPN(rpn.RegionProposalNetwork):  # type: ignore[misc]
    """torchvision's RPN, except that it samples no negative anchor in an ignore region."""

    def assign_targets_to_anchors(self, anchors: _PerImage, targets: list[Target]) -> Any:
        labels, boxes = super().assign_targets_to_anchors(anchors, targets)
        return _without_ignored_negatives(labels, anchors, targets), boxes

    def compute_loss(
        self, objectness: Tensor, deltas: Tensor, labels: _PerImage, *rest: Any
    ) -> Any:
        # If the whole batch is ignored, torchvision would average over no anchor. It then gets one
        # negative, whose loss is multiplied by 0. An `if` would wait for the GPU in every step.
        has_anchors = torch.cat(labels).max() >= 0
        labels[0][:1].mul_(has_anchors)
        losses = super().compute_loss(objectness, deltas, labels, *rest)
        return tuple(loss * has_anchors for loss in losses)


class RoIHeads(roi_heads.RoIHeads):  # type: ignore[misc]
    """torchvision's RoI heads, except that they sample no negative RoI in an ignore region.

    Two options help in short training runs. Both are off by default.

    `jittered_boxes` noisy copies of the ground-truth boxes are added to each image's proposals. The
    heads then have positive samples before the RPN is trained, also for rare classes.

    With `voting_iou`, each detection becomes the score-weighted mean of the candidates that overlap
    it. This averages out the noise of a briefly trained head, where NMS would keep just one box.
    """

    jittered_boxes: int = 0
    voting_iou: float | None = None

    def forward(
        self, features: Any, proposals: _PerImage, sizes_hw: Any, targets: Any = None
    ) -> Any:
        self._targets, self._sampled_nothing = targets, False
        try:
            detections, losses = super().forward(features, proposals, sizes_hw, targets)
        finally:
            self._targets = None
        if self._sampled_nothing:
            losses = {name: 0 * loss for name, loss in losses.items()}
        return detections, losses

    def assign_targets_to_proposals(self, proposals: _PerImage, *ground_truth: _PerImage) -> Any:
        matches, labels = super().assign_targets_to_proposals(proposals, *ground_truth)
        return matches, _without_ignored_negatives(labels, proposals, self._targets)

    def select_training_samples(self, proposals: _PerImage, targets: list[Target]) -> Any:
        if self.jittered_boxes:
            proposals = [
                torch.cat([rois, _jittered(target, self.jittered_boxes)])
                for rois, target in zip(proposals, targets, strict=True)
            ]
        sampled = super().select_training_samples(proposals, targets)
        rois, matches, labels, deltas = map(list, sampled)
        if not any(map(len, rois)):
            # torchvision fails without RoIs, and DDP needs a gradient for every weight.
            self._sampled_nothing = True
            rois[0], deltas[0] = rois[0].new_ones(1, 4).cumsum(1), deltas[0].new_zeros(1, 4)
            matches[0], labels[0] = matches[0].new_zeros(1), labels[0].new_zeros(1)
        return rois, matches, labels, deltas

    def postprocess_detections(
        self, logits: Tensor, deltas: Tensor, proposals: _PerImage, sizes_hw: list[tuple[int, int]]
    ) -> tuple[_PerImage, _PerImage, _PerImage]:
        boxes, scores, labels = super().postprocess_detections(logits, deltas, proposals, sizes_hw)
        if self.voting_iou is None:
            return boxes, scores, labels
        counts = [len(rois) for rois in proposals]
        candidates = self.box_coder.decode(deltas, proposals).split(counts)  # each (P, classes, 4)
        probabilities = logits.softmax(-1).split(counts)  # each (P, classes)
        for image, size_hw in enumerate(sizes_hw):
            for label in labels[image].unique().tolist():
                winners = labels[image] == label
                voters = clip_boxes_to_image(candidates[image][:, label], size_hw)
                near = box_iou(boxes[image][winners], voters) >= self.voting_iou
                votes = near * probabilities[image][:, label]
                # Not a matrix product, which autocast would lower.
                means = (votes[..., None] * voters).sum(1) / votes.sum(1, keepdim=True)
                boxes[image][winners] = clip_boxes_to_image(means, size_hw)  # for rounding errors
        return boxes, scores, labels


def _without_ignored_negatives(
    labels: _PerImage, boxes: _PerImage, targets: list[Target]
) -> _PerImage:
    """Give negatives in an ignore region the label -1, which torchvision's samplers skip."""
    return [
        matched.masked_fill((matched == 0) & is_ignored(rois, target["ignore"]), -1)
        if "ignore" in target
        else matched
        for matched, rois, target in zip(labels, boxes, targets, strict=True)
    ]


def _jittered(target: Target, count: int) -> Tensor:
    """Sample (count, 4) boxes near the ground truth, balanced by class. Empty without objects."""
    boxes, labels = target["boxes"], target["labels"]
    if not len(boxes):
        return boxes
    class_sizes = (labels[:, None] == labels).sum(1)
    chosen = boxes[torch.multinomial(1 / class_sizes, count, replacement=True)]
    sides = (chosen[:, 2:] - chosen[:, :2]).repeat(1, 2)
    return chosen + sides * torch.empty_like(chosen).uniform_(-_JITTER, _JITTER)
