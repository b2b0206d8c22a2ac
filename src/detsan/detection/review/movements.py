"""Searching for one change to the labels' boxes that brings them onto the detections."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from detsan.detection.arrays import Floats, Integers
from detsan.detection.box_changes import (
    describe_factor,
    describe_shift,
    describe_size,
    grown,
    read_again,
)
from detsan.detection.boxes import FORMAT_NAMES, BoxFormat, box_centers, box_sizes, iou
from detsan.detection.review.evidence import Evidence, best_of, pick
from detsan.detection.scoring import spread
from detsan.detection.scoring.matching import MATCH_IOU, same_image_pairs

_MAX_IMAGES, _DETECTIONS_PER_IMAGE, _MAX_PAIRS = 96, 6, 30_000
_PEAKS, _ROUNDS = 3, 2
_SHIFT_BIN, _FACTOR_BIN = 0.25, 0.06  # of a usual box's side, and of a factor's logarithm
_PLAINER_BY = 0.02  # in mean IoU: of two changes that fit alike, the earlier one is taken

_Apply = Callable[[Floats, Floats], Floats]  # takes xyxy boxes, and their images' width and height


@dataclass(frozen=True)
class Movement:
    state: str  # completes "the boxes ..."
    apply: _Apply
    help: str


@dataclass(frozen=True)
class _Pairs:
    """Labels and detections that share an image and a class."""

    labels: Floats
    detections: Floats
    sizes_wh: Floats
    detection: Integers  # from 0, with no gaps

    def best(self, movement: Movement) -> tuple[Integers, Floats]:
        """Return for each detection its pair with the nearest moved label, and their IoU."""
        overlap = iou(movement.apply(self.labels, self.sizes_wh), self.detections)
        rows = best_of(self.detection, overlap, self.detection.max() + 1)
        return rows, pick(overlap, rows)


def best_movement(evidence: Evidence, images: Integers) -> Movement | None:
    """Find the change that fits these images best. The caller tests whether it fits well."""
    objects, found = evidence.objects, evidence.detections.by_score()
    counts = np.zeros(len(evidence.sizes_wh), int)
    counts[spread(images.tolist(), _MAX_IMAGES)] = _DETECTIONS_PER_IMAGE
    found, objects = found.first(counts), objects.take(~objects.is_ignored)
    detection, row = map(
        np.concatenate, zip(*same_image_pairs(found.image, objects.image), strict=True)
    )
    same = np.flatnonzero(found.labels[detection] == objects.labels[row])[:_MAX_PAIRS]
    if not len(same):
        return None
    detection, row = detection[same], row[same]
    pairs = _Pairs(
        objects.boxes[row],
        found.boxes[detection],
        evidence.sizes_wh[objects.image[row]],
        np.unique(detection, return_inverse=True)[1],
    )
    best, highest = None, 0.0
    for movement in _candidates(pairs):
        if (fit := float(pairs.best(movement)[1].mean())) > highest + _PLAINER_BY:
            best, highest = movement, fit
    return best


def _candidates(pairs: _Pairs) -> Iterator[Movement]:
    yield from _FIXED
    given, found = box_centers(pairs.labels), box_centers(pairs.detections)
    side = float(np.median(box_sizes(pairs.detections)))
    factors = np.log(found / given)
    if pairs.sizes_wh.max() > 1:  # otherwise the boxes are from 0 to 1
        yield from _fitted(pairs, found - given, _SHIFT_BIN * side, _shifted)
    relative_bin = _SHIFT_BIN * side / float(np.median(pairs.sizes_wh))
    yield from _fitted(pairs, (found - given) / pairs.sizes_wh, relative_bin, _shifted_by_share)
    yield from _fitted(pairs, factors, _FACTOR_BIN, _scaled)
    yield from _fitted(pairs, factors - np.log(pairs.sizes_wh), _FACTOR_BIN, _of_resized_image)
    growth = np.log(box_sizes(pairs.detections) / box_sizes(pairs.labels))
    growth[(abs(found - given) > box_sizes(pairs.detections) / 4).any(1)] = np.nan
    yield from _fitted(pairs, growth, 2 * _FACTOR_BIN, _grown)


def _fitted(
    pairs: _Pairs, votes: Floats, step: float, movement_of: Callable[[Floats], Movement]
) -> Iterator[Movement]:
    """Yield the best movement of one family. Each pair votes for its own (x, y) parameters."""
    rows = np.flatnonzero(np.isfinite(votes).all(1))
    _, bins = np.unique(np.rint(votes[rows] / step), axis=0, return_inverse=True)
    bins = bins.ravel()
    totals = np.bincount(bins, 1 / np.bincount(pairs.detection)[pairs.detection[rows]])
    movements = []
    for peak in np.argsort(-totals)[:_PEAKS]:
        movement = movement_of(np.median(votes[rows[bins == peak]], axis=0))
        for _ in range(_ROUNDS):
            best, overlap = pairs.best(movement)
            if len(agreeing := np.intersect1d(best[overlap >= MATCH_IOU], rows)):
                movement = movement_of(np.median(votes[agreeing], axis=0))
        movements.append(movement)
    yield from sorted(movements, key=lambda each: -pairs.best(each)[1].mean())[:1]


def _shifted(shift_xy: Floats) -> Movement:
    state = f"lie {describe_shift(-shift_xy)}"
    return Movement(state, lambda boxes, _: boxes + np.tile(shift_xy, 2), _CROPPED)


def _shifted_by_share(share_xy: Floats) -> Movement:
    state = f"lie {describe_shift(-100 * share_xy, '% of the image')}"
    return Movement(state, lambda boxes, size: boxes + np.tile(share_xy * size, 2), _CROPPED)


def _scaled(log_xy: Floats) -> Movement:
    state = f"lie on their objects only when multiplied by {describe_factor(np.exp(log_xy))}"
    return Movement(state, lambda boxes, _: boxes * np.tile(np.exp(log_xy), 2), _RESIZED)


def _of_resized_image(log_xy: Floats) -> Movement:
    width, height = size_wh = np.exp(-log_xy)
    return Movement(
        f"are those of an image of about {width:.0f} x {height:.0f}",
        lambda boxes, sizes_wh: boxes * np.tile(sizes_wh / size_wh, 2),
        _RESIZED,
    )


def _grown(log_xy: Floats) -> Movement:
    return Movement(
        f"are {describe_size(np.exp(-log_xy))}",
        lambda boxes, _: grown(boxes, np.exp(log_xy)),
        "Check whether these images were labeled by other rules, or with a margin.",
    )


def _mirrored(axes: list[int], boxes: Floats, sizes_wh: Floats) -> Floats:
    result = boxes.copy()
    for axis in axes:
        result[:, [axis, axis + 2]] = sizes_wh[:, [axis]] - boxes[:, [axis + 2, axis]]
    return result


def _transposed(axes: list[int], boxes: Floats, sizes_wh: Floats) -> Floats:
    """Exchange x and y. Mirroring one axis after that makes it a quarter turn."""
    return _mirrored(axes, boxes[:, [1, 0, 3, 2]], sizes_wh)


def _misread(written: BoxFormat, read: BoxFormat) -> Movement:
    return Movement(
        f"are {FORMAT_NAMES[written]}, but they are read as {FORMAT_NAMES[read]}",
        lambda boxes, _: read_again(boxes, written, read),
        "Convert these boxes to the format of the others.",
    )


_CROPPED = "Check whether these images were cropped or padded after they were labeled."
_RESIZED = "Check whether these images were resized after they were labeled."
_TURNED = "Check whether these images were flipped or turned after they were labeled."
_FIXED = (
    Movement("are mirrored left to right", partial(_mirrored, [0]), _TURNED),
    Movement("are mirrored top to bottom", partial(_mirrored, [1]), _TURNED),
    Movement("are turned by 180 degrees", partial(_mirrored, [0, 1]), _TURNED),
    Movement("are turned by 90 degrees to the left", partial(_transposed, [0]), _TURNED),
    Movement("are turned by 90 degrees to the right", partial(_transposed, [1]), _TURNED),
    Movement(
        "have x and y exchanged", partial(_transposed, []), "Write x before y in these boxes."
    ),
    _misread("xyxy", "xywh"),
    _misread("cxcywh", "xywh"),
    _misread("xywh", "cxcywh"),
)
