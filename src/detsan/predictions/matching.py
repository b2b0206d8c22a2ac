"""Matching detections to objects as COCO does, and the AP of the result."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detsan.predictions.evaluation import Boxes, ScoredImage
from detsan.targets.objects import BoxFormat, Flags, Floats, Integers, to_xyxy

MATCH_IOU = 0.5
NEAR_IOU = 0.1  # below this, a detection has nothing to do with an object
COCO_IOUS = np.linspace(0.5, 0.95, 10)

_RECALLS = np.linspace(0, 1, 101)
_PAIRS_AT_ONCE = 2**20


@dataclass(frozen=True)
class Rows:
    """The boxes of all images, in the order of the images."""

    boxes: Floats
    labels: Integers
    image: Integers
    scores: Floats
    is_crowd: Flags
    is_ignored: Flags

    @classmethod
    def join(cls, parts: Sequence[Boxes], box_format: BoxFormat = "xyxy") -> "Rows":
        def column(name: str, dtype: type) -> NDArray[Any]:
            values = (getattr(part, name) for part in parts)
            filled = (np.zeros(n) if v is None else v for v, n in zip(values, counts, strict=True))
            return np.concatenate([np.zeros(0), *map(np.ravel, filled)]).astype(dtype)

        counts = [len(part.labels) for part in parts]
        is_crowd = column("is_crowd", bool)
        return cls(
            to_xyxy(column("boxes", float).reshape(-1, 4), box_format),
            column("labels", int),
            np.repeat(np.arange(len(parts)), counts),
            column("scores", float),
            is_crowd,
            is_crowd | column("is_difficult", bool),
        )

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: Integers | Flags) -> "Rows":
        return Rows(*(column[rows] for column in vars(self).values()))

    def by_score(self) -> "Rows":
        """The same rows, with the most confident of each image first."""
        return self.take(np.lexsort((-self.scores, self.image)))

    def best_of_each_class(self, limit: int) -> "Rows":
        """At most `limit` rows of each class in each image."""
        order = np.lexsort((-self.scores, self.labels, self.image))
        is_first = np.diff(self.labels[order], prepend=0) | np.diff(self.image[order], prepend=-1)
        group = np.cumsum(is_first != 0)
        return self.take(np.sort(order[_places(group) < limit]))

    def first(self, counts: Integers) -> "Rows":
        """The first `counts[n]` rows of image n."""
        return self.take(_places(self.image) < counts[self.image])


@dataclass(frozen=True)
class Overlaps:
    """The pairs of a detection and an object that are near each other."""

    detection: Integers
    object: Integers
    iou: Floats

    def take(self, rows: Integers | Flags) -> "Overlaps":
        return Overlaps(self.detection[rows], self.object[rows], self.iou[rows])


@dataclass(frozen=True)
class Matching:
    """Objects and detections, both as corners."""

    objects: Rows
    detections: Rows

    @classmethod
    def of(cls, images: Sequence[ScoredImage], box_format: BoxFormat) -> "Matching":
        objects = Rows.join([image.ground_truth for image in images], box_format)
        return cls(objects, Rows.join([image.detections for image in images], box_format))

    @cached_property
    def overlaps(self) -> Overlaps:
        """In the order in which to match: by score, with objects that count before ignored ones."""
        parts = []
        for detection, near in pairs(self.detections.image, self.objects.image):
            boxes = self.detections.boxes[detection], self.objects.boxes[near]
            overlap = iou(*boxes, self.objects.is_crowd[near])
            parts.append([column[overlap >= NEAR_IOU] for column in (detection, near, overlap)])
        found = Overlaps(*map(np.concatenate, zip(*parts, strict=True)))
        keys = -found.iou, self.objects.is_ignored[found.object], found.detection
        return found.take(np.lexsort((*keys, -self.detections.scores[found.detection])))

    def relabelled(self, labels: Integers) -> "Matching":
        copy = replace(self, detections=replace(self.detections, labels=labels))
        vars(copy)["overlaps"] = self.overlaps
        return copy

    def match(self, min_iou: float = MATCH_IOU, any_class: bool = False) -> Integers:
        """For each detection, the row of its object, or -1."""
        near = self.overlaps
        allowed = near.iou >= min_iou
        if not any_class:
            allowed &= self.detections.labels[near.detection] == self.objects.labels[near.object]
        matched, is_free = [-1] * len(self.detections), [True] * len(self.objects)
        is_crowd, near = self.objects.is_crowd.tolist(), near.take(allowed)
        for detection, row in zip(near.detection.tolist(), near.object.tolist(), strict=True):
            if is_free[row] and matched[detection] < 0:
                matched[detection], is_free[row] = row, is_crowd[row]
        return np.array(matched, dtype=int)

    def is_correct(self, matched: Integers) -> Flags:
        """For each detection, whether it has found an object that counts."""
        return np.append(~self.objects.is_ignored, False)[matched]

    def ap_by_class(self, min_iou: float = MATCH_IOU, any_class: bool = False) -> dict[int, float]:
        """Classes with no objects are left out. With `any_class`, all count as class 0."""
        matched, weight = self.match(min_iou, any_class), int(not any_class)
        is_correct, labels = self.is_correct(matched), self.detections.labels * weight
        order = np.lexsort((-self.detections.scores, labels))
        order = order[(is_correct | (matched < 0))[order]]
        is_correct, labels = is_correct[order], labels[order]
        wanted = self.objects.labels[~self.objects.is_ignored] * weight
        return {
            int(label): _ap(is_correct[slice(*np.searchsorted(labels, [label, label + 1]))], count)
            for label, count in zip(*np.unique(wanted, return_counts=True), strict=True)
        }

    def ap50(self, any_class: bool = False) -> float:
        by_class = self.ap_by_class(any_class=any_class)
        return sum(by_class.values()) / max(len(by_class), 1)


def pairs(first: Integers, second: Integers) -> Iterator[tuple[Integers, Integers]]:
    """The rows of all pairs with the same image, in one or more pieces. `second` is sorted."""
    starts = np.searchsorted(second, first)
    counts = np.searchsorted(second, first, side="right") - starts
    piece = np.cumsum(counts) // _PAIRS_AT_ONCE
    for rows in np.split(np.arange(len(first)), np.flatnonzero(np.diff(piece)) + 1):
        own = counts[rows]
        within = np.arange(own.sum()) - np.repeat(np.cumsum(own) - own, own)
        yield np.repeat(rows, own), np.repeat(starts[rows], own) + within


def iou(detections: Floats, objects: Floats, is_crowd: Flags | bool = False) -> Floats:
    """Row by row. It is 0 for a box that is empty, inside out or not finite."""
    (x1, y1, x2, y2), (u1, v1, u2, v2) = detections.T, objects.T
    with np.errstate(all="ignore"):
        width = np.minimum(x2, u2) - np.maximum(x1, u1)
        height = np.minimum(y2, v2) - np.maximum(y1, v1)
        shared, own = width * height, (x2 - x1) * (y2 - y1)
        whole = np.where(is_crowd, own, own + (u2 - u1) * (v2 - v1) - shared)
        return np.where((width > 0) & (height > 0) & (whole > 0), shared / whole, 0)


def _places(groups: Integers) -> Integers:
    """Each row's place within its group, from 0. `groups` is sorted."""
    return np.arange(len(groups)) - np.searchsorted(groups, groups)


def _ap(is_correct: Flags, object_count: int) -> float:
    """COCO's mean precision at 101 recalls, for detections in the order of their scores."""
    found = np.cumsum(is_correct)
    precision = np.maximum.accumulate((found / np.arange(1, len(found) + 1))[::-1])[::-1]
    return float(np.append(precision, 0)[np.searchsorted(found / object_count, _RECALLS)].mean())
