"""Detecting objects in an image of any size: whole, or in overlapping tiles that are merged.

Validation and prediction share this, so that they agree.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_iou

from detsan.datasets.pixels import Pixels
from detsan.training.checkpoints import build_detector
from detsan.training.data.transforms import resized_input
from detsan.training.models import Detections, Detector
from detsan.training.models.inference import optimize_for_inference
from detsan.training.settings import ImageSize, RunSettings, Tiling

_SAME_OBJECT_IOU = 0.5
# Two tiles place an object's center a little differently, and one of them must keep it.
_CORE_SLACK = 1 / 8  # of the overlap
_EDGE_MARGIN = 1 / 100  # of the tile: a box that comes this near a seam may be cut by it

_CONFIDENT = 0.5
_MAX_SHRINKING = 1.4  # more than the largest image of the run's dataset was shrunk
_MAX_ZOOM_AT_SAME_LIMITS = 1.1
_LOOKS_USUAL_SIZE, _LOOKS_USUAL_COUNT = 0.75, 0.25  # as shares of the training images' medians


@dataclass(frozen=True)
class Tile:
    window_xyxy: tuple[int, int, int, int]
    core_xyxy: tuple[float, float, float, float]  # the part that it sees better than its neighbors


def cut_into_tiles(size_hw: Sequence[int], side: int, overlap: int) -> list[Tile]:
    """Cover an image with evenly spaced tiles of one size, which overlap by at least `overlap`."""
    rows, columns = (_spans(length, side, overlap) for length in size_hw)
    return [
        Tile((left, top, right, bottom), (core_left, core_top, core_right, core_bottom))
        for (top, bottom, core_top, core_bottom), (left, right, core_left, core_right) in product(
            rows, columns
        )
    ]


def _merge(tiles: Sequence[Tile], found: Sequence[Detections]) -> Detections:
    """Return each object once. `found` has each tile's detections, in the image's pixels.

    An object that is smaller than the overlap lies whole in the tile whose core holds its center.
    A larger one is joined from its pieces.
    """
    kept = [each[_is_in_core(each, tile)] for tile, each in zip(tiles, found, strict=True)]
    everything = Detections.concatenate(kept)
    tile_of = np.repeat(np.arange(len(tiles)), [len(each) for each in kept]).tolist()
    is_kept = torch.ones(len(everything), dtype=torch.bool)
    for rows in _groups(_links(tiles, kept), tile_of):
        best, *others = sorted(rows, key=lambda row: -float(everything.scores[row]))
        is_kept[others] = False
        if _touches_seam(everything.boxes_xyxy[best], tiles[tile_of[best]]):
            everything.join_into(best, others)
    merged = everything[is_kept]
    return merged[merged.scores.argsort(descending=True, stable=True)]


def _spans(length: int, side: int, overlap: int) -> list[tuple[int, int, float, float]]:
    """Along one axis, return where each tile and its core start and end."""
    side = min(side, length)
    count = 1 if side == length else math.ceil((length - overlap) / (side - overlap))
    starts = np.linspace(0, length - side, count).round().astype(int).tolist()
    seams = [-math.inf, *((one + side + other) / 2 for one, other in pairwise(starts)), math.inf]
    slack = _CORE_SLACK * overlap
    return [
        (start, start + side, before - slack, after + slack)
        for start, (before, after) in zip(starts, pairwise(seams), strict=True)
    ]


def _is_in_core(detections: Detections, tile: Tile) -> Tensor:
    centers, core = detections.boxes_xyxy.view(-1, 2, 2).mean(1), torch.tensor(tile.core_xyxy)
    return ((centers >= core[:2]) & (centers <= core[2:])).all(1)


def _touches_seam(box_xyxy: Tensor, tile: Tile) -> bool:
    window = torch.tensor(tile.window_xyxy)
    is_near = (box_xyxy - window).abs() <= _EDGE_MARGIN * (window[2:] - window[:2]).max()
    return bool((is_near & torch.tensor(tile.core_xyxy).isfinite()).any())


def _links(tiles: Sequence[Tile], found: Sequence[Detections]) -> Iterator[tuple[float, int, int]]:
    """Yield pairs of rows that look the same where both of their tiles see them, with a weight."""
    windows = torch.tensor([tile.window_xyxy for tile in tiles], dtype=torch.float32)
    first_rows = np.cumsum([0, *map(len, found)]).tolist()
    for a, one in enumerate(found):
        starts = windows[a, :2].maximum(windows[:a, :2])
        ends = windows[a, 2:].minimum(windows[:a, 2:])
        for b in (starts < ends).all(1).nonzero()[:, 0].tolist():
            other, shared = found[b], (starts[b].repeat(2), ends[b].repeat(2))
            ious = box_iou(one.boxes_xyxy.clamp(*shared), other.boxes_xyxy.clamp(*shared))
            is_same = (ious >= _SAME_OBJECT_IOU) & (one.labels[:, None] == other.labels)
            for m, n in is_same.nonzero().tolist():
                weight = float(ious[m, n] * one.scores[m] * other.scores[n])
                yield weight, first_rows[a] + m, first_rows[b] + n


def _groups(links: Iterator[tuple[float, int, int]], tile_of: list[int]) -> set[frozenset[int]]:
    """Group the linked rows, strongest first. What one tile saw as two objects stays apart."""
    group_of: dict[int, frozenset[int]] = {}
    for _, *pair in sorted(links, reverse=True):
        one, other = (group_of.get(row, frozenset([row])) for row in pair)
        if len({tile_of[row] for row in one | other}) == len(one) + len(other):
            group_of |= dict.fromkeys(one | other, one | other)
    return set(group_of.values())


class Found(NamedTuple):
    detections: Detections  # on the CPU, in the image's own pixels
    tiles: int  # 1 if the image was seen whole
    is_capped: bool  # the detector's limit cut off confident detections


class ImageDetector:
    """Shows an image to a detector, whole or in tiles, so that objects have their usual size."""

    def __init__(
        self,
        settings: RunSettings,
        image_size: int | None = None,
        tile: int | None = None,
        before_tile: Callable[[], None] = lambda: None,
    ) -> None:
        """`image_size` and `tile` are the user's options. A `tile` of 0 means whole images."""
        self._settings, self._before_tile = settings, before_tile
        self.size = ImageSize(image_size, image_size) if image_size else settings.image_size
        if tile is None and settings.options.tile == 0:
            tile = 0
        self._always_tiles = bool(tile or settings.tiling)
        self.tiling = None if tile == 0 else self._choose_tiling(image_size, tile)
        # An input that is larger than in training has room for more objects.
        self.config = settings.detector
        if (zoom := self._largest_zoom()) > _MAX_ZOOM_AT_SAME_LIMITS:
            self.config = self.config.with_room_for(round(self.config.max_detections * zoom**2))

    def load(self, checkpoint: dict[str, Any]) -> Detector:
        """Build the detector on the CPU, for inference only, with limits that suit these inputs."""
        detector = build_detector(checkpoint, self.config, len(self._settings.categories))
        return optimize_for_inference(detector)

    def is_plain(self, size_hw: Sequence[int]) -> bool:
        """Return whether an image of this size is just resized, as a training sample would be."""
        is_as_trained = self.size == self._settings.image_size and not self._settings.tiling
        may_tile = self.tiling and (self._always_tiles or self.is_unusually_large(size_hw))
        return is_as_trained and not may_tile

    def is_unusually_large(self, size_hw: Sequence[int]) -> bool:
        """Return whether resizing would shrink it far more than any image of the run's dataset."""
        usual = self._settings.usual_image
        if usual is None or self._always_tiles:
            return False
        lowest_scale = min(usual.lowest_scale, self.size.scale(*usual.size_hw))
        return self.size.scale(*size_hw) * _MAX_SHRINKING < lowest_scale

    def __call__(self, detector: Detector, pixels: Pixels) -> Found:
        """Detect objects in (H, W, 3) bytes. The detector must be in eval mode."""
        size_hw = pixels.shape[:2]
        if self.tiling and self._always_tiles:
            return self._in_tiles(detector, pixels, self.tiling)
        scale = self.size.scale(*size_hw)
        whole = self._whole(detector, pixels, scale)
        if self.tiling and self.is_unusually_large(size_hw) and not self._looks_usual(whole, scale):
            return self._in_tiles(detector, pixels, self.tiling)
        return whole

    def _largest_zoom(self) -> float:
        trained = self._settings.image_size
        tile = self.tiling.side * self.tiling.scale if self.tiling else 0
        return max(tile / trained.shorter, self.size.longer / trained.longer)

    def _choose_tiling(self, image_size: int | None, tile: int | None) -> Tiling | None:
        trained, usual = self._settings.tiling, self._settings.usual_image
        if trained is None and usual:
            scale = self._settings.image_size.scale(*usual.size_hw)
            side = round(self._settings.image_size.shorter / scale)
            trained = Tiling.around(usual.large_object_side, side, scale)
        if tile and (image_size or trained is None):  # each tile is resized as an image would be
            overlap = min(trained.overlap, tile // 2) if trained else tile // 4
            return Tiling(tile, overlap, self.size.scale(tile, tile))
        if trained is None:
            return None
        side = tile or (round(image_size / trained.scale) if image_size else trained.side)
        return Tiling(side, min(trained.overlap, side // 2), trained.scale)

    def _looks_usual(self, whole: Found, scale: float) -> bool:
        """Tell a sharper picture of a usual scene from a wider view, whose objects would vanish.

        Only in the first does the whole image show enough objects of their usual size.
        """
        usual = self._settings.usual_image
        assert usual is not None
        boxes = whole.detections.boxes_xyxy[whole.detections.scores >= _CONFIDENT]
        if len(boxes) < max(1, _LOOKS_USUAL_COUNT * usual.objects):
            return False
        side = float((boxes[:, 2:] - boxes[:, :2]).prod(1).sqrt().median()) * scale
        usual_side = usual.object_side * self.size.scale(*usual.size_hw)
        return side >= _LOOKS_USUAL_SIZE * usual_side

    def _whole(self, detector: Detector, pixels: Pixels, scale: float) -> Found:
        image = resized_input(pixels, scale).to(next(detector.parameters()).device)
        (detections,) = detector.detect([image])
        detections = detections.resized(image.shape[1:], pixels.shape[:2]).cpu()
        confident = int((detections.scores >= _CONFIDENT).sum())
        return Found(detections, 1, confident >= self.config.max_detections)

    def _in_tiles(self, detector: Detector, pixels: Pixels, tiling: Tiling) -> Found:
        tiles = cut_into_tiles(pixels.shape[:2], tiling.side, tiling.overlap)
        parts, is_capped = [], False
        for tile in tiles:
            self._before_tile()
            left, top, right, bottom = tile.window_xyxy
            found = self._whole(detector, pixels[top:bottom, left:right], tiling.scale)
            parts.append(found.detections.moved(torch.tensor([left, top])))
            is_capped |= found.is_capped
        return Found(_merge(tiles, parts), len(tiles), is_capped)
