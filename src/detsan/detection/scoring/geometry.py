"""Searching for the box format and the frame in which predictions fit the ground truth."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from detsan.detection.arrays import Floats, Integers
from detsan.detection.box_changes import describe_factor
from detsan.detection.boxes import BOX_FORMATS, BoxFormat, box_centers, iou, to_xyxy
from detsan.detection.scoring.evaluation import BoxRows, Evaluation, ScoredImage, spread
from detsan.detection.scoring.matching import Matching, same_image_pairs

_USUAL_SIDES = (*range(128, 1537, 32), 300, 500, 600, 1000, 1333)
_STRIDE = 32
_MAX_SEEN = 8
_TO_ORIGINAL = "Map the boxes back to the original image before scoring them: "

_FORMAT_COST = 0.01
_PROBE_IMAGES = 48
_PROBE_PAIRS = 4000
# Of an image with more objects, only one corner is probed. It has fewer objects than detections,
# so that each object's detection is among them.
_CORNER_DETECTIONS = 256
_CORNER_OBJECTS = 32
_MIN_INVERTED = 0.25  # of the objects, before the ground truth's format is doubted
_FIT_IOU = 0.2
_FIT_ROUNDS = 3
_OTHER_IMAGES = 4
_MIN_GAIN_OVER_CHANCE = 0.05  # in mean IoU
_MIN_STANDARD_ERRORS = 4  # the best of a thousand readings is often 3 above chance


@dataclass(frozen=True)
class Frame:
    """A coordinate frame. Boxes go back to the ground truth's as `(corners - padding) * scale`."""

    state: str  # completes "the boxes ..."
    undone: str  # completes "after ..."
    help: str
    scale: Floats  # (images, 2), for x and y. NaN where it needs a size that is not known
    padding: Floats | None = None
    swaps_axes: bool = False
    cost: float = 0.01  # in mean IoU: of two frames that fit alike, the plainer one wins

    def undo(self, corners: Floats, image: Integers) -> Floats:
        points = corners.reshape(-1, 2, 2)
        points = points[..., ::-1] if self.swaps_axes else points
        points = points if self.padding is None else points - self.padding[image, None]
        return (points * self.scale[image, None]).reshape(-1, 4)


def _known_frames(sizes_wh: Floats, seen_hw: Sequence[tuple[int, int]]) -> Iterator[Frame]:
    """Yield the frames that follow from the sizes of the images, and of the model's inputs."""
    ones = np.ones_like(sizes_wh)
    swap = "Reorder them as boxes[:, [1, 0, 3, 2]] before scoring them."
    yield Frame("have y before x", "swapping x and y", swap, ones, swaps_axes=True)
    if np.isnan(sizes_wh).all():
        return
    to_pixels = "Multiply x by each image's width, and y by its height."
    yield Frame("are in 0..1, not in pixels", "scaling them", to_pixels, sizes_wh)
    yield Frame(
        "have y before x, and are in 0..1, not in pixels",
        "swapping x and y and scaling them",
        f"Reorder them as boxes[:, [1, 0, 3, 2]]. {to_pixels}",
        sizes_wh,
        swaps_axes=True,
        cost=0.02,
    )
    to_relative = "Divide x by each image's width, and y by its height."
    yield Frame("are in pixels, not in 0..1", "scaling them", to_relative, 1 / sizes_wh)
    yield Frame(
        "are scaled with the image's width and height swapped",
        "swapping them back",
        "Check the order of the size that the boxes are scaled to: tensors have (height, width), "
        "and Pillow has (width, height).",
        sizes_wh / sizes_wh[:, ::-1],
    )
    yield from _relative_to_letterbox(sizes_wh)
    for height, width in list(dict.fromkeys(seen_hw))[:_MAX_SEEN]:
        yield from _resized(sizes_wh, width, height, cost=0.01)
    for side in _USUAL_SIDES:
        yield from _resized(sizes_wh, side, side, cost=0.02)


