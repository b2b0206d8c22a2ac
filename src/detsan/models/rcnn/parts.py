"""Where our R-CNNs differ from torchvision's.

Under autocast, each stack of layers hands on float32. Autocast lowers only convolutions and matrix
products, so anchors, boxes, roi_align, sampling and losses then stay in float32 too. In bfloat16,
a coordinate past 256 would be rounded to an even number.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection import roi_heads, rpn
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor
from torchvision.models.detection.mask_rcnn import MaskRCNNPredictor
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import box_iou, clip_boxes_to_image

from detsan.models.backbone import Backbone
from detsan.models.detector import Target
from detsan.models.ignore_regions import is_ignored
from detsan.models.rcnn.sparse_backward import SparseBackwardConv

_PerImage = list[Tensor]

_JITTER = 0.2  # the furthest that an edge moves, as a share of its box's side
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
    """The loader resizes images, off the training process, and `Detections` pastes masks."""

    def __init__(self, backbone: Backbone, coarsest_stride: int) -> None:
        # torchvision heeds `_skip_resize` only in training. The sanitizer reads it too.
        super().__init__(0, 0, backbone.mean, backbone.std, coarsest_stride, _skip_resize=True)

    def resize(self, image: Tensor, target: Target | None = None) -> tuple[Tensor, Target | None]:
        return image, target

    def postprocess(self, result: list[Target], *sizes: object) -> list[Target]:
        return result


class GroupNorm(nn.GroupNorm):
    """In float32, as CUDA's autocast has it. A CPU's bfloat16 kernel is slow with channels last."""

    def __init__(self, channels: int) -> None:
        super().__init__(_NORM_GROUPS, channels)

    def forward(self, maps: Tensor) -> Tensor:
        return super().forward(maps.float())


class RPNHead(rpn.RPNHead):  # type: ignore[misc]
    def __init__(self, channels: int, anchors_per_place: int) -> None:
        super().__init__(channels, anchors_per_place)
        sparse = SparseBackwardConv(channels)
        sparse.load_state_dict(self.conv[0][0].state_dict())
        self.conv[0][0] = sparse

    def forward(self, levels: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        logits, deltas = super().forward(levels)
        return [maps.float() for maps in logits], [maps.float() for maps in deltas]


class BoxPredictor(FastRCNNPredictor):  # type: ignore[misc]
    """Wholly in float32: it is cheap, and rounded scores would tie where AP has to rank them."""

    def forward(self, regions: Tensor) -> Any:
        with torch.autocast(regions.device.type, enabled=False):
            return super().forward(regions.float())


class MaskPredictor(MaskRCNNPredictor):  # type: ignore[misc]
    def forward(self, regions: Tensor) -> Any:
        return super().forward(regions).float()


class RPN(rpn.RegionProposalNetwork):  # type: ignore[misc]
    """torchvision's, but it draws no negative in an ignore region."""

    def assign_targets_to_anchors(self, anchors: _PerImage, targets: list[Target]) -> Any:
        labels, boxes = super().assign_targets_to_anchors(anchors, targets)
        return _without_ignored_negatives(labels, anchors, targets), boxes

    def compute_loss(
        self, objectness: Tensor, deltas: Tensor, labels: _PerImage, *rest: Any
    ) -> Any:
        if not (torch.cat(labels) >= 0).any():  # the whole batch is ignored
            return 0 * objectness.sum(), 0 * deltas.sum()
        return super().compute_loss(objectness, deltas, labels, *rest)


class RoIHeads(roi_heads.RoIHeads):  # type: ignore[misc]
    """torchvision's heads, which here draw no negative in an ignore region.

    They have two aids for a brief training, both off until they are set.

    `jittered_boxes` copies of an image's objects join its proposals, so that the heads have enough
    to learn from before the proposer is any good, and for rare classes too.

    With a `voting_iou`, each detection becomes the mean of the candidates that overlap it, weighted
    by score. A briefly trained head places boxes noisily, and NMS keeps only one of its guesses.
    """

    jittered_boxes: int = 0
    voting_iou: float | None = None

    def forward(
        self, features: Any, proposals: _PerImage, sizes_hw: Any, targets: Any = None
    ) -> Any:
        self._targets, self._drew_nothing = targets, False
        try:
            found, losses = super().forward(features, proposals, sizes_hw, targets)
        finally:
            self._targets = None
        if self._drew_nothing:
            losses = {name: 0 * loss for name, loss in losses.items()}
        return found, losses

    def assign_targets_to_proposals(self, proposals: _PerImage, *truth: _PerImage) -> Any:
        matches, labels = super().assign_targets_to_proposals(proposals, *truth)
        return matches, _without_ignored_negatives(labels, proposals, self._targets)

    def select_training_samples(self, proposals: _PerImage, targets: list[Target]) -> Any:
        if self.jittered_boxes:
            proposals = [
                torch.cat([regions, _jittered(target, self.jittered_boxes)])
                for regions, target in zip(proposals, targets, strict=True)
            ]
        drawn = super().select_training_samples(proposals, targets)
        regions, matches, labels, deltas = map(list, drawn)
        if not any(map(len, regions)):
            # torchvision cannot run on no region, and each weight must get a gradient on each rank.
            self._drew_nothing = True
            regions[0], deltas[0] = regions[0].new_ones(1, 4).cumsum(1), deltas[0].new_zeros(1, 4)
            matches[0], labels[0] = matches[0].new_zeros(1), labels[0].new_zeros(1)
        return regions, matches, labels, deltas

    def postprocess_detections(
        self, logits: Tensor, deltas: Tensor, proposals: _PerImage, sizes_hw: list[tuple[int, int]]
    ) -> tuple[_PerImage, _PerImage, _PerImage]:
        boxes, scores, labels = super().postprocess_detections(logits, deltas, proposals, sizes_hw)
        if self.voting_iou is None:
            return boxes, scores, labels
        counts = [len(regions) for regions in proposals]
        candidates = self.box_coder.decode(deltas, proposals).split(counts)  # each (P, classes, 4)
        chances = logits.softmax(-1).split(counts)  # each (P, classes)
        for image, size_hw in enumerate(sizes_hw):
            for label in labels[image].unique().tolist():
                winners = labels[image] == label
                voters = clip_boxes_to_image(candidates[image][:, label], size_hw)
                near = box_iou(boxes[image][winners], voters) >= self.voting_iou
                votes = near * chances[image][:, label]
                # Not a matrix product, which autocast would lower.
                means = (votes[..., None] * voters).sum(1) / votes.sum(1, keepdim=True)
                boxes[image][winners] = clip_boxes_to_image(means, size_hw)  # rounding overshoots
        return boxes, scores, labels


def _without_ignored_negatives(
    labels: _PerImage, boxes: _PerImage, targets: list[Target]
) -> _PerImage:
    """The samplers pass over the label -1."""
    return [
        own.masked_fill((own == 0) & is_ignored(regions, target["ignore"]), -1)
        if "ignore" in target
        else own
        for own, regions, target in zip(labels, boxes, targets, strict=True)
    ]


def _jittered(target: Target, count: int) -> Tensor:
    """(count, 4) boxes near the objects, each class as likely as another; none for no objects."""
    boxes, labels = target["boxes"], target["labels"]
    if not len(boxes):
        return boxes
    class_sizes = (labels[:, None] == labels).sum(1)
    chosen = boxes[torch.multinomial(1 / class_sizes, count, replacement=True)]
    sides = (chosen[:, 2:] - chosen[:, :2]).repeat(1, 2)
    return chosen + sides * torch.empty_like(chosen).uniform_(-_JITTER, _JITTER)
