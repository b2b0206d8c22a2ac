"""Why predictions score low. A cause is proven by scoring them again without it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from detsan.detection.scoring.errors import explain_low_ap
from detsan.detection.scoring.evaluation import MAX_IMAGES, Evaluation, ScoredImage, spread
from detsan.detection.scoring.geometry import Reading, best_reading
from detsan.detection.scoring.labels import Relabelling, best_relabelling
from detsan.detection.scoring.matching import Matching, TooManyOverlapsError
from detsan.findings import Finding, counted

_NEAR_ZERO = 0.05
_WELL_PLACED = 0.75  # AP50 without classes, above which no other reading can gain enough
_MIN_OBJECTS = 6
_MAX_PAIRS = 2**21  # of a detection and an object
_FORMAT_NAMES = {"xyxy": "x1, y1, x2, y2", "xywh": "x, y, w, h", "cxcywh": "cx, cy, w, h"}


@dataclass(frozen=True)
class Diagnosis:
    ap50: float | None  # of the sample, as given. None if it has too few objects, or piles of them
    causes: list[Finding] = field(default_factory=list)
    # For an AP near 0 with no cause. It is worth showing only once the model has been trained.
    note: Finding | None = None


def diagnose(evaluation: Evaluation) -> Diagnosis:
    """Try other box formats, frames and class ids, alone and together, on a bounded sample."""
    evaluation = replace(evaluation, images=_sample(evaluation))
    with np.errstate(all="ignore"), suppress(TooManyOverlapsError):
        given = Matching.of(evaluation.images, evaluation.box_format)
        if (~given.objects.is_ignored).sum() >= _MIN_OBJECTS:
            ap50 = given.ap50()
            causes = list(_causes(evaluation, given, ap50)) if len(given.detections) else []
            if causes or ap50 >= _NEAR_ZERO:
                return Diagnosis(ap50, causes)
            return Diagnosis(ap50, note=explain_low_ap(given, len(evaluation.images)))
    return Diagnosis(None)


def _sample(evaluation: Evaluation) -> list[ScoredImage]:
    """Images without detections say nothing about their format, and are used only if all are so."""
    images = [image for image in evaluation.images if len(image.detections.labels)]
    if sum(len(image.ground_truth.labels) for image in images) < _MIN_OBJECTS:
        images = list(evaluation.images)
    images = spread(images, MAX_IMAGES)
    pairs = sum(len(image.ground_truth.labels) * len(image.detections.labels) for image in images)
    return spread(images, max(2, len(images) * _MAX_PAIRS // max(pairs, 1)))


def _causes(evaluation: Evaluation, given: Matching, ap50: float) -> Iterator[Finding]:
    matching, placed = given, given.ap50(any_class=True)
    reading = best_reading(evaluation) if placed < _WELL_PLACED else None
    if reading and _is_large_gain(given, moved := reading.matching(evaluation.images), True):
        matching = moved
        # A frame that only makes up for a slight bias of the model is no defect.
        unframed = (plainer := replace(reading, frame=None)).matching(evaluation.images)
        if unframed.ap50(any_class=True) >= 0.9 * moved.ap50(any_class=True):
            reading, matching = plainer, unframed
    else:
        reading = None
    relabelling = best_relabelling(matching, evaluation.class_ids)
    if relabelling:
        relabelled = matching.relabelled(relabelling.apply(matching.detections.labels))
        # Its own test is strict, and a swap of two classes out of many costs little AP.
        if relabelled.ap50() >= matching.ap50() + _NEAR_ZERO:
            matching = relabelled
        else:
            relabelling = None
    defects = list(_describe(evaluation, reading, relabelling))
    if not defects:
        return
    measure, before, after = "AP50", ap50, matching.ap50()
    if reading and not _is_large_gain(given, matching, False):
        measure, before, after = "Without classes, AP50", placed, matching.ap50(any_class=True)
    *others, last = [change for _, change in defects]
    changes = f"{', '.join(others)} and {last}" if others else last
    proof = f"{measure} is {before:.2f} as given, and {after:.2f} after {changes}"
    count = len(evaluation.images)
    for finding, _ in defects:
        evidence = {**finding.evidence, "ap50": before, "ap50_after": after, "images": count}
        yield replace(finding, notes=(f"{proof} ({counted(count, 'image')}).",), evidence=evidence)


def _is_large_gain(given: Matching, changed: Matching, any_class: bool) -> bool:
    before, after = given.ap50(any_class), changed.ap50(any_class)
    found = [each.is_correct(each.match(any_class=any_class)).sum() for each in (given, changed)]
    return found[1] - found[0] >= _MIN_OBJECTS and (
        after >= before + 0.25 or after >= max(0.1, 3 * before)
    )


def _describe(
    evaluation: Evaluation, reading: Reading | None, relabelling: Relabelling | None
) -> Iterator[tuple[Finding, str]]:
    """Each defect, and the change that undoes it."""
    receiver = evaluation.receiver
    if reading and (finding := _wrong_format(evaluation, reading)):
        yield finding, "converting the boxes"
    if reading and (frame := reading.frame):
        message = f"the predicted boxes {receiver} {frame.state}"
        yield Finding("prediction-scale", message, help=frame.help), frame.undone
    if relabelling:
        message = f"the predicted class ids {receiver} {relabelling.state}"
        evidence = {"ids": relabelling.ids}
        finding = Finding("prediction-labels", message, help=relabelling.help, evidence=evidence)
        yield finding, relabelling.undone


def _wrong_format(evaluation: Evaluation, reading: Reading) -> Finding | None:
    expected = evaluation.box_format
    sides = {"predicted": reading.detections_format, "ground-truth": reading.objects_format}
    wrong = {side: found for side, found in sides.items() if found != expected}
    if not wrong:
        return None
    found = next(iter(wrong.values()))
    which = " and the ".join(side for side in wrong if wrong[side] == found)
    return Finding(
        "prediction-format",
        f"the {which} boxes {evaluation.receiver} are {_FORMAT_NAMES[found]}, but they are read "
        f"as {_FORMAT_NAMES[expected]}",
        help=f'Convert them first: torchvision.ops.box_convert(boxes, "{found}", "{expected}")',
        evidence={"expected": expected, **sides},
    )
