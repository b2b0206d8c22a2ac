"""How the decoded boxes are wrong. A cause is proven by scoring them again without it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import permutations
from typing import Literal

import numpy as np

from detsan.detection.arrays import Floats
from detsan.detection.box_changes import describe_shift, describe_size, grown, read_again
from detsan.detection.boxes import (
    BOX_FORMATS,
    FORMAT_NAMES,
    box_centers,
    box_sizes,
    from_xyxy,
    iou,
    to_xyxy,
)
from detsan.detection.scoring import Evaluation
from detsan.detection.scoring.geometry import best_reading
from detsan.sanitizer.ideal.records import Validation
from detsan.sanitizer.ideal.scoring import MIN_IOU, MOST, Frame, Scored, file_size

_FIXED_AP, _FIXED_AP_IF_CLIPPED, _NO_AP = 0.8, 0.5, 0.1
_MIN_GAIN = 0.15  # in AP50 times the median IoU
_CLEAR_FACTOR = 1.3  # a script may give its boxes a smaller margin on purpose
_CENTERED = 0.25  # of an object's size
_SAME_PX = 1.0

_Change = Callable[[Floats], Floats]


@dataclass(frozen=True)
class Cause:
    text: str
    help: str
    # What else may explain it: a later conversion of the "format", another order of "axes" in the
    # targets, or a "frame" or a "padding" that we do not know.
    kind: Literal["format", "axes", "frame", "padding", ""] = ""
    is_symptom: bool = False


_Changes = Iterator[tuple[Cause, _Change]]

_SIZES = (
    "Decode the width and the height by the exact inverse of the loss's targets: the same "
    "anchors, and the same exp, square or sigmoid."
)
_SAME_FORMAT = "Use one box format in the targets, the loss and the decoder."
_STRIDES = "Check the stride and the image size that the decoder multiplies by."
_GRID = "Build the decoder's grid as the loss does: the same order of x and y, and the same offset."


def find_cause(scored: Scored, validations: Sequence[Validation]) -> Cause | None:
    """Return what is wrong with all the boxes, if one change or one description shows it."""
    # Wrong boxes cannot show their frame, and a factor would make up for the wrong one.
    sizes = dict.fromkeys([(1.0, 1.0), *filter(None, map(file_size, validations))])
    frames = dict.fromkeys([scored.frame, Frame(), *(Frame(size_wh=size) for size in sizes)])
    layouts = [scored, *(replace(each, truths=scored.truths) for each in scored.other_layouts)]
    tried = [
        (each.moved([change(found.boxes) for found in each.detections]), cause)
        for changes in (_exact_changes, _fitted_changes)
        for layout in (layouts if changes is _exact_changes else layouts[:1])
        for each in map(layout.in_frame, frames)
        for cause, change in changes(each, validations)
    ]
    # The first is the plainest, so it wins among equals.
    fixed, cause = max(tried, key=lambda each: round(each[0].quality, 1), default=(scored, None))
    # A decoder may clip its wrong boxes to the image, and no change brings those back.
    is_ruined = cause and not cause.kind and scored.ap50 < _NO_AP
    needed = _FIXED_AP_IF_CLIPPED if is_ruined else _FIXED_AP
    if fixed.ap50 >= needed and fixed.quality >= scored.quality + _MIN_GAIN:
        return cause
    if scored.ap50 >= _FIXED_AP:  # the boxes are only loose
        return None
    if scored.median_iou < MIN_IOU and (cause := _wrong_sizes(*scored.pairs())):
        return cause
    places = (_wrong_places(layout.in_frame(frame)) for layout in layouts for frame in frames)
    return next(filter(None, places), None)


def _exact_changes(scored: Scored, validations: Sequence[Validation]) -> _Changes:
    swap = "Use one order of coordinates in the targets, the loss and the decoder."
    yield Cause("the boxes have x and y swapped", swap, "axes"), lambda b: b[:, [1, 0, 3, 2]]
    yield Cause("the boxes' centers have x and y swapped", _GRID), _reordered(1, 0, 2, 3)
    yield Cause("the boxes have width and height swapped", _SIZES), _reordered(0, 1, 3, 2)
    yield from _other_formats()
    for given, read in permutations(BOX_FORMATS[1:]):
        text = f"the loss learns {FORMAT_NAMES[given]}, and the decoder reads {FORMAT_NAMES[read]}"
        yield Cause(text, _SAME_FORMAT), partial(read_again, written=given, read=read)
    for size in filter(None, map(file_size, validations)):
        yield _swapped_size(size, scored)


def _fitted_changes(scored: Scored, _: Sequence[Validation]) -> _Changes:
    objects, nearest = scored.pairs()
    if not len(objects):
        return
    shift = np.median(box_centers(nearest) - box_centers(objects), axis=0)
    may_be_padding = scored.frame != Frame() or np.abs(shift).min() < _SAME_PX
    text = f"the boxes lie {describe_shift(shift)}"
    yield Cause(text, _GRID, "padding" if may_be_padding else ""), lambda b: b - np.tile(shift, 2)
    ratio = np.median(box_sizes(nearest) / box_sizes(objects), axis=0)
    if (ratio > 0).all() and np.maximum(ratio, 1 / ratio).max() >= _CLEAR_FACTOR:
        text = f"the boxes are in the right places, but come out {describe_size(ratio)}"
        yield Cause(text, _SIZES), partial(grown, factor_xy=1 / ratio)
    reading = best_reading(Evaluation(scored.images, "xyxy", ""))
    if reading and reading.frame and not reading.frame.swaps_axes:
        scale, box_format = reading.frame.scale[0], reading.detections_format
        text = f"the boxes come out {describe_size(1 / scale)}"
        text += f", and as {FORMAT_NAMES[box_format]}" * (box_format != "xyxy")
        yield Cause(text, _STRIDES, "frame"), lambda b: to_xyxy(b, box_format) * np.tile(scale, 2)


def _other_formats() -> _Changes:
    for name in BOX_FORMATS[1:]:
        convert = f'Convert them once: box_convert(boxes, "{name}", "xyxy").'
        text = f"the boxes come out as {FORMAT_NAMES[name]}"
        yield Cause(text, convert, "format"), partial(to_xyxy, box_format=name)
        text = f"the loss learns corners, and the decoder reads them as {FORMAT_NAMES[name]}"
        yield Cause(text, _SAME_FORMAT), partial(from_xyxy, box_format=name)


def _swapped_size(size_wh: tuple[float, float], scored: Scored) -> tuple[Cause, _Change]:
    text = "the boxes are scaled to the image's height in x, and to its width in y"
    order = (
        "Check the order of that size: tensors have (height, width), and Pillow (width, height)."
    )
    truth = scored.truths[0]
    factors = np.tile(truth.size_wh / size_wh[::-1], 2) / scored.frame.scale(truth)
    return Cause(text, order), lambda boxes: boxes * factors


def _reordered(*columns: int) -> _Change:
    """Return the change that puts cx, cy, w and h in another order."""
    return lambda boxes: to_xyxy(from_xyxy(boxes, "cxcywh")[:, columns], "cxcywh")


def _wrong_sizes(objects: Floats, nearest: Floats) -> Cause | None:
    """Describe boxes that have their objects' centers, and sizes that no one factor puts right."""
    offsets = np.abs(box_centers(nearest) - box_centers(objects)) / box_sizes(objects)
    is_centered = (offsets <= _CENTERED).all(1)
    if not len(objects) or is_centered.mean() < MOST:
        return None
    ratios = box_sizes(nearest[is_centered]) / box_sizes(objects[is_centered])
    low, high = np.percentile(ratios, (10, 90))
    if low > 1 / _CLEAR_FACTOR and high < _CLEAR_FACTOR:
        return None
    return Cause(
        f"the boxes are in the right places, but their sides are {low:.2g} to {high:.2g} times as "
        "long as they should be",
        _SIZES,
    )


def _wrong_places(scored: Scored) -> Cause | None:
    """Describe boxes that have their objects' sizes, and places that no one shift puts right."""
    objects, alike = scored.pairs(by=box_sizes)
    has_size = (np.abs(box_sizes(alike) - box_sizes(objects)) <= _SAME_PX).all(1)
    objects, alike = objects[has_size], alike[has_size]
    is_off = iou(objects, alike) < MIN_IOU
    if has_size.sum() < scored.objects / 2 or is_off.mean() < MOST:
        return None
    wanted, centers = box_centers(objects), box_centers(alike)
    distances = np.linalg.norm(centers - wanted, axis=1)
    low, high = np.percentile(distances, (10, 90))
    text = f"lie {low:.0f} to {high:.0f} px from their objects"
    if np.median(np.linalg.norm(centers[:, ::-1] - wanted, axis=1)) < np.median(distances) / 3:
        text = "their centers have x and y swapped"
    return Cause(f"the boxes have the right sizes, but {text}", _GRID)
