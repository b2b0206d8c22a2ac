"""Searching for the box format and the frame in which predictions fit the ground truth."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import get_args

import numpy as np

from detsan.detection.scoring import frames
from detsan.detection.scoring.evaluation import Evaluation, ScoredImage, spread
from detsan.detection.scoring.frames import Frame
from detsan.detection.scoring.matching import Matching, Rows, pairs
from detsan.detection.targets.objects import BoxFormat, Floats, Integers, to_xyxy
from detsan.detection.targets.overlaps import iou

_FORMATS: tuple[BoxFormat, ...] = get_args(BoxFormat)
_FORMAT_COST = 0.01
_PROBE_IMAGES = 48
_PROBE_PAIRS = 4000
# Of an image with more objects, only one corner is probed. It has fewer objects than detections,
# so that each object's detection is among them.
_CORNER_DETECTIONS = 256
_CORNER_OBJECTS = 32
_MIN_INSIDE_OUT = 0.25  # of the objects, before the ground truth's own format is doubted
_FIT_IOU = 0.2
_FIT_ROUNDS = 3
_OTHER_IMAGES = 4
_MIN_GAIN_OVER_CHANCE = 0.05  # in mean IoU
_MIN_STANDARD_ERRORS = 4  # the best of a thousand readings is often 3 above chance


@dataclass(frozen=True)
class Reading:
    """One way of reading the boxes."""

    objects_format: BoxFormat
    detections_format: BoxFormat
    frame: Frame | None = None

    def corners(self, detections: Rows) -> Floats:
        corners = to_xyxy(detections.boxes, self.detections_format)
        return self.frame.undo(corners, detections.image) if self.frame else corners

    def matching(self, images: Sequence[ScoredImage]) -> Matching:
        objects = Rows.join([image.ground_truth for image in images], self.objects_format)
        detections = Rows.join([image.detections for image in images])
        return Matching(objects, replace(detections, boxes=self.corners(detections)))


class _Probe:
    """A few objects and the most confident detections, on which a reading is tried quickly."""

    def __init__(self, given: Matching, objects_format: BoxFormat) -> None:
        """`given` holds the boxes as they were given."""
        objects = given.objects.take(~given.objects.is_ignored)
        objects = replace(objects, boxes=to_xyxy(objects.boxes, objects_format))
        detections = given.detections.take(
            np.flatnonzero(np.isfinite(given.detections.boxes).all(1))
        )
        images = spread(np.intersect1d(objects.image, detections.image).tolist(), _PROBE_IMAGES)
        counts = np.zeros(max(given.objects.image.max(), detections.image.max(initial=0)) + 1, int)
        counts[images] = np.bincount(objects.image)[images]
        self.all_objects = objects.first(counts)
        detections, is_crowded = detections.by_score(), counts > _CORNER_DETECTIONS
        self.leading = detections.first(counts)
        wide = counts + np.minimum(counts, 3)
        corner = np.where(is_crowded, _CORNER_DETECTIONS, wide)
        self.detections = detections.first(wide).top_left(corner)
        objects = objects.top_left(np.where(is_crowded, _CORNER_OBJECTS, counts))
        wanted = _PROBE_PAIRS // max(len(self.detections), 1)
        self.objects = objects.first(np.minimum(counts, max(wanted, 3)))
        self._images = np.array(images, dtype=int)
        self._pairs = self._pair_with(self.objects.image)

    def fit(self, reading: Reading) -> float:
        """The mean IoU of an object with its nearest detection."""
        corners = reading.corners(self.detections)
        return float(_nearest(self.objects.boxes, corners, *self._pairs).mean())

    def beats_chance(self, reading: Reading, sizes_wh: Floats) -> bool:
        """Whether the detections fit their own images better than they fit other images.

        An untrained model predicts the same boxes everywhere, and some reading of them may fit.
        """
        corners, reach = reading.corners(self.detections), np.zeros_like(sizes_wh)
        np.maximum.at(reach, self.detections.image, corners[:, 2:])
        # In 0..1, since even such boxes grow with their image.
        canvas = np.tile(np.where(np.isnan(sizes_wh), reach, sizes_wh), 2)
        boxes = self.objects.boxes / canvas[self.objects.image]
        corners = corners / canvas[self.detections.image]
        place, count = np.searchsorted(self._images, self.objects.image), len(self._images)
        own, *others = (
            _nearest(boxes, corners, *self._pair_with(self._images[(place + shift) % count]))
            for shift in range(min(count, _OTHER_IMAGES + 1))
        )
        if not others:
            return False
        gains = own - np.mean(others, axis=0)
        error = gains.std() / np.sqrt(len(gains))
        return bool(gains.mean() > max(_MIN_GAIN_OVER_CHANCE, _MIN_STANDARD_ERRORS * error))

    def fit_scale(self, reading: Reading, base: Floats) -> Floats | None:
        """The factors for x and y that, times each image's `base`, bring detections to objects."""
        if not len(self.leading):
            return None
        given = reading.corners(self.detections) * np.tile(base, 2)[self.detections.image]
        leading = reading.corners(self.leading) * np.tile(base, 2)[self.leading.image]
        factor = _mean_point(self.all_objects.boxes) / _mean_point(leading)
        near, detection = self._pairs
        for _ in range(_FIT_ROUNDS):
            overlap = iou(given[detection] * np.tile(factor, 2), self.objects.boxes[near])
            best = np.zeros(len(self.objects))
            np.maximum.at(best, near, overlap)
            if (chosen := (overlap == best[near]) & (overlap > _FIT_IOU)).any():
                ratios = self.objects.boxes[near[chosen], 2:] / given[detection[chosen], 2:]
                factor = np.median(ratios, axis=0)
        return factor if (np.isfinite(factor) & (factor > 0)).all() else None

    def _pair_with(self, images: Integers) -> list[Integers]:
        """The rows of each object and of every detection in the image that is given for it."""
        pieces = pairs(images, self.detections.image)
        return list(map(np.concatenate, zip(*pieces, strict=True)))


