"""Cutting an image into overlapping tiles, and merging their detections across the seams."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_iou

from detsan.training.models import Detections

_SAME_OBJECT_IOU = 0.5
# Two tiles place an object's centre a little differently, and one of them must keep it.
_CORE_SLACK = 1 / 8  # of the overlap
_EDGE_MARGIN = 1 / 100  # of the tile: a box that comes this near a seam may be cut by it


@dataclass(frozen=True)
class Tile:
    window_xyxy: tuple[int, int, int, int]
    core_xyxy: tuple[float, float, float, float]  # the part that it sees better than its neighbours


def cut_into_tiles(size_hw: Sequence[int], side: int, overlap: int) -> list[Tile]:
    """Cover an image with evenly spaced tiles of one size, which overlap by at least `overlap`."""
    rows, columns = (_spans(length, side, overlap) for length in size_hw)
    return [
        Tile((left, top, right, bottom), (core_left, core_top, core_right, core_bottom))
        for (top, bottom, core_top, core_bottom), (left, right, core_left, core_right) in product(
            rows, columns
        )
    ]


def merge(tiles: Sequence[Tile], found: Sequence[Detections]) -> Detections:
    """Return each object once. `found` has each tile's detections, in the image's pixels.

    An object that is smaller than the overlap lies whole in the tile whose core holds its centre.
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
    centres, core = detections.boxes_xyxy.view(-1, 2, 2).mean(1), torch.tensor(tile.core_xyxy)
    return ((centres >= core[:2]) & (centres <= core[2:])).all(1)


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