def _scaled(factor_xy: Floats, sizes_wh: Floats) -> Frame:
    """Return the frame in which all boxes are too small by these factors."""
    return Frame(
        "are at another scale than the ground truth",
        f"multiplying them by {describe_factor(factor_xy)}",
        "Put the predictions and the ground truth in the same frame before scoring them. One of "
        "them is probably in the pixels of a resized image, or in 0..1.",
        np.ones_like(sizes_wh) * factor_xy,
        cost=0.05,  # a fitted factor also makes up for the model's own bias
    )


def _stretched(size_wh: Any, sizes_wh: Floats, cost: float = 0.06) -> Frame:
    width, height = size_wh
    return Frame(
        f"are in the pixels of an image resized to {width:.0f} x {height:.0f}",
        "scaling them back",
        f"{_TO_ORIGINAL}multiply x by width / {width:.0f}, and y by height / {height:.0f}.",
        sizes_wh / size_wh,
        cost=cost,
    )


def _relative_to_letterbox(sizes_wh: Floats) -> Iterator[Frame]:
    """Yield frames in 0..1 of a padded square, perhaps multiplied by the image's size."""
    side = sizes_wh.max(1, keepdims=True).repeat(2, 1)
    for padding in ((side - sizes_wh) / 2, 0):
        for scale in (side, side / sizes_wh):
            yield Frame(
                "are relative to the padded square that the model saw, not to the image",
                "undoing the padding",
                f"{_TO_ORIGINAL}scale them by the longer side, and subtract the padding.",
                scale,
                padding / scale,
                cost=0.015,
            )


def _resized(sizes_wh: Floats, width: int, height: int, cost: float) -> Iterator[Frame]:
    yield _stretched((width, height), sizes_wh, cost)
    cost += 0.002  # where all images have one shape, several of these are the same
    fit = (sizes_wh / (width, height)).max(1, keepdims=True).repeat(2, 1)
    divide = "divide them by the factor by which the image was resized."
    state = f"are in the pixels of an image resized to fit {width} x {height}"
    yield Frame(state, "scaling them back", _TO_ORIGINAL + divide, fit, cost=cost)
    spare = ((width, height) - sizes_wh / fit).round()
    for padding, to in ((spare, ""), (spare % _STRIDE, f", padded to a multiple of {_STRIDE}")):
        yield Frame(
            f"are in the pixels of a {width} x {height} letterbox{to}",
            "undoing the letterbox",
            f"{_TO_ORIGINAL}subtract the padding, and then {divide}",
            fit,
            padding / 2,
            cost=cost + 0.002,
        )
    yield Frame(
        "still include the padding of a letterbox",
        "subtracting it",
        f"{_TO_ORIGINAL}subtract the padding before you {divide}",
        np.ones_like(fit),
        spare * fit / 2,
        cost=cost + 0.004,
    )
    shorter = min(width, height)
    yield Frame(
        f"are in the pixels of an image resized to a shorter side of {shorter}",
        "scaling them back",
        _TO_ORIGINAL + divide,
        sizes_wh.min(1, keepdims=True).repeat(2, 1) / shorter,
        cost=cost + 0.002,
    )


