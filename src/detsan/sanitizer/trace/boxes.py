"""Whether a dataset's boxes lie on their objects, and if not, what went wrong.

Only what is explained, or far off beside samples that fit, is a fault. A script may jitter its
boxes, add its own, or use units that we do not know.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from detsan.detection.arrays import Floats
from detsan.detection.boxes import box_sizes, iou
from detsan.sanitizer.trace.carrying import (
    FLIPS,
    READINGS,
    UNIT_SQUARE,
    Carried,
    Placed,
    Reading,
    is_flipped,
    is_rotated,
)
from detsan.sanitizer.trace.geometry import project_boxes

MIN_SAMPLES = 3
COMMON = 0.2  # of the samples, for a fault

_NEARLY_ALL = 0.9
_MIN_MEDIAN_IOU = 0.6
_FAR_OFF_IOU = 0.3
_EXACT_PX = 1.0
_SAME_SCALE = 0.012


@dataclass(frozen=True)
class Cause:
    text: str
    help: str = ""
    transform: str = ""  # the kind of the user's transform that it is about
    may_be_fixed: bool = False  # scripts do this on purpose, and scale or shift the boxes later
    may_be_other_file: bool = False  # another version of the annotations would look the same


@dataclass(frozen=True)
class Fault:
    cause: Cause
    samples: list[Placed]  # that it explains
    total: int
    reading: Reading
    detail: str = ""  # about the first of them


@dataclass(frozen=True)
class Agreement:
    """How a dataset's targets fit their objects, in the reading under which they fit best."""

    reading: Reading
    samples: int
    share: float
    median_iou: float
    is_in_file_pixels: bool = False

    @property
    def holds(self) -> bool:
        is_close = self.share >= _NEARLY_ALL and self.median_iou >= _MIN_MEDIAN_IOU
        return is_close and self.samples >= MIN_SAMPLES


_Mistakes = Iterable[tuple[Cause, Carried]]

_FLIPPED = Cause(
    "the image was flipped, and its boxes were not",
    "Flip the boxes with the image: x1, x2 = width - x2, width - x1.",
    "flip",
)
_ONLY_BOXES = Cause(
    "the boxes were flipped, and their image was not", transform="flip", may_be_other_file=True
)
_RESIZED = Cause(
    "the image was resized, and its boxes are still in the file's pixels",
    "Scale the boxes with the image.",
    "resize",
    may_be_fixed=True,
)
_SHIFTED = Cause(
    "the image was padded or cropped, and its boxes were not shifted",
    "Add the padding to the boxes, or subtract the corner of the crop.",
    "resize",
    may_be_fixed=True,
)
_ROTATED = Cause("the image was rotated, and its boxes were not")
_CROPPED = Cause(
    "the image was cropped or padded, and its boxes were only scaled", may_be_fixed=True
)
_SCALED = Cause(
    "the boxes are scaled by another factor than their image",
    "Scale x by the new width over the old one, and y by the new height over the old one.",
    "resize",
    may_be_other_file=True,
)
_ADDED = Cause(
    "x1, y1, x2, y2 were converted as if they were x, y, w, h",
    "Remove the conversion: these boxes are corners already.",
    may_be_other_file=True,
)
_OF_ANOTHER = Cause(
    "the boxes are those of another image",
    "Pair images and labels by name, not by the order of two lists. Delete any cache of labels.",
    may_be_other_file=True,
)
_FLIPPED_WRONGLY = Cause(
    "the image was flipped, and its boxes were moved to another place",
    "Check which box format the flip is written for.",
    "flip",
)
_UNEXPLAINED = Cause("they lie where the annotation file has no object", may_be_other_file=True)


def common_fault(
    explained: dict[Cause, list[Placed]], judged: int, reading: Reading
) -> Fault | None:
    """Return the cause that explains the most samples, if they are enough."""
    cause = max(explained, key=lambda each: len(explained[each]), default=None)
    if cause is None or len(explained[cause]) < max(MIN_SAMPLES, COMMON * judged):
        return None
    return Fault(cause, explained[cause], judged, reading)


