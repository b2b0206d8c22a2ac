"""A traceable version of `Detector.detect` for a batch of images of one size, which may be any.

A trace does not record Python branches or loops, so sizes and counts are handled only by tensor
operations. Every image has the same number of rows, and those that hold no object have the score
`_UNUSED`. No image affects another's results. The layers are those of the detector.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import MultiScaleRoIAlign, nms, roi_align

from detsan.training.models import Detector
from detsan.training.models.rcnn.detector import RCNN
from detsan.training.models.yolo.detector import MIN_SCORE, PAD_VALUE, YOLO
from detsan.training.models.yolo.head import Grid

PADDING_LABEL = -1

_UNUSED = -1.0
_MIN_BOX_SIDE_PX = 1e-2  # as in torchvision


class Graph(nn.Module):
    """Takes (B, 3, H, W) images, and returns one (B, N, ...) tensor per name in `outputs`."""

    outputs: tuple[str, ...] = ("boxes", "labels", "scores")


def build_graph(detector: Detector) -> Graph:
    if isinstance(detector, YOLO):
        return _YOLOGraph(detector).eval()
    assert isinstance(detector, RCNN)
    return _RCNNGraph(detector).eval()


class _YOLOGraph(Graph):
    def __init__(self, detector: YOLO) -> None:
        super().__init__()
        self.network, self.config = detector.network, detector.config

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        config = self.config
        boxes, scores = self._decode(_padded(images, self.network.coarsest_stride, PAD_VALUE))
        class_count = int(scores.shape[2])
        scores, top = _top_k(scores.flatten(1), config.max_candidates)
        boxes, labels = _clipped(_taken(boxes, top // class_count), images), top % class_count
        scores = _only(scores, (scores >= MIN_SCORE) & (_shorter_side(boxes) > 0))
        best, kept = _nms(boxes, scores, labels, images, config.nms_iou, config.max_detections)
        winners, winner_labels = _taken(boxes, kept), labels.gather(1, kept)
        if config.voting_iou is not None:
            votes = _votes(winner_labels, labels, scores.relu() * scores.relu())
            winners = _clipped(_voted(winners, boxes, votes, config.voting_iou), images)
        return _outputs(winners, winner_labels, best)

    def _decode(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        """Return (B, S, 4) boxes and (B, S, classes) scores."""
        boxes, scores = [], []
        for maps, scale in zip(self.network(batch), self.network.scales, strict=True):
            raw = _by_position(maps, len(scale.anchors))
            sizes = torch.tensor(scale.anchors, dtype=torch.float32)
            grid = Grid([scale], (0, 0), _cells(maps), torch.tensor([scale.stride * 1.0]), sizes)
            boxes.append(grid.decode(raw).flatten(1, 2))
            scores.append((raw[..., 4:5].sigmoid() * raw[..., 5:].sigmoid()).flatten(1, 2))
        return torch.cat(boxes, 1), torch.cat(scores, 1)


class _RCNNGraph(Graph):
    def __init__(self, detector: RCNN) -> None:
        super().__init__()
        self.network, self.config = detector.network, detector.config
        if self.config.masks:
            self.outputs += ("masks",)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        batch = _padded(self.network.transform.normalize(images), self.config.strides[-1], 0.0)
        levels = list(self.network.backbone(batch).values())
        boxes, labels, scores = self._detect(images, levels, *self._propose(images, batch, levels))
        masks = [self._segment(images, levels, boxes, labels, scores)] if self.config.masks else []
        return _outputs(boxes, labels, scores, *masks)

    def _propose(self, images: Tensor, batch: Tensor, levels: list[Tensor]) -> tuple[Tensor, ...]:
        """Return (B, P, 4) regions and their scores."""
        rpn, limit = self.network.rpn, self.config.test_proposals
        parts = []
        each = zip(*rpn.head(levels), rpn.anchor_generator.cell_anchors, strict=True)
        for level, (logits, deltas, shapes) in enumerate(each):
            # As in torchvision. The pooled level's stride is not always twice the one before.
            stride = (_size_wh(batch) / _size_wh(logits)).floor()
            anchors = ((_cells(logits) * stride).repeat(1, 1, 2) + shapes).flatten(0, 1)
            logits, deltas = (_by_position(m, len(shapes)).flatten(1, 2) for m in (logits, deltas))
            logits, best = _top_k(logits.flatten(1), limit)
            boxes = _decoded(rpn.box_coder, _taken(deltas, best), anchors[best])
            parts.append((_clipped(boxes, images), logits.sigmoid(), best * 0 + level))
        boxes, scores, groups = (torch.cat(column, 1) for column in zip(*parts, strict=True))
        scores = _only(scores, _shorter_side(boxes) >= rpn.min_size)
        scores, kept = _nms(boxes, scores, groups, images, rpn.nms_thresh, limit)
        return _or_placeholder(_taken(boxes, kept), scores), scores

    def _detect(
        self, images: Tensor, levels: list[Tensor], regions: Tensor, region_scores: Tensor
    ) -> tuple[Tensor, ...]:
        heads, config, count = self.network.roi_heads, self.config, images.shape[0]
        pooled = _pool(heads.box_roi_pool, levels, _with_image_numbers(regions))
        logits, deltas = heads.box_predictor(heads.box_head(pooled))
        class_count = int(logits.shape[1]) - 1
        # There is one candidate per region and foreground class.
        is_region = (region_scores >= 0).reshape(-1, 1)
        scores = (logits.softmax(-1)[:, 1:] * is_region).reshape(count, -1)
        regions = regions.repeat(1, 1, class_count).reshape(count, -1, 4)
        boxes = _clipped(_decoded(heads.box_coder, deltas[:, 4:], regions), images)
        labels = (torch.arange(scores.shape[1]) % class_count).repeat(count, 1)
        is_valid = (scores > heads.score_thresh) & (_shorter_side(boxes) >= _MIN_BOX_SIDE_PX)
        best, kept = _nms(
            boxes, _only(scores, is_valid), labels, images, heads.nms_thresh, config.max_detections
        )
        winners, winner_labels = _taken(boxes, kept), labels.gather(1, kept)
        if config.voting_iou is not None:
            votes = _votes(winner_labels, labels, scores)
            winners = _clipped(_voted(winners, boxes, votes, config.voting_iou), images)
        return _or_placeholder(winners, best), winner_labels, best

    def _segment(
        self, images: Tensor, levels: list[Tensor], boxes: Tensor, labels: Tensor, scores: Tensor
    ) -> Tensor:
        """Return (B, N, H, W) probabilities."""
        heads = self.network.roi_heads
        is_used = (scores >= 0).flatten().long()
        # The head gets the used rows, after a dummy. That gives the unused ones an empty mask.
        rows = torch.cat([torch.tensor([0]), is_used.nonzero()[:, 0]])
        pooled = _pool(heads.mask_roi_pool, levels, _with_image_numbers(boxes)[rows])
        logits, places = heads.mask_predictor(heads.mask_head(pooled)), torch.arange(rows.shape[0])
        grids = logits.flatten(0, 1)[places * logits.shape[1] + labels.flatten()[rows] + 1]
        grids = grids.sigmoid() * (places > 0)[:, None, None]
        return _pasted(grids[(is_used.cumsum(0) * is_used).reshape_as(labels)], boxes + 0.5, images)


class _Suppression(torch.autograd.Function):
    """ONNX's NonMaxSuppression, which takes a batch. torchvision exports it for one image only."""

    @staticmethod
    def forward(_: Any, boxes: Tensor, scores: Tensor, iou: float, limit: int) -> Tensor:
        """Return the (M, 3) image, 0 and row of what is kept. `scores` are (B, 1, K)."""
        kept = [
            (image, 0, row)
            for image in range(len(boxes))
            for row in nms(boxes[image], scores[image, 0], iou)[:limit].tolist()
            if scores[image, 0, row] >= 0
        ]
        return torch.tensor(kept, dtype=torch.int64).reshape(-1, 3)

    @staticmethod
    def symbolic(graph: Any, boxes: Any, scores: Any, iou: float, limit: int) -> Any:
        limits = (
            graph.op("Constant", value_t=torch.tensor([v])) for v in (limit, iou, _UNUSED / 2)
        )
        return graph.op("NonMaxSuppression", boxes, scores, *limits)