def best_reading(evaluation: Evaluation) -> Reading | None:
    """The reading that fits best, unless that is the evaluator's own or fits only by chance."""
    given = Matching.of(evaluation.images, "xyxy")
    own = Reading(evaluation.box_format, evaluation.box_format)
    sizes = [image.size_hw or (np.nan, np.nan) for image in evaluation.images]
    sizes_wh = np.array(sizes, dtype=float)[:, ::-1]
    known = list(frames.known_frames(sizes_wh, evaluation.input_sizes_hw))
    best: tuple[float, Reading, _Probe] | None = None
    for objects_format in _objects_formats(given.objects, evaluation.box_format):
        probe = _Probe(given, objects_format)
        if not len(probe.objects):
            return None
        for reading in _readings(objects_format, known, sizes_wh, probe):
            fit = probe.fit(reading) - _cost(reading, own)
            if best is None or fit > best[0]:
                best = fit, reading, probe
    if best is None or not _cost(best[1], own):
        return None
    return best[1] if best[2].beats_chance(best[1], sizes_wh) else None


def _objects_formats(objects: Rows, given: BoxFormat) -> Sequence[BoxFormat]:
    """Reading both sides as larger boxes flatters any model, so it needs evidence of its own."""
    corners = to_xyxy(objects.boxes, given)
    is_inside_out = (corners[:, 2:] < corners[:, :2]).any(1)
    return _FORMATS[1:] if is_inside_out.mean() >= _MIN_INSIDE_OUT else [given]


def _readings(
    objects_format: BoxFormat, known: list[Frame], sizes_wh: Floats, probe: _Probe
) -> Iterator[Reading]:
    for detections_format in _FORMATS:
        in_frame = partial(Reading, objects_format, detections_format)
        yield from map(in_frame, (None, *known))
        if (factor := probe.fit_scale(in_frame(), np.ones_like(sizes_wh))) is not None:
            yield in_frame(frames.scaled(factor, sizes_wh))
        if (factor := probe.fit_scale(in_frame(), sizes_wh)) is not None:
            yield in_frame(frames.stretched(1 / factor, sizes_wh))


def _cost(reading: Reading, own: Reading) -> float:
    formats = {reading.objects_format, reading.detections_format} - {own.objects_format}
    return _FORMAT_COST * len(formats) + (reading.frame.cost if reading.frame else 0)


def _nearest(objects: Floats, detections: Floats, near: Integers, detection: Integers) -> Floats:
    """The IoU of each object with the nearest detection that it is paired with. Each has one."""
    overlap = iou(detections[detection], objects[near])
    return np.maximum.reduceat(overlap, np.flatnonzero(np.diff(near, prepend=-1)))


def _mean_point(corners: Floats) -> Floats:
    return corners.reshape(-1, 2).mean(0)  # type: ignore[no-any-return]
