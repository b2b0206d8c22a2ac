"""Matching detections to objects as COCO does, and the AP of the result."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detsan.detection.scoring.evaluation import Boxes, ScoredImage
from detsan.detection.targets.objects import BoxFormat, Flags, Floats, Integers, to_xyxy
from detsan.detection.targets.overlaps import iou, overlapping_pairs
from detsan.errors import DetsanError

MATCH_IOU = 0.5
NEAR_IOU = 0.1  # below this, a detection has nothing to do with an object
COCO_IOUS = np.linspace(0.5, 0.95, 10)

_RECALLS = np.linspace(0, 1, 101)
_PAIRS_AT_ONCE = 2**16
_CROWDED_PAIRS = 2**15  # in one image. Up to here, comparing all pairs is faster than a search
# Real objects do not lie in piles, so a detection is near a few of them.
_MAX_NEAR_PAIRS = 2_000_000
_MAX_NEAR_PAIRS_PER_BOX = 100


class TooManyOverlapsError(DetsanError):
    """So many objects lie on top of each other that matching them would take quadratic time."""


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

    def top_left(self, counts: Integers) -> "Rows":
        """The `counts[n]` rows of image n that are nearest to its top left corner.

        It goes by ranks, so it picks the same region in any box format, scale or order of axes.
        """
        orders = (np.lexsort((self.boxes[:, axis], self.image)) for axis in (0, 1))
        order = np.argsort(np.maximum(*map(np.argsort, orders)), kind="stable")
        return self.take(np.sort(order[_places(self.image) < counts[self.image]]))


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
        """The pairs that are near each other, in no order. Raises `TooManyOverlapsError`."""
        box_count = len(self.objects) + len(self.detections)
        limit = _MAX_NEAR_PAIRS + _MAX_NEAR_PAIRS_PER_BOX * box_count
        pieces, count = [], 0
        for detection, near, overlap in _near_pairs(self.detections, self.objects):
            pieces.append((detection.astype(np.int32), near.astype(np.int32), overlap))
            if (count := count + len(overlap)) > limit:
                raise TooManyOverlapsError(
                    f"these predictions cannot be scored: more than {limit:,} pairs of a detection "
                    f"and an object overlap, which is the limit for {box_count:,} boxes. Hundreds "
                    "of objects lie on top of each other, so check the dataset's boxes first"
                )
        return Overlaps(*map(np.concatenate, zip(*pieces, strict=True)))

    @cached_property
    def _candidates(self) -> Overlaps:
        """The pairs that may match, in the order in which pycocotools prefers them.

        That is by score, then objects that count before ignored ones, then by IoU, then the last.
        """
        found = self.overlaps.take(self.overlaps.iou >= MATCH_IOU)
        rank = np.argsort(np.argsort(-self.detections.scores, kind="stable"))
        turn = 2 * rank[found.detection] + self.objects.is_ignored[found.object]
        return found.take(np.lexsort((-found.object, -found.iou, turn)))

    def relabelled(self, labels: Integers) -> "Matching":
        copy = replace(self, detections=replace(self.detections, labels=labels))
        vars(copy).update(overlaps=self.overlaps, _candidates=self._candidates)
        return copy

    def match(self, min_iou: float = MATCH_IOU, any_class: bool = False) -> Integers:
        """Return the row of each detection's object, or -1. `min_iou` is at least MATCH_IOU.

        Any number of detections may match a crowd or, as in VOC, a difficult object.
        """
        near = self._candidates
        allowed = near.iou >= min_iou
        if not any_class:
            allowed &= self.detections.labels[near.detection] == self.objects.labels[near.object]
        matched, is_free = [-1] * len(self.detections), [True] * len(self.objects)
        is_ignored, near = self.objects.is_ignored.tolist(), near.take(allowed)
        for detection, row in zip(near.detection.data, near.object.data, strict=True):
            if is_free[row] and matched[detection] < 0:
                matched[detection], is_free[row] = row, is_ignored[row]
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
        classes, counts = np.unique(wanted, return_counts=True)
        starts, ends = np.searchsorted(labels, classes), np.searchsorted(labels, classes, "right")
        return {
            label: _ap(is_correct[start:end], count)
            for label, count, start, end in zip(classes.tolist(), counts, starts, ends, strict=True)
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


def _near_pairs(detections: Rows, objects: Rows) -> Iterator[tuple[Integers, Integers, Floats]]:
    """Yield the rows and the IoU of the pairs that are near each other, in one or more pieces."""
    images = np.arange(detections.image.max(initial=0) + 2)
    starts, object_starts = (np.searchsorted(side.image, images) for side in (detections, objects))
    is_crowded = np.diff(starts) * np.diff(object_starts) > _CROWDED_PAIRS
    others = np.flatnonzero(~is_crowded[detections.image])
    for rows, near in pairs(detections.image[others], objects.image):
        detection = others[rows]
        overlap = iou(detections.boxes[detection], objects.boxes[near], objects.is_crowd[near])
        is_near = overlap >= NEAR_IOU
        yield detection[is_near], near[is_near], overlap[is_near]
    for image in np.flatnonzero(is_crowded).tolist():
        found, own = (slice(*each[image : image + 2]) for each in (starts, object_starts))
        boxes = detections.boxes[found], objects.boxes[own]
        for rows, near, overlap in overlapping_pairs(*boxes, NEAR_IOU, objects.is_crowd[own]):
            yield rows + found.start, near + own.start, overlap


def _places(groups: Integers) -> Integers:
    """Each row's place within its group, from 0. `groups` is sorted."""
    return np.arange(len(groups)) - np.searchsorted(groups, groups)


def _ap(is_correct: Flags, object_count: int) -> float:
    """COCO's mean precision at 101 recalls, for detections in the order of their scores."""
    found = np.cumsum(is_correct)
    precision = np.maximum.accumulate((found / np.arange(1, len(found) + 1))[::-1])[::-1]
    return float(np.append(precision, 0)[np.searchsorted(found / object_count, _RECALLS)].mean())