def _nms(
    boxes: Tensor, scores: Tensor, groups: Tensor, images: Tensor, iou: float, limit: int
) -> tuple[Tensor, Tensor]:
    """Return the (B, N) scores and rows that NMS keeps in each group, best first.

    N is at least 1, since an exported head fails on empty input.
    """
    apart = boxes + (groups * (images.shape[3] + 1)).float()[:, :, None]
    kept = _Suppression.apply(apart, scores[:, None], iou, limit)
    places = kept[:, 0] * scores.shape[1] + kept[:, 2]
    flat = scores.flatten()
    survivors = torch.full_like(flat, _UNUSED).scatter(0, places, flat[places]).reshape_as(scores)
    return _top_k(survivors, _most_objects(survivors).clamp(min=1))


def _outputs(boxes: Tensor, labels: Tensor, scores: Tensor, *masks: Tensor) -> tuple[Tensor, ...]:
    """Write the unused rows as padding, and cut off those that no image uses."""
    is_used, count = scores >= 0, _most_objects(scores)
    boxes = torch.where(is_used[:, :, None], boxes, torch.tensor(0.0))
    labels = torch.where(is_used, labels, torch.tensor(PADDING_LABEL))
    return tuple(output[:, :count] for output in (boxes, labels, scores.relu(), *masks))


def _most_objects(scores: Tensor) -> Tensor:
    return (scores >= 0).long().sum(1).max()


def _only(scores: Tensor, is_valid: Tensor) -> Tensor:
    return torch.where(is_valid, scores, torch.tensor(_UNUSED))


def _or_placeholder(boxes: Tensor, scores: Tensor) -> Tensor:
    """Give the unused rows a box that can be pooled and pasted."""
    return torch.where((scores >= 0)[:, :, None], boxes, torch.tensor([0.0, 0.0, 1.0, 1.0]))