def agreement(samples: Sequence[Placed], may_be_in_file_pixels: bool) -> Agreement:
    """Compare the targets with their objects in each reading, and return the best.

    Among equals, the view's own pixels win, and then the first reading.
    """
    attempts = [(samples, reading, False) for reading in READINGS]
    if may_be_in_file_pixels:
        in_file = [_in_file_pixels(each) for each in samples if len(each.sources) == 1]
        attempts += [(in_file, reading, True) for reading in READINGS if not reading.is_unpadded]
    most = sum(bool(len(s.objects.whole) and len(s.all_targets(READINGS[0]))) for s in samples)
    best, best_count = Agreement(READINGS[0], 0, 0.0, 0.0), -1.0
    for attempt in attempts:
        result = _agreement(*attempt)
        if (count := round(result.share * result.samples, 1)) > best_count:
            best, best_count = result, count
        if count >= most:
            break
    return best


def _agreement(samples: Sequence[Placed], reading: Reading, is_in_file_pixels: bool) -> Agreement:
    judged = _judged(samples, reading)
    if not judged:
        return Agreement(reading, 0, 0.0, 0.0, is_in_file_pixels)
    fits = np.concatenate([each.objects.fit(targets).any(1) for each, targets in judged])
    overlaps = np.concatenate([each.objects.overlaps(targets).max(1) for each, targets in judged])
    share, median_iou = float(fits.mean()), float(np.median(overlaps))
    return Agreement(reading, len(judged), share, median_iou, is_in_file_pixels)


def _judged(samples: Sequence[Placed], reading: Reading) -> list[tuple[Placed, Floats]]:
    """Return the samples that have objects and targets to compare, each with those targets."""
    pairs = [(each, each.targets(reading)) for each in samples if len(each.objects.whole)]
    return [(sample, targets) for sample, targets in pairs if len(targets)]


def _in_file_pixels(sample: Placed) -> Placed:
    """Return the sample as an evaluator takes it, in the file's own frame."""
    (source,) = sample.sources
    view = replace(sample.view, size_hw=source.image.size_hw)
    sources = [replace(source, matrix=np.eye(3))]
    return replace(sample, sources=sources, view=view, to_view=np.eye(3), is_cut=False)


def find_fault(samples: Sequence[Placed]) -> Fault | None:
    """Return what explains the most samples whose targets are off, if that is common."""
    mistakes = cache(lambda sample: list(_mistakes(sample)))  # they are the same in each reading
    faults = [fault for reading in READINGS for fault in _faults(samples, reading, mistakes)]
    best = max(faults, key=lambda each: each[0], default=None)
    return best[1] if best else None


def _faults(
    samples: Sequence[Placed], reading: Reading, mistakes: Callable[[Placed], _Mistakes]
) -> Iterator[tuple[tuple[int, bool], Fault]]:
    """Yield each common cause in this reading, with the number of samples that it accounts for."""
    judged = _judged(samples, reading)
    off = [(sample, targets) for sample, targets in judged if not _all_fit(targets, sample.objects)]
    fitting = len(judged) - len(off)
    explained: dict[Cause, list[tuple[Placed, str]]] = defaultdict(list)
    for sample, targets in off:
        causes = {cause: "" for cause, objects in mistakes(sample) if _all_fit(targets, objects)}
        causes.update(_other_causes(sample, targets, reading, fitting >= MIN_SAMPLES))
        for cause, detail in causes.items():
            explained[cause].append((sample, detail))
    for cause, found in explained.items():
        if len(found) >= max(MIN_SAMPLES, COMMON * len(judged), len(off) / 2):
            is_exact = cause not in (_FLIPPED_WRONGLY, _UNEXPLAINED)
            shown = [sample for sample, _ in found]
            if cause is _FLIPPED_WRONGLY and len(found) < len(explained[_UNEXPLAINED]):
                continue
            fault = Fault(cause, shown, len(judged), reading, found[0][1])
            yield (fitting + len(found) * is_exact, is_exact), fault


