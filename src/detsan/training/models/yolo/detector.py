"""YOLOv3 as a detector, on a timm backbone or on the network of a Darknet .cfg."""

import math
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import msgspec
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import batched_nms, box_iou, clip_boxes_to_image

from detsan.training.models.backbone import HUB, Backbone, BackboneChoice, Weights
from detsan.training.models.darknet.cfg import parse
from detsan.training.models.darknet.network import OPENCV_NORM_EPS, DarknetNetwork, load_weights
from detsan.training.models.detector import Detections, Detector, Target, detections_for
from detsan.training.models.sizing import ObjectSizes
from detsan.training.models.yolo.head import Grid, Scale, TimmNetwork
from detsan.training.models.yolo.loss import LossConfig, shape_iou, yolo_loss

PAD_VALUE = 0.5  # gray, as in Darknet's letterbox
MIN_SCORE = 0.005

_KMEANS_ITERATIONS = 50
_MAX_BOXES = 50_000


class TimmConfig(msgspec.Struct, frozen=True, tag="timm"):
    backbone: BackboneChoice
    scales: tuple[Scale, ...]  # finest first
    widths: tuple[int, ...] = (128, 256, 512)
    pairs: int = 3

    @property
    def name(self) -> str:
        return str(self.backbone)

    def build(self, class_count: int, weights: Weights) -> TimmNetwork:
        backbone = Backbone(self.backbone, tuple(scale.stride for scale in self.scales), weights)
        return TimmNetwork(backbone, self.scales, self.widths, self.pairs, class_count)


class DarknetConfig(msgspec.Struct, frozen=True, tag="darknet"):
    name: str  # the file, or the published network
    text: str
    norm_eps: float = OPENCV_NORM_EPS  # also that of checkpoints that store none

    def build(self, class_count: int, weights: Weights) -> DarknetNetwork:
        network = DarknetNetwork(parse(self.text, self.name), self.norm_eps)
        if network.class_count != class_count:
            head = next(section for section in network.sections if section.kind == "yolo")
            raise head.fault(
                "classes",
                f"classes={network.class_count}, but the dataset has {class_count}",
                f"In each [yolo] set classes={class_count}, and in the convolution above it "
                f"filters={len(network.scales[0].anchors) * (5 + class_count)}.",
            )
        return network


class YOLOConfig(msgspec.Struct, frozen=True, tag="yolo"):
    """The architecture, loss and post-processing of YOLOv3. The defaults are Darknet's."""

    network: TimmConfig | DarknetConfig
    loss: LossConfig = LossConfig()
    nms_iou: float = 0.45
    voting_iou: float | None = None  # box voting averages the candidates with at least this IoU
    max_detections: int = 100
    max_candidates: int = 3000  # before NMS

    @property
    def name(self) -> str:
        return self.network.name

    def with_room_for(self, objects: int) -> "YOLOConfig":
        """Raise the limits of prediction, where they are too low for this many objects."""
        return msgspec.structs.replace(
            self,
            max_candidates=max(self.max_candidates, 30 * objects),
            max_detections=detections_for(objects, self.max_detections),
        )

    def build(self, class_count: int, weights: Weights = None) -> "YOLO":
        return YOLO(self, class_count, weights)


class YOLO(Detector):
    def __init__(self, config: YOLOConfig, class_count: int, weights: Weights = None) -> None:
        super().__init__()
        self.config = config
        self.network = config.network.build(class_count, weights)
        if isinstance(self.network, DarknetNetwork):
            self.weights_note = _load_initial_weights(weights, self.network)
        self.network.to(memory_format=torch.channels_last)

    def forward(self, images: list[Tensor], targets: list[Target]) -> dict[str, Tensor]:
        raw, grid = self.predict_slots(images)
        ignored = None
        if any("ignore" in target for target in targets):
            regions = [t.get("ignore", raw.new_zeros(0, 0, dtype=torch.bool)) for t in targets]
            ignored = grid.touching(_padded(regions, grid.size_hw, 0))
        with torch.autocast(raw.device.type, enabled=False):
            return yolo_loss(raw, grid, targets, ignored, self.config.loss)

    def detect(self, images: list[Tensor]) -> list[Detections]:
        raw, grid = self.predict_slots(images)
        with torch.autocast(raw.device.type, enabled=False):
            scores = raw[..., 4:5].sigmoid() * raw[..., 5:].sigmoid()
            each = zip(grid.decode(raw), scores, images, strict=True)
            return [self._postprocess(boxes, s, image.shape[1:]) for boxes, s, image in each]

    def predict_slots(self, images: list[Tensor]) -> tuple[Tensor, Grid]:
        """Return (B, S, F) raw outputs. Padding is right and below, so coordinates are kept."""
        stride = self.network.coarsest_stride
        largest_hw = (max(image.shape[axis] for image in images) for axis in (1, 2))
        height, width = (stride * math.ceil(side / stride) for side in largest_hw)
        grid = _grid(tuple(self.network.scales), (height, width), images[0].device)
        return grid.flatten(self.network(_padded(images, (height, width), PAD_VALUE))), grid

    def pretrained_parameters(self) -> Iterator[nn.Parameter]:
        network = self.config.network
        if isinstance(network, TimmConfig) and network.backbone.pretrained:
            yield from self.network.get_submodule("backbone").parameters()

    def _postprocess(self, boxes: Tensor, scores: Tensor, size_hw: torch.Size) -> Detections:
        """Run NMS and box voting. Classes are not exclusive: each slot is a candidate for all."""
        best, indices = scores.flatten().topk(min(self.config.max_candidates, scores.numel()))
        slots, labels = indices // scores.shape[1], indices % scores.shape[1]
        boxes = clip_boxes_to_image(boxes[slots], size_hw)
        valid = (best >= MIN_SCORE) & (boxes[:, 2:] > boxes[:, :2]).all(1)
        boxes, best, labels = boxes[valid], best[valid], labels[valid]
        kept = batched_nms(boxes, best, labels, self.config.nms_iou)[: self.config.max_detections]
        winners = boxes[kept]
        if self.config.voting_iou is not None:
            is_near = box_iou(winners, boxes) >= self.config.voting_iou
            votes = (is_near & (labels[kept, None] == labels)) * best.square()
            winners = clip_boxes_to_image(votes @ boxes / votes.sum(1, keepdim=True), size_hw)
        return Detections(winners, labels[kept], best[kept])


@lru_cache(maxsize=16)
def _grid(scales: tuple[Scale, ...], size_hw: tuple[int, int], device: torch.device) -> Grid:
    with torch.inference_mode(False):  # a later training step may use it
        return Grid.of(scales, size_hw, device)


def _load_initial_weights(weights: Weights, network: DarknetNetwork) -> str | None:
    if isinstance(weights, Path):
        layers = load_weights(network, weights)
        return f"loaded {layers} of {len(network.layers) - 1} layers from {weights.name}"
    if weights == HUB:
        return "starting from random weights; to use Darknet's, pass --backbone-weights FILE"
    return None


def _padded(planes: list[Tensor], size_hw: tuple[int, int], value: float) -> Tensor:
    height, width = size_hw
    return torch.stack(
        [F.pad(p, (0, width - p.shape[-1], 0, height - p.shape[-2]), value=value) for p in planes]
    )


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