def _padded(images: Tensor, stride: int, value: float) -> Tensor:
    """Pad right and below to a multiple of `stride`."""
    below, right = ((stride - side % stride) % stride for side in images.shape[2:])
    return F.pad(images, (0, right, 0, below), value=value)


def _size_wh(maps: Tensor) -> Tensor:
    return torch.stack([torch.ones(()) * maps.shape[axis] for axis in (-1, -2)])


def _cells(maps: Tensor) -> Tensor:
    """Return the (H * W, 1, 2) column and row of each cell."""
    positions, width = torch.arange(maps.shape[2] * maps.shape[3]), maps.shape[3]
    return torch.stack([positions % width, positions // width], 1)[:, None].float()


def _by_position(maps: Tensor, anchors: int) -> Tensor:
    """Reshape (B, anchors * F, H, W) to (B, H * W, anchors, F)."""
    fields = int(maps.shape[1]) // anchors
    return maps.permute(0, 2, 3, 1).reshape(maps.shape[0], -1, anchors, fields)


def _top_k(scores: Tensor, limit: int | Tensor) -> tuple[Tensor, Tensor]:
    """Return each image's best scores, and their rows."""
    count = torch.minimum(torch.tensor(1) * limit, torch.tensor(1) * scores.shape[1])
    return scores.topk(count, 1)  # type: ignore[arg-type]


def _taken(boxes: Tensor, rows: Tensor) -> Tensor:
    """Take the (B, N) rows of (B, K, 4) boxes."""
    return boxes.gather(1, rows[:, :, None].repeat(1, 1, 4))


def _decoded(box_coder: Any, deltas: Tensor, references: Tensor) -> Tensor:
    boxes: Tensor = box_coder.decode_single(deltas.reshape(-1, 4), references.reshape(-1, 4))
    return boxes.reshape_as(references)


def _clipped(boxes: Tensor, images: Tensor) -> Tensor:
    return torch.minimum(boxes.relu(), _size_wh(images).repeat(2))


def _shorter_side(boxes: Tensor) -> Tensor:
    return torch.minimum(boxes[..., 2] - boxes[..., 0], boxes[..., 3] - boxes[..., 1])


def _votes(winner_labels: Tensor, voter_labels: Tensor, weights: Tensor) -> Tensor:
    """Return the (B, winners, voters) weights, where each candidate votes only in its class."""
    return (winner_labels[:, :, None] == voter_labels[:, None]) * weights[:, None]


def _voted(winners: Tensor, voters: Tensor, votes: Tensor, iou: float) -> Tensor:
    """Box voting: average the voters near each winner. An unused winner may become NaN."""
    ax1, ay1, ax2, ay2 = (winners[:, :, None, edge] for edge in range(4))
    bx1, by1, bx2, by2 = (voters[:, None, :, edge] for edge in range(4))
    width = (ax2.minimum(bx2) - ax1.maximum(bx1)).relu()
    shared = width * (ay2.minimum(by2) - ay1.maximum(by1)).relu()
    union = (ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - shared
    votes = votes * (shared / union >= iou)
    return votes @ voters / votes.sum(2, keepdim=True)


def _with_image_numbers(boxes: Tensor) -> Tensor:
    """Turn (B, N, 4) boxes into the (B * N, 5) regions that roi_align takes."""
    numbers = torch.arange(boxes.shape[0] * boxes.shape[1]) // boxes.shape[1]
    return torch.cat([numbers[:, None].float(), boxes.reshape(-1, 4)], 1)


def _pool(pooler: MultiScaleRoIAlign, levels: list[Tensor], regions: Tensor) -> Tensor:
    """Pool (R, 5) regions to (R, C, M, M)."""
    chosen = pooler.map_levels([regions[:, 1:]])
    rows = [(chosen == level).nonzero()[:, 0] for level in range(len(pooler.scales))]
    pooled = [
        roi_align(maps, regions[selected], pooler.output_size, scale, pooler.sampling_ratio)
        for maps, selected, scale in zip(levels, rows, pooler.scales, strict=False)
    ]
    return torch.cat(pooled)[torch.cat(rows).argsort()]


def _pasted(grids: Tensor, spans_xyxy: Tensor, images: Tensor) -> Tensor:
    """Paste (B, N, M, M) masks into (B, N, H, W). Bilinear sampling is a product per axis."""
    cells = torch.arange(grids.shape[3]).float() + 0.5

    def weights(axis: int, pixels: int) -> Tensor:
        start, end = spans_xyxy[..., axis : axis + 1], spans_xyxy[..., axis + 2 : axis + 3]
        positions = (torch.arange(pixels).float() + 0.5 - start) / (end - start) * grids.shape[3]
        return (1 - (positions.unsqueeze(3) - cells).abs()).relu()  # (B, N, pixels, M)

    return weights(1, images.shape[2]) @ grids @ weights(0, images.shape[3]).transpose(2, 3)