@dataclass(frozen=True)
class BoxReading:
    """One way of reading the boxes."""

    objects_format: BoxFormat
    detections_format: BoxFormat
    frame: Frame | None = None

    def corners(self, detections: BoxRows) -> Floats:
        corners = to_xyxy(detections.boxes, self.detections_format)
        return self.frame.undo(corners, detections.image) if self.frame else corners

    def matching(self, images: Sequence[ScoredImage]) -> Matching:
        objects = BoxRows.join([image.ground_truth for image in images], self.objects_format)
        detections = BoxRows.join([image.detections for image in images])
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

    def fit(self, reading: BoxReading) -> float:
        """Return the mean IoU of an object with its nearest detection."""
        corners = reading.corners(self.detections)
        return float(_nearest(self.objects.boxes, corners, *self._pairs).mean())

    def beats_chance(self, reading: BoxReading, sizes_wh: Floats) -> bool:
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
        same_image, *others = (
            _nearest(boxes, corners, *self._pair_with(self._images[(place + shift) % count]))
            for shift in range(min(count, _OTHER_IMAGES + 1))
        )
        if not others:
            return False
        gains = same_image - np.mean(others, axis=0)
        error = gains.std() / np.sqrt(len(gains))
        return bool(gains.mean() > max(_MIN_GAIN_OVER_CHANCE, _MIN_STANDARD_ERRORS * error))

    def fit_scale(self, reading: BoxReading, base: Floats) -> Floats | None:
        """Fit x and y factors that, times each image's `base`, bring detections to objects."""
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
        """Pair the row of each object with every detection in the image that is given for it."""
        pieces = same_image_pairs(images, self.detections.image)
        return list(map(np.concatenate, zip(*pieces, strict=True)))


def best_reading(evaluation: Evaluation) -> BoxReading | None:
    """Find the reading that fits best, unless it is the evaluator's or fits only by chance."""
    given = Matching.of(evaluation.images, "xyxy")
    expected = BoxReading(evaluation.box_format, evaluation.box_format)
    sizes = [image.size_hw or (np.nan, np.nan) for image in evaluation.images]
    sizes_wh = np.array(sizes, dtype=float)[:, ::-1]
    known = list(_known_frames(sizes_wh, evaluation.input_sizes_hw))
    best: tuple[float, BoxReading, _Probe] | None = None
    for objects_format in _objects_formats(given.objects, evaluation.box_format):
        probe = _Probe(given, objects_format)
        if not len(probe.objects):
            return None
        for reading in _readings(objects_format, known, sizes_wh, probe):
            fit = probe.fit(reading) - _cost(reading, expected)
            if best is None or fit > best[0]:
                best = fit, reading, probe
    if best is None or not _cost(best[1], expected):
        return None
    return best[1] if best[2].beats_chance(best[1], sizes_wh) else None


def _objects_formats(objects: BoxRows, given: BoxFormat) -> Sequence[BoxFormat]:
    """Return the formats to try for the ground truth: other ones only if its boxes are inverted.

    Enlarging both sets of boxes raises IoU for any model, so a better fit is no evidence.
    """
    corners = to_xyxy(objects.boxes, given)
    is_inverted = (corners[:, 2:] < corners[:, :2]).any(1)
    return BOX_FORMATS[1:] if is_inverted.mean() >= _MIN_INVERTED else [given]


def _readings(
    objects_format: BoxFormat, known: list[Frame], sizes_wh: Floats, probe: _Probe
) -> Iterator[BoxReading]:
    for detections_format in BOX_FORMATS:
        in_frame = partial(BoxReading, objects_format, detections_format)
        yield from map(in_frame, (None, *known))
        if (factor := probe.fit_scale(in_frame(), np.ones_like(sizes_wh))) is not None:
            yield in_frame(_scaled(factor, sizes_wh))
        if (factor := probe.fit_scale(in_frame(), sizes_wh)) is not None:
            yield in_frame(_stretched(1 / factor, sizes_wh))


def _cost(reading: BoxReading, expected: BoxReading) -> float:
    formats = {reading.objects_format, reading.detections_format} - {expected.objects_format}
    return _FORMAT_COST * len(formats) + (reading.frame.cost if reading.frame else 0)


def _nearest(objects: Floats, detections: Floats, near: Integers, detection: Integers) -> Floats:
    """Return the IoU of each object with the nearest of its paired detections. Each has one."""
    overlap = iou(detections[detection], objects[near])
    return np.maximum.reduceat(overlap, np.flatnonzero(np.diff(near, prepend=-1)))


def _mean_point(corners: Floats) -> Floats:
    return np.asarray(box_centers(corners).mean(0))
