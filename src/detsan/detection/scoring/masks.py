"""Matching by masks. Only this module of the package needs pycocotools."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from pycocotools import mask as rle

from detsan.detection.arrays import Flags, Floats, Integers
from detsan.detection.boxes import overlapping_pairs, to_xyxy
from detsan.detection.scoring.evaluation import BoxRows, Instances, ScoredImage
from detsan.detection.scoring.matching import NEAR_IOU, Matching, NearPairs

_CROWDED_PAIRS = 2**18  # in one image. Up to here, comparing all pairs is faster than a search
_ANY_OVERLAP = 1e-6  # two thin masks may match although their boxes hardly overlap

_Masks = list[Mapping[str, Any]]


def by_masks(matching: Matching, images: Sequence[ScoredImage]) -> Matching:
    """Return the matching of `images` with the IoU of masks in place of that of boxes."""
    return replace(matching, near_pairs=partial(_near_masks, images))


def _near_masks(images: Sequence[ScoredImage], detections: BoxRows, objects: BoxRows) -> NearPairs:
    positions = np.arange(len(images) + 1)
    spans = (pairwise(side.image.searchsorted(positions)) for side in (detections, objects))
    for image, (start, end), (first, last) in zip(images, *spans, strict=True):
        if start < end and first < last:
            predicted = _masks(image.detections, detections.index[start:end])
            true = _masks(image.ground_truth, objects.index[first:last])
            for rows, near, overlap in _compare(predicted, true, objects.is_crowd[first:last]):
                yield rows + start, near + first, overlap


def _compare(predicted: _Masks, true: _Masks, is_crowd: Flags) -> NearPairs:
    """Compare one image's masks. In a crowded one, only those whose boxes overlap."""

    def near_among(rows: Integers, columns: Integers) -> tuple[Integers, Integers, Floats]:
        sides = [predicted[n] for n in rows], [true[n] for n in columns]
        overlap = rle.iou(*sides, is_crowd[columns].tolist())
        row, column = np.nonzero(overlap >= NEAR_IOU)
        return rows[row], columns[column], overlap[row, column]

    if len(predicted) * len(true) <= _CROWDED_PAIRS:
        yield near_among(np.arange(len(predicted)), np.arange(len(true)))
        return
    boxes = [to_xyxy(np.array([*map(rle.toBbox, side)]), "xywh") for side in (predicted, true)]
    for rows, columns, _ in overlapping_pairs(boxes[0], boxes[1], _ANY_OVERLAP, is_crowd):
        if len(rows):  # no object is in two pieces, so no pair comes twice
            yield near_among(np.unique(rows), np.unique(columns))


def _masks(side: Instances, rows: Integers) -> _Masks:
    assert side.masks is not None
    return [side.masks[row] for row in rows.tolist()]