def _other_causes(
    sample: Placed, targets: Floats, reading: Reading, is_reading_known: bool
) -> Iterator[tuple[Cause, str]]:
    """Yield what else may have put a sample's targets off, the most specific first."""
    # In another format, valid corners would look like this too.
    if reading.convention.format == "xyxy":
        added = sample.objects.whole + np.pad(sample.objects.whole[:, :2], ((0, 0), (2, 0)))
        is_loose = np.zeros(len(added), bool)
        if _all_fit(targets, Carried(added, added.clip(0, sample.size), is_loose)):
            yield _ADDED, ""
    if (factors := _scale_of(targets, sample.objects)) is not None:
        are_swapped = abs(factors.prod() - 1) < 2 * _SAME_SCALE
        is_uniform = abs(factors[0] / factors[1] - 1) < 2 * _SAME_SCALE
        if is_uniform and not all(source.image.is_size_known for source in sample.sources):
            return
        if is_reading_known or are_swapped or _is_one_axis_off(factors):
            yield _SCALED, _describe_scale(factors)
    if len(sample.sources) == 1 and (file := _other_image(sample, targets)):
        yield _OF_ANOTHER, f"It has the boxes of {file}."
    is_visible = box_sizes(sample.objects.visible).min(1) > 0
    overlaps = sample.objects.overlaps(targets)
    # With no object left over, the script has added targets of its own.
    is_far_off = (
        np.median(overlaps.max(1)) < _FAR_OFF_IOU
        and (overlaps.max(0)[is_visible] < _FAR_OFF_IOU).any()
    )
    if is_reading_known and is_far_off and len(sample.all_targets(reading)) <= len(is_visible):
        if any(is_flipped(source.matrix) for source in sample.sources):
            yield _FLIPPED_WRONGLY, ""
        yield _UNEXPLAINED, ""


def _mistakes(sample: Placed) -> _Mistakes:
    """Yield where the boxes would be after each common mistake."""
    matrices = [source.matrix for source in sample.sources]
    for axis, flip in enumerate(FLIPS):
        is_mirrored = np.mean([matrix[axis, axis] < 0 for matrix in matrices]) > 0.5
        cause = _FLIPPED if is_mirrored else _ONLY_BOXES
        yield cause, replace(sample, to_view=sample.to_view @ flip).objects
        yield cause, sample.carry([matrix @ flip for matrix in matrices])  # before a crop
    yield _ROTATED, replace(sample, to_view=sample.to_view @ FLIPS[0] @ FLIPS[1]).objects
    if len(matrices) > 1:
        return
    matrix, image = matrices[0], sample.sources[0].image
    if is_rotated(matrix):
        yield _ROTATED, sample.carry([np.eye(3)], is_cut=False)
        return
    scale = np.diag([*np.abs(np.diag(matrix)[:2]), 1])
    unscaled = np.diag([*np.divide(image.size_hw, sample.traced.view.size_hw)[::-1], 1])
    flip = FLIPS[0] if matrix[0, 0] < 0 else np.eye(3)  # the script may still flip them
    if not np.allclose(scale, unscaled, rtol=2 * _SAME_SCALE):
        for mistaken in (flip @ unscaled, unscaled @ flip):
            yield _RESIZED, sample.carry([mistaken], is_cut=False)
    if not np.allclose(project_boxes(matrix, UNIT_SQUARE), UNIT_SQUARE, atol=2 * _SAME_SCALE):
        for mistaken in (flip @ scale, scale @ flip):
            yield _SHIFTED, sample.carry([mistaken], is_cut=False)
        yield _CROPPED, sample.carry([flip], is_cut=False)


