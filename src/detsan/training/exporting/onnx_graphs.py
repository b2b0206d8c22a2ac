"""`Detector.detect` for one image, written so that a trace of it holds for every image.

A trace keeps no Python branch or loop, so nothing here depends on a size or a count except through
tensor operations. The layers are the detector's own.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import MultiScaleRoIAlign, box_iou, nms, roi_align

from detsan.models import Detector
from detsan.models.rcnn.detector import RCNN
from detsan.models.yolo.detector import GREY, MAX_CANDIDATES, MIN_SCORE, YOLO
from detsan.models.yolo.grid import Grid

_THINNEST_DETECTION_PX = 1e-2  # torchvision's


class Graph(nn.Module):
    """Takes a (3, H, W) image, and gives a tensor for each of `outputs`."""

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
        boxes, scores = self._slots(_padded(image, self.network.coarsest_stride, GREY))
        class_count = int(scores.shape[1])
        places = _highest(scores.flatten(), MAX_CANDIDATES)
        boxes = _clipped(boxes[places // class_count], image)
        labels, scores = places % class_count, scores.flatten()[places]
        likely = _where((scores >= MIN_SCORE) & (_thinner_side(boxes) > 0))
        boxes, labels, scores = boxes[likely], labels[likely], scores[likely]
        kept = _suppress(boxes, scores, labels, self.config.nms_iou)[: self.config.max_detections]
        winners = boxes[kept]
        if self.config.voting_iou is not None:
            votes = (labels[kept][:, None] == labels) * scores * scores
            winners = _clipped(_voted(winners, boxes, votes, self.config.voting_iou), image)
        return winners, labels[kept], scores[kept]

    def _slots(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        """(S, 4) boxes and (S, classes) scores."""
        boxes, scores = [], []
        for maps, scale in zip(self.network(batch), self.network.scales, strict=True):
            raw = _by_place(maps, len(scale.anchors))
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
        rpn, most = self.network.rpn, self.config.test_proposals
        parts = []
        each = zip(*rpn.head(levels), rpn.anchor_generator.cell_anchors, strict=True)
        for level, (logits, deltas, shapes) in enumerate(each):
            # As torchvision has it, which at the pooled level is not always twice the last stride.
            stride = (_size_wh(batch) / _size_wh(logits)).floor()
            anchors = ((_cells(logits) * stride).repeat(1, 1, 2) + shapes).flatten(0, 1)
            logits, deltas = (_by_place(m, len(shapes)).flatten(0, 1) for m in (logits, deltas))
            best = _highest(logits[:, 0], most)
            boxes = rpn.box_coder.decode_single(deltas[best], anchors[best])
            parts.append((_clipped(boxes, image), logits[best][:, 0].sigmoid(), best * 0 + level))
        boxes, scores, groups = map(torch.cat, zip(*parts, strict=True))
        sound = _where(_thinner_side(boxes) >= rpn.min_size)
        boxes, scores, groups = boxes[sound], scores[sound], groups[sound]
        return boxes[_suppress(boxes, scores, groups, rpn.nms_thresh)[:most]]

    def _detect(self, image: Tensor, levels: list[Tensor], regions: Tensor) -> tuple[Tensor, ...]:
        heads = self.network.roi_heads
        pooled = _pool(heads.box_roi_pool, levels, regions)
        logits, deltas = (each[:-1] for each in heads.box_predictor(heads.box_head(pooled)))
        class_count = int(logits.shape[1]) - 1
        # The candidates are each region as each class but the background.
        chances = logits.softmax(-1)[:, 1:].reshape(-1)
        regions = regions.repeat(1, class_count).reshape(-1, 4)
        candidates = heads.box_coder.decode_single(deltas[:, 4:].reshape(-1, 4), regions)
        candidates = _clipped(candidates, image)
        classes = torch.arange(chances.shape[0]) % class_count
        is_sound = _thinner_side(candidates) >= _THINNEST_DETECTION_PX
        likely = _where((chances > heads.score_thresh) & is_sound)
        kept = _suppress(candidates[likely], chances[likely], classes[likely], heads.nms_thresh)
        kept = likely[kept[: self.config.max_detections]]
        boxes, labels = candidates[kept], classes[kept]
        if self.config.voting_iou is not None:
            votes = (labels[:, None] == classes) * chances
            boxes = _clipped(_voted(boxes, candidates, votes, self.config.voting_iou), image)
        return boxes, labels, chances[kept]


def _padded(image: Tensor, stride: int, value: float) -> Tensor:
    """A batch of one, grown at its far edges to a multiple of `stride`."""
    below, right = ((stride - side % stride) % stride for side in image.shape[1:])
    return F.pad(image[None], (0, right, 0, below), value=value)


def _size_wh(maps: Tensor) -> Tensor:
    return torch.stack([torch.ones(()) * maps.shape[axis] for axis in (-1, -2)])


def _cells(maps: Tensor) -> Tensor:
    """(H * W, 1, 2) columns and rows."""
    places, width = torch.arange(maps.shape[2] * maps.shape[3]), maps.shape[3]
    return torch.stack([places % width, places // width], 1)[:, None].float()


def _by_place(maps: Tensor, anchors: int) -> Tensor:
    """(1, anchors * F, H, W) as (H * W, anchors, F)."""
    return maps.permute(0, 2, 3, 1).reshape(-1, anchors, int(maps.shape[1]) // anchors)


def _where(flags: Tensor) -> Tensor:
    return flags.nonzero()[:, 0]


def _highest(scores: Tensor, most: int) -> Tensor:
    count = torch.minimum(torch.tensor(most), torch.tensor(1) * scores.shape[0])
    return scores.topk(count).indices  # type: ignore[arg-type]


def _clipped(boxes: Tensor, image: Tensor) -> Tensor:
    return torch.minimum(boxes.relu(), _size_wh(image).repeat(2))


def _thinner_side(boxes: Tensor) -> Tensor:
    return torch.minimum(boxes[:, 2] - boxes[:, 0], boxes[:, 3] - boxes[:, 1])


def _suppress(boxes: Tensor, scores: Tensor, groups: Tensor, iou: float) -> Tensor:
    """The rows that NMS keeps, best first. Groups are moved apart, so that they never overlap."""
    gap = torch.cat([boxes[:, 2], torch.zeros(1)]).max() + 1
    kept: Tensor = nms(boxes + groups[:, None].float() * gap, scores, iou)
    return kept


def _voted(winners: Tensor, voters: Tensor, votes: Tensor, iou: float) -> Tensor:
    """Each winner as the mean of the voters near it, weighted by the (winners, voters) votes."""
    votes = votes * (box_iou(winners, voters) >= iou)
    return votes @ voters / votes.sum(1, keepdim=True)


def _pool(pooler: MultiScaleRoIAlign, levels: list[Tensor], boxes: Tensor) -> Tensor:
    """(N + 1, C, M, M). A spare region comes last, since an exported head cannot run on none."""
    boxes = torch.cat([boxes, torch.tensor([[0.0, 0.0, 1.0, 1.0]])])
    regions, chosen = torch.cat([boxes[:, :1] * 0, boxes], 1), pooler.map_levels([boxes])
    rows = [_where(chosen == level) for level in range(len(pooler.scales))]
    pooled = [
        roi_align(maps, regions[own], pooler.output_size, scale, pooler.sampling_ratio)
        for maps, own, scale in zip(levels, rows, pooler.scales, strict=False)
    ]
    return torch.cat(pooled)[torch.cat(rows).argsort()]


def _pasted(grids: Tensor, spans_xyxy: Tensor, image: Tensor) -> Tensor:
    """(N, H, W) from (N, M, M). Bilinear sampling is one matrix product along each axis."""
    cells = torch.arange(grids.shape[2]).float() + 0.5

    def weights(axis: int, pixels: int) -> Tensor:
        start, end = spans_xyxy[:, axis : axis + 1], spans_xyxy[:, axis + 2 : axis + 3]
        places = (torch.arange(pixels).float() + 0.5 - start) / (end - start) * grids.shape[2]
        return (1 - (places.unsqueeze(2) - cells).abs()).relu()  # (N, pixels, M)

    return weights(1, image.shape[1]) @ grids @ weights(0, image.shape[2]).transpose(1, 2)
