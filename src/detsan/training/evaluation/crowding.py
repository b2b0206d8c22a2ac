"""Comparing only the records that lie near each other, so that a crowded image stays cheap."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from pycocotools import mask as rle

from detsan.detection.scoring.matching import MATCH_IOU
from detsan.detection.targets.objects import Floats, to_xyxy
from detsan.detection.targets.overlaps import overlapping_pairs
from detsan.training.evaluation.records import Record, is_crowd

_MAX_PAIRS = 2**18  # up to here, comparing all pairs is faster than a search
_RECORDS_PER_PART = 200
_ANY_OVERLAP = 1e-6


def is_crowded(ground_truth: Sequence[Record], detections: Sequence[Record]) -> bool:
    return len(ground_truth) * len(detections) > _MAX_PAIRS


def possible_matches(
    ground_truth: Sequence[Record], detections: Sequence[Record], iou_type: str = "bbox"
) -> Iterator[tuple[int, int, float]]:
    """Yield the index of an object, that of a detection, and their IoU, if it is 0.5 or more."""
    if not (ground_truth and detections):
        return
    key = "bbox" if iou_type == "bbox" else "segmentation"
    objects, found = ([record[key] for record in side] for side in (ground_truth, detections))
    crowds = [is_crowd(record) for record in ground_truth]
    if not is_crowded(ground_truth, detections):
        ious = rle.iou(found, objects, crowds).T
        yield from ((m, n, ious[m, n]) for m, n in np.argwhere(ious >= MATCH_IOU).tolist())
        return
    # Two thin masks may match although their boxes hardly overlap.
    least = MATCH_IOU - _ANY_OVERLAP if key == "bbox" else _ANY_OVERLAP
    near: dict[int, list[int]] = defaultdict(list)
    for columns, rows, _ in overlapping_pairs(
        _boxes(found), _boxes(objects), least, np.array(crowds)
    ):
        for row, column in zip(rows.tolist(), columns.tolist(), strict=True):
            near[row].append(column)
    for row, indices in near.items():
        ious = rle.iou([found[n] for n in indices], [objects[row]], [crowds[row]])[:, 0].tolist()
        yield from ((row, n, iou) for n, iou in zip(indices, ious, strict=True) if iou >= MATCH_IOU)


def independent_parts(
    ground_truth: Sequence[Record], detections: Sequence[Record], iou_type: str
) -> list[tuple[list[Record], list[Record]]]:
    """Divide an image's records into small parts that COCO matches as it would match the whole.

    A crowd takes any number of detections, so it is repeated in each part that needs it.
    """
    offset = len(ground_truth)  # of the detections, among all records
    leaders = list(range(offset + len(detections)))
    crowd_pairs = []
    for row, column, _ in possible_matches(ground_truth, detections, iou_type):
        if is_crowd(ground_truth[row]):
            crowd_pairs.append((row, offset + column))
        else:
            leaders[_leader(leaders, row)] = _leader(leaders, offset + column)
    groups = np.array([_leader(leaders, n) for n in range(len(leaders))])
    part_of = (np.bincount(groups).cumsum() // _RECORDS_PER_PART)[groups].tolist()
    members: dict[int, set[int]] = defaultdict(set)
    for record, neighbor in [*((n, n) for n in range(len(leaders))), *crowd_pairs]:
        members[part_of[neighbor]].add(record)
    return [
        (
            [ground_truth[n] for n in indices if n < offset],
            [detections[n - offset] for n in indices if n >= offset],
        )
        for indices in map(sorted, members.values())
    ]


def _leader(leaders: list[int], n: int) -> int:
    """Find the root of a union-find tree, and shorten the way to it."""
    while leaders[n] != n:
        leaders[n] = leaders[leaders[n]]
        n = leaders[n]
    return n


def _boxes(shapes: list[Record] | list[list[float]]) -> Floats:
    is_masks = isinstance(shapes[0], dict)
    return to_xyxy(np.array([*map(rle.toBbox, shapes)] if is_masks else shapes, float), "xywh")