def _all_fit(targets: Floats, objects: Carried) -> bool:
    return bool(len(objects.whole)) and objects.fit(targets).any(1).mean() >= _NEARLY_ALL


def _scale_of(targets: Floats, objects: Carried) -> Floats | None:
    """Return the factors for x and y that take the objects to the targets, if there are any."""
    largest = targets[np.argmax(targets[:, 2:].prod(1))]
    for box in objects.whole[(objects.whole[:, 2:] > 0).all(1)][:64]:
        factors = np.tile(largest[2:] / box[2:], 2)
        scaled = Carried(
            objects.whole * factors, objects.visible * factors, objects.is_loose & False
        )
        if factors.min() > 0 and (scaled.overlaps(targets).max(1) >= _NEARLY_ALL).all():
            return factors[:2]
    return None


def _is_one_axis_off(factors: Floats) -> bool:
    """Whether only x or y is wrong. In units that we do not know, both would be off alike."""
    return bool(np.abs(factors - 1).min() < _SAME_SCALE < np.abs(factors - 1).max())


def _describe_scale(factors: Floats) -> str:
    return f"Its x is {factors[0]:.2f} times what it should be, and its y {factors[1]:.2f} times."


def _other_image(sample: Placed, targets: Floats) -> str | None:
    """Return the file of another image whose boxes the targets are."""
    source = sample.sources[0]
    assert sample.view.boxes is not None
    in_file = project_boxes(np.linalg.inv(sample.to_view @ source.matrix), targets / sample.size)
    if in_file.min() < -0.1 or in_file.max() > 1.1:
        return None
    for file, corners in source.image.others(len(sample.view.boxes)):
        if (iou(in_file[:, None], corners).max(1) >= _NEARLY_ALL).all():
            return file
    return None


def fault_after_loader(pairs: Sequence[tuple[Placed, Placed]], reading: Reading) -> Fault | None:
    """Compare the targets that a module gets with the loader's, which are right in `reading`.

    Only images that the script has resized or flipped count. The two sets of boxes have no noise
    between them, so a small error in scale shows.
    """
    explained: dict[Cause, list[tuple[Placed, str]]] = defaultdict(list)
    for loaded, given in pairs:
        if given.view.size_hw != loaded.view.size_hw or is_flipped(given.to_view):
            for cause, detail in _change_after_loader(loaded, given, reading):
                explained[cause].append((given, detail))
    for cause, found in explained.items():
        if len(found) >= max(MIN_SAMPLES, COMMON * len(pairs)):
            return Fault(cause, [sample for sample, _ in found], len(pairs), reading, found[0][1])
    return None


def _change_after_loader(
    loaded: Placed, given: Placed, reading: Reading
) -> Iterator[tuple[Cause, str]]:
    right = project_boxes(np.linalg.inv(loaded.to_view), loaded.all_targets(reading) / loaded.size)
    wanted, targets = given.in_pixels(right), given.all_targets(reading)
    if targets.shape != wanted.shape or not wanted.size:
        return
    if any(np.abs(given.all_targets(each) - wanted).max() <= _EXACT_PX for each in READINGS):
        return
    unflipped = replace(given, to_view=np.diag(np.abs(np.diag(given.to_view)))).in_pixels(right)
    if is_flipped(given.to_view) and np.abs(targets - unflipped).max() <= _EXACT_PX:
        yield _FLIPPED, ""
    points, places = targets.reshape(-1, 2), wanted.reshape(-1, 2)
    factors = (points * places).sum(0) / np.square(places).sum(0)
    if np.abs(places * factors - points).max() <= _EXACT_PX:
        kept = np.divide(loaded.view.size_hw, given.view.size_hw)[::-1]
        if np.allclose(factors, kept, rtol=_SAME_SCALE) or _is_one_axis_off(factors):
            yield _SCALED, _describe_scale(factors)
