"""A traceable version of `Detector.detect` for one image of any size.

A trace does not record Python branches or loops, so sizes and counts are handled only by tensor
operations. The layers are those of the detector.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import MultiScaleRoIAlign, box_iou, nms, roi_align

from detsan.training.models import Detector
from detsan.training.models.rcnn.detector import RCNN
from detsan.training.models.yolo.detector import MIN_SCORE, PAD_VALUE, YOLO
from detsan.training.models.yolo.head import Grid

_MIN_BOX_SIDE_PX = 1e-2  # as in torchvision


class Graph(nn.Module):
    """Takes a (3, H, W) image, and returns one tensor per name in `outputs`."""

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

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        boxes, scores = self._decode(_padded(image, self.network.coarsest_stride, PAD_VALUE))
        class_count = int(scores.shape[1])
        top = _top_k(scores.flatten(), self.config.max_candidates)
        boxes = _clipped(boxes[top // class_count], image)
        labels, scores = top % class_count, scores.flatten()[top]
        valid = _where((scores >= MIN_SCORE) & (_shorter_side(boxes) > 0))
        boxes, labels, scores = boxes[valid], labels[valid], scores[valid]
        kept = _batched_nms(boxes, scores, labels, self.config.nms_iou)[
            : self.config.max_detections
        ]
        winners = boxes[kept]
        if self.config.voting_iou is not None:
            votes = (labels[kept][:, None] == labels) * scores * scores
            winners = _clipped(_voted(winners, boxes, votes, self.config.voting_iou), image)
        return winners, labels[kept], scores[kept]

    def _decode(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        """Return (S, 4) boxes and (S, classes) scores."""
        boxes, scores = [], []
        for maps, scale in zip(self.network(batch), self.network.scales, strict=True):
            raw = _by_position(maps, len(scale.anchors))
            sizes = torch.tensor(scale.anchors, dtype=torch.float32)
            grid = Grid([scale], (0, 0), _cells(maps), torch.tensor([scale.stride * 1.0]), sizes)
            boxes.append(grid.decode(raw).flatten(0, 1))
            scores.append((raw[..., 4:5].sigmoid() * raw[..., 5:].sigmoid()).flatten(0, 1))
        return torch.cat(boxes), torch.cat(scores)


class _RCNNGraph(Graph):
    def __init__(self, detector: RCNN) -> None:
        super().__init__()
        self.network, self.config = detector.network, detector.config
        if self.config.masks:
            self.outputs += ("masks",)

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        normalized = self.network.transform.normalize(image)
        batch = _padded(normalized, self.config.strides[-1], 0.0)
        levels = list(self.network.backbone(batch).values())
        boxes, labels, scores = self._detect(image, levels, self._propose(image, batch, levels))
        if not self.config.masks:
            return boxes, labels, scores
        heads = self.network.roi_heads
        logits = heads.mask_predictor(heads.mask_head(_pool(heads.mask_roi_pool, levels, boxes)))
        rows = torch.arange(labels.shape[0]) * logits.shape[1] + labels + 1
        grids = logits.flatten(0, 1)[rows].sigmoid()
        return boxes, labels, scores, _pasted(grids, boxes + 0.5, image)

    def _propose(self, image: Tensor, batch: Tensor, levels: list[Tensor]) -> Tensor:
        rpn, limit = self.network.rpn, self.config.test_proposals
        parts = []
        each = zip(*rpn.head(levels), rpn.anchor_generator.cell_anchors, strict=True)
        for level, (logits, deltas, shapes) in enumerate(each):
            # As in torchvision. The pooled level's stride is not always twice the one before.
            stride = (_size_wh(batch) / _size_wh(logits)).floor()
            anchors = ((_cells(logits) * stride).repeat(1, 1, 2) + shapes).flatten(0, 1)
            logits, deltas = (_by_position(m, len(shapes)).flatten(0, 1) for m in (logits, deltas))
            best = _top_k(logits[:, 0], limit)
            boxes = rpn.box_coder.decode_single(deltas[best], anchors[best])
            parts.append((_clipped(boxes, image), logits[best][:, 0].sigmoid(), best * 0 + level))
        boxes, scores, groups = map(torch.cat, zip(*parts, strict=True))
        valid = _where(_shorter_side(boxes) >= rpn.min_size)
        boxes, scores, groups = boxes[valid], scores[valid], groups[valid]
        return boxes[_batched_nms(boxes, scores, groups, rpn.nms_thresh)[:limit]]

    def _detect(self, image: Tensor, levels: list[Tensor], regions: Tensor) -> tuple[Tensor, ...]:
        heads = self.network.roi_heads
        pooled = _pool(heads.box_roi_pool, levels, regions)
        logits, deltas = (each[:-1] for each in heads.box_predictor(heads.box_head(pooled)))
        class_count = int(logits.shape[1]) - 1
        # There is one candidate per region and foreground class.
        scores = logits.softmax(-1)[:, 1:].reshape(-1)
        regions = regions.repeat(1, class_count).reshape(-1, 4)
        candidates = heads.box_coder.decode_single(deltas[:, 4:].reshape(-1, 4), regions)
        candidates = _clipped(candidates, image)
        classes = torch.arange(scores.shape[0]) % class_count
        is_big_enough = _shorter_side(candidates) >= _MIN_BOX_SIDE_PX
        valid = _where((scores > heads.score_thresh) & is_big_enough)
        kept = _batched_nms(candidates[valid], scores[valid], classes[valid], heads.nms_thresh)
        kept = valid[kept[: self.config.max_detections]]
        boxes, labels = candidates[kept], classes[kept]
        if self.config.voting_iou is not None:
            votes = (labels[:, None] == classes) * scores
            boxes = _clipped(_voted(boxes, candidates, votes, self.config.voting_iou), image)
        return boxes, labels, scores[kept]


def _padded(image: Tensor, stride: int, value: float) -> Tensor:
    """Make a batch of one image, padded right and below to a multiple of `stride`."""
    below, right = ((stride - side % stride) % stride for side in image.shape[1:])
    return F.pad(image[None], (0, right, 0, below), value=value)


def _size_wh(maps: Tensor) -> Tensor:
    return torch.stack([torch.ones(()) * maps.shape[axis] for axis in (-1, -2)])


def _cells(maps: Tensor) -> Tensor:
    """Return the (H * W, 1, 2) column and row of each cell."""
    positions, width = torch.arange(maps.shape[2] * maps.shape[3]), maps.shape[3]
    return torch.stack([positions % width, positions // width], 1)[:, None].float()


def _by_position(maps: Tensor, anchors: int) -> Tensor:
    """Reshape (1, anchors * F, H, W) to (H * W, anchors, F)."""
    return maps.permute(0, 2, 3, 1).reshape(-1, anchors, int(maps.shape[1]) // anchors)


def _where(flags: Tensor) -> Tensor:
    return flags.nonzero()[:, 0]


def _top_k(scores: Tensor, limit: int) -> Tensor:
    count = torch.minimum(torch.tensor(limit), torch.tensor(1) * scores.shape[0])
    return scores.topk(count).indices  # type: ignore[arg-type]


def _clipped(boxes: Tensor, image: Tensor) -> Tensor:
    return torch.minimum(boxes.relu(), _size_wh(image).repeat(2))


def _shorter_side(boxes: Tensor) -> Tensor:
    return torch.minimum(boxes[:, 2] - boxes[:, 0], boxes[:, 3] - boxes[:, 1])


def _batched_nms(boxes: Tensor, scores: Tensor, groups: Tensor, iou: float) -> Tensor:
    """Return the rows that NMS keeps, best first. Groups are shifted so that they never overlap."""
    gap = torch.cat([boxes[:, 2], torch.zeros(1)]).max() + 1
    kept: Tensor = nms(boxes + groups[:, None].float() * gap, scores, iou)
    return kept


def _voted(winners: Tensor, voters: Tensor, votes: Tensor, iou: float) -> Tensor:
    """Box voting: average the voters near each winner, weighted by the (winners, voters) votes."""
    votes = votes * (box_iou(winners, voters) >= iou)
    return votes @ voters / votes.sum(1, keepdim=True)


def _pool(pooler: MultiScaleRoIAlign, levels: list[Tensor], boxes: Tensor) -> Tensor:
    """Pool to (N + 1, C, M, M). The last RoI is a dummy: an exported head fails on empty input."""
    boxes = torch.cat([boxes, torch.tensor([[0.0, 0.0, 1.0, 1.0]])])
    regions, chosen = torch.cat([boxes[:, :1] * 0, boxes], 1), pooler.map_levels([boxes])
    rows = [_where(chosen == level) for level in range(len(pooler.scales))]
    pooled = [
        roi_align(maps, regions[selected], pooler.output_size, scale, pooler.sampling_ratio)
        for maps, selected, scale in zip(levels, rows, pooler.scales, strict=False)
    ]
    return torch.cat(pooled)[torch.cat(rows).argsort()]


def _pasted(grids: Tensor, spans_xyxy: Tensor, image: Tensor) -> Tensor:
    """Paste (N, M, M) masks into (N, H, W). Bilinear sampling is a matrix product per axis."""
    cells = torch.arange(grids.shape[2]).float() + 0.5

    def weights(axis: int, pixels: int) -> Tensor:
        start, end = spans_xyxy[:, axis : axis + 1], spans_xyxy[:, axis + 2 : axis + 3]
        positions = (torch.arange(pixels).float() + 0.5 - start) / (end - start) * grids.shape[2]
        return (1 - (positions.unsqueeze(2) - cells).abs()).relu()  # (N, pixels, M)

    return weights(1, image.shape[1]) @ grids @ weights(0, image.shape[2]).transpose(1, 2)
