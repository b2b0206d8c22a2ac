"""Where AP is lost: the kinds of error, and the note for an AP near 0."""

import numpy as np

from detsan.detection.scoring.matching import MATCH_IOU, Matching
from detsan.findings import Finding, counted

_LOW_SCORE = 0.1
_RULED_OUT = (
    "Other box formats, scales, letterboxes, swapped axes and other class ids were tried, and "
    "none is shown to be the cause."
)
_ERRORS = {
    "class": "have the wrong class",
    "location": "are poorly placed",
    "duplicate": "are duplicates",
    "background": "are on the background",
}


def count_errors(matching: Matching) -> dict[str, int]:
    """Sort the most confident detections, as many as there are objects, by what is wrong.

    A poorly placed detection has an IoU from 0.1 to 0.5 with an object of any class. An object is
    missed if none of these detections is nearer to it than to another.
    """
    objects, detections, matched = matching.objects, matching.detections, matching.match()
    is_correct = matching.is_correct(matched)
    order = np.argsort(-detections.scores, kind="stable")
    object_count = int((~objects.is_ignored).sum())
    leading = order[(is_correct | (matched < 0))[order]][:object_count]
    near = matching.overlaps.take(~objects.is_ignored[matching.overlaps.object])
    nearest, overlap = np.full(len(detections), -1), np.zeros(len(detections))
    np.maximum.at(overlap, near.detection, near.iou)
    near = near.take(near.iou == overlap[near.detection])
    np.maximum.at(nearest, near.detection, near.object)
    nearest[is_correct] = matched[is_correct]
    has_its_class = detections.labels == np.append(objects.labels, 0)[nearest]
    conditions = {
        "correct": is_correct,
        "class": (overlap >= MATCH_IOU) & ~has_its_class,
        "duplicate": overlap >= MATCH_IOU,
        "location": nearest >= 0,
    }
    kinds = np.select(list(conditions.values()), list(conditions), "background")[leading]
    counts = {kind: int((kinds == kind).sum()) for kind in ("correct", *_ERRORS)}
    return counts | {"missed": object_count - len(set(nearest[leading].tolist()) - {-1})}


def explain_low_ap(matching: Matching, image_count: int) -> Finding:
    errors, ap50 = count_errors(matching), matching.ap50()
    loss, reason, remedy = _main_loss(matching)
    scored = sum(errors.values()) - errors["missed"]
    kinds = ", ".join(f"{errors[kind]:,} {text}" for kind, text in _ERRORS.items() if errors[kind])
    notes = [f"Of the {counted(scored, 'most confident detection')}, {kinds}."] * bool(kinds)
    return Finding(
        "ap-near-zero",
        f"AP50 is {ap50:.2f} on {counted(image_count, 'image')}: {reason}",
        help=remedy,
        notes=(*notes, _RULED_OUT) if len(matching.detections) else (),
        evidence={"ap50": ap50, "loss": loss, "errors": errors},
    )


def _main_loss(matching: Matching) -> tuple[str, str, str]:
    """Its name, a description, and what to try."""
    objects, detections = matching.objects, matching.detections
    object_count = int((~objects.is_ignored).sum())
    if len(detections) < 0.1 * object_count:
        return (
            "no detections",
            f"there are {counted(len(detections), 'detection')} for {object_count:,} objects",
            "Lower the score threshold to 0.001 for scoring. If there are still none, check that "
            "the trained weights are loaded, and that the targets reach the loss.",
        )
    if (placed := matching.ap50(any_class=True)) > max(0.1, 3 * matching.ap50()):
        return (
            "wrong classes",
            f"the boxes are in the right places but have the wrong classes. Without classes, AP50 "
            f"is {placed:.2f}",
            "Check that the classification loss falls, and that training and evaluation give each "
            "class the same id.",
        )
    recall = matching.is_correct(matching.match()).sum() / object_count
    if recall > 0.3 or detections.scores.max() < _LOW_SCORE:
        return (
            "low scores",
            f"the scores do not tell objects from background. The highest is "
            f"{detections.scores.max():.2g}, and all detections together find {recall:.0%} of the "
            "objects",
            "Train for longer or from pretrained weights. Check that the classification loss "
            "falls, and that each score belongs to its box.",
        )
    return (
        "wrong places",
        f"the boxes are in the wrong places, and find {recall:.0%} of the objects",
        "Look at the boxes that the model is trained on, with `detsan run --html FILE`. Check that "
        "each prediction is scored against its own image.",
    )
