"""Faster R-CNN and Mask R-CNN, assembled from torchvision's parts on a timm backbone."""

from collections.abc import Iterator

import msgspec
import torch
from torch import Tensor, nn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNConvFCHead
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads
from torchvision.ops import FeaturePyramidNetwork
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool

from detsan.training.models.backbone import Backbone, BackboneChoice, Weights
from detsan.training.models.detector import (
    Detections,
    Detector,
    Target,
    detections_for,
    torchvision_losses,
)
from detsan.training.models.rcnn.fast_backward import RoIPooler
from detsan.training.models.rcnn.parts import (
    RPN,
    BoxPredictor,
    FPNBackbone,
    GroupNorm,
    MaskPredictor,
    NormalizeAndPad,
    RoIHeads,
    RPNHead,
)
from detsan.training.models.sizing import ObjectSizes

_BOX_POOL = 7
_LOSS_NAMES = {
    "loss_objectness": "objectness",
    "loss_rpn_box_reg": "proposal",
    "loss_classifier": "class",
    "loss_box_reg": "box",
    "loss_mask": "mask",
}


class RCNNConfig(msgspec.Struct, frozen=True, tag="rcnn"):
    """The architecture of an R-CNN. The defaults are those of torchvision's ResNet-50 FPN."""

    backbone: BackboneChoice
    masks: bool
    strides: tuple[int, ...] = (4, 8, 16, 32)
    # One entry per stride. An extra entry adds a level pooled from the last, for the RPN only.
    anchor_sizes: tuple[tuple[int, ...], ...] = ((32,), (64,), (128,), (256,), (512,))
    anchor_ratios: tuple[float, ...] = (0.5, 1.0, 2.0)
    pyramid_channels: int = 256
    train_proposals: int = 2000
    test_proposals: int = 1000
    stride_16_side: int = 224  # RoIs of this size are pooled at stride 16, of half at stride 8
    samples_per_bin: int = 2  # roi_align's sampling_ratio; 0 is adaptive
    rois_per_image: int = 512
    positive_share: float = 0.25  # the maximum fraction of sampled RoIs that are positive
    jittered_boxes: int = 0
    box_head_convs: tuple[int, ...] = ()
    box_head_widths: tuple[int, ...] = (1024, 1024)
    mask_head_widths: tuple[int, ...] = (256, 256, 256, 256)
    mask_pool: int = 14
    group_norm: bool = False
    voting_iou: float | None = None
    max_detections: int = 100

    @property
    def name(self) -> str:
        return str(self.backbone)

    def with_room_for(self, objects: int) -> "RCNNConfig":
        """Raise the limits of prediction, where they are too low for this many objects."""
        return msgspec.structs.replace(
            self,
            test_proposals=max(self.test_proposals, 3 * objects),
            max_detections=detections_for(objects, self.max_detections),
        )

    def build(self, class_count: int, weights: Weights = None) -> "RCNN":
        return RCNN(self, class_count, weights)


def small_rcnn(sizes: ObjectSizes, backbone: BackboneChoice, *, masks: bool) -> RCNNConfig:
    """Configure a small R-CNN: narrow heads, few RoIs, and the levels and anchors `sizes` need."""
    strides = sizes.strides()
    proposals = max(150, 3 * sizes.max_per_image)
    config = RCNNConfig(
        backbone,
        masks,
        strides,
        anchor_sizes=sizes.anchor_sizes(len(strides)),
        anchor_ratios=sizes.anchor_ratios(),
        pyramid_channels=64,
        train_proposals=proposals,
        test_proposals=proposals,
        stride_16_side=112,
        samples_per_bin=0,
        rois_per_image=64,
        positive_share=0.5,
        jittered_boxes=64,
        box_head_convs=(64, 64),
        box_head_widths=(256,),
        mask_head_widths=(64, 64),
        mask_pool=10,
        group_norm=True,
        voting_iou=0.6,
        max_detections=detections_for(sizes.max_per_image),
    )
    if not sizes.are_large():
        return config
    # Large objects are fewer, and their outlines have more detail: spend more on each RoI.
    return msgspec.structs.replace(
        config,
        rois_per_image=48,
        positive_share=0.34,
        jittered_boxes=16,
        mask_head_widths=(64, 64, 64, 64),
        mask_pool=14,
    )


class RCNN(Detector):
    """Wraps `network`, an ordinary torchvision detector that the sanitizer can check."""

    def __init__(self, config: RCNNConfig, class_count: int, weights: Weights = None) -> None:
        super().__init__()
        self.config = config
        backbone = Backbone(config.backbone, config.strides, weights)
        self.network = GeneralizedRCNN(
            _fpn_backbone(backbone, config),
            _rpn(config),
            _roi_heads(config, class_count + 1),
            NormalizeAndPad(backbone, config.strides[-1]),
        ).to(memory_format=torch.channels_last)

    def forward(self, images: list[Tensor], targets: list[Target]) -> dict[str, Tensor]:
        # torchvision keeps label 0 for the background.
        targets = [target | {"labels": target["labels"] + 1} for target in targets]
        losses = torchvision_losses(self.network, images, targets)
        return {name: losses[key] for key, name in _LOSS_NAMES.items() if key in losses}

    def detect(self, images: list[Tensor]) -> list[Detections]:
        return [_detections(output) for output in self.network(images)]

    def pretrained_parameters(self) -> Iterator[nn.Parameter]:
        if self.config.backbone.pretrained:
            yield from self.network.backbone.stages.parameters()


def _fpn_backbone(backbone: Backbone, config: RCNNConfig) -> nn.Module:
    extra = LastLevelMaxPool() if len(config.anchor_sizes) > len(config.strides) else None
    fpn = FeaturePyramidNetwork(backbone.channels, config.pyramid_channels, extra, _norm(config))
    return FPNBackbone(backbone, fpn)


def _rpn(config: RCNNConfig) -> RPN:
    ratios = (config.anchor_ratios,) * len(config.anchor_sizes)
    anchors = AnchorGenerator(config.anchor_sizes, ratios)
    proposals = {"training": config.train_proposals, "testing": config.test_proposals}
    return RPN(
        anchors,
        RPNHead(config.pyramid_channels, anchors.num_anchors_per_location()[0]),
        fg_iou_thresh=0.7,
        bg_iou_thresh=0.3,
        batch_size_per_image=256,
        positive_fraction=0.5,
        pre_nms_top_n=proposals,
        post_nms_top_n=proposals,
        nms_thresh=0.7,
    )


def _roi_heads(config: RCNNConfig, classes: int) -> RoIHeads:
    pooled = (config.pyramid_channels, _BOX_POOL, _BOX_POOL)
    heads = RoIHeads(
        _pooler(config, _BOX_POOL),
        FastRCNNConvFCHead(pooled, config.box_head_convs, config.box_head_widths, _norm(config)),
        BoxPredictor(config.box_head_widths[-1], classes),
        fg_iou_thresh=0.5,
        bg_iou_thresh=0.5,
        batch_size_per_image=config.rois_per_image,
        positive_fraction=config.positive_share,
        bbox_reg_weights=None,
        score_thresh=0.05,
        nms_thresh=0.5,
        detections_per_img=config.max_detections,
    )
    heads.jittered_boxes, heads.voting_iou = config.jittered_boxes, config.voting_iou
    if config.masks:
        widths = config.mask_head_widths
        heads.mask_roi_pool = _pooler(config, config.mask_pool)
        heads.mask_head = MaskRCNNHeads(config.pyramid_channels, widths, 1, _norm(config))
        heads.mask_predictor = MaskPredictor(widths[-1], widths[-1], classes)
    return heads


def _pooler(config: RCNNConfig, size: int) -> RoIPooler:
    return RoIPooler(config.strides, size, config.samples_per_bin, config.stride_16_side)


def _norm(config: RCNNConfig) -> type[GroupNorm] | None:
    return GroupNorm if config.group_norm else None


def _detections(output: dict[str, Tensor]) -> Detections:
    boxes, labels, scores = output["boxes"], output["labels"] - 1, output["scores"]
    if "masks" not in output:
        return Detections(boxes, labels, scores)
    # torchvision cuts its mask targets with an unaligned roi_align, half a pixel down and right.
    return Detections(boxes, labels, scores, output["masks"][:, 0], boxes + 0.5)
