"""Objects that cannot be found: past a limit on detections, or in images with no predictions."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from detsan.detection.scoring.evaluation import MAX_IMAGES, Evaluation, ScoredImage, spread
from detsan.detection.scoring.matching import Matching
from detsan.detection.targets.objects import Flags, Integers
from detsan.findings import Finding, counted

COCO_LIMIT = 100

_MIN_SHARE_AT_LIMIT = 0.8  # of the images that have more objects than that
_MIN_SHARE_LOST = 0.05  # of the objects
_MIN_CROWDED = 2  # images
_MIN_MISSING = 4  # images
_MIN_SHARE_MISSING = 0.2
_MIN_RECALL = 0.5


def scored_detections(object_counts: Iterable[int]) -> int:
    """Return how many detections detsan's AP counts per image and class, in every command.

    It is COCO's 100, unless an image has more objects: then twice their number, rounded up to a
    hundred. `object_counts` has one count per image, without crowds and difficult objects.
    """
    most = max(object_counts, default=0)
    return COCO_LIMIT if most <= COCO_LIMIT else 100 * math.ceil(2 * most / 100)


def check_limit(object_counts: Sequence[int], limit: int, whose: str, help: str) -> Finding | None:
    """`whose` completes "... at most N", as in "the model returns".

    For a limit that applies to each class, give the count of each class in each image.
    """
    counts = np.asarray(object_counts, dtype=int)
    crowded, lost = int((counts > limit).sum()), int(np.maximum(counts - limit, 0).sum())
    if crowded < _MIN_CROWDED or lost < _MIN_SHARE_LOST * counts.sum():
        return None
    recall = 1 - lost / counts.sum()
    return Finding(
        "detections-capped",
        f"{whose} at most {counted(limit, 'detection')}, but an image has up to "
        f"{counts.max():,} objects",
        help=help,
        notes=(
            f"{lost:,} of {counts.sum():,} objects are past the limit, so recall cannot be "
            f"above {recall:.2f}.",
        ),
        evidence={"limit": limit, "most_objects": int(counts.max()), "highest_recall": recall},
    )


def _objects_by_class(images: Sequence[ScoredImage]) -> list[int]:
    """How many objects each class has in each image. COCO's limit applies to these."""
    counts = (np.unique(image.ground_truth.labels, return_counts=True)[1] for image in images)
    return [count for own in counts for count in own.tolist()]


def check_saved_limits(images: Sequence[ScoredImage]) -> Iterator[Finding]:
    """The limits that predictions show without their model or their evaluator."""
    objects, detections = _counts(images)
    limit = int(detections.max(initial=0))
    crowded = detections[objects > limit]
    if limit and len(crowded) >= _MIN_MISSING and (crowded == limit).mean() >= _MIN_SHARE_AT_LIMIT:
        remedy = "Raise the model's limit: detections_per_img, max_det or max_per_img."
        if finding := check_limit(objects.tolist(), limit, "the predictions hold", remedy):
            yield finding
            return
    remedy = "detsan's AP counts more. If you score with pycocotools, raise its params.maxDets."
    whose = "for each class, COCO's metric counts"
    if finding := check_limit(_objects_by_class(images), COCO_LIMIT, whose, remedy):
        yield replace(finding, severity="note")


def check_coverage(evaluation: Evaluation, was_predicted: Flags | None = None) -> Finding | None:
    """Find images that are scored and were never predicted. Give it all images, in their order.

    Unless `was_predicted` says which they are, an image without detections may be one in which the
    model found nothing. So the images that have none must form a pattern, or be too many.
    """
    images = evaluation.images
    objects, detections = _counts(images)
    is_missing = (objects > 0) & ((detections == 0) if was_predicted is None else ~was_predicted)
    missing, total = int(is_missing.sum()), int((objects > 0).sum())
    if missing < max(_MIN_MISSING, _MIN_SHARE_MISSING * total) or missing == total:
        return None
    covered = [image for image, absent in zip(images, is_missing, strict=True) if not absent]
    pattern = _pattern(is_missing, objects > 0)
    is_proven = bool(pattern) or was_predicted is not None
    if not (is_proven or _too_many_are_empty(objects, detections, covered, evaluation)):
        return None
    given, after = (_sampled(part, evaluation).ap50() for part in (images, covered))
    note = f"AP50 is {given:.2f} as given, and {after:.2f} on the images that have predictions."
    return Finding(
        "evaluation-incomplete",
        f"{missing:,} of the {total:,} images with objects have no predictions{pattern}",
        certainty="proven" if is_proven else "likely",
        notes=(note,),
        evidence={"images": total, "missing": missing, "ap50": given, "ap50_after": after},
    )


def _counts(images: Sequence[ScoredImage]) -> tuple[Integers, Integers]:
    objects = [len(image.ground_truth.labels) for image in images]
    detections = [len(image.detections.labels) for image in images]
    return np.array(objects, dtype=int), np.array(detections, dtype=int)


def _sampled(images: Sequence[ScoredImage], evaluation: Evaluation) -> Matching:
    # Even spacing could fall in step with a sampler that takes every other image.
    order = np.random.default_rng(0).permutation(len(images)).tolist()
    return Matching.of([images[n] for n in spread(order, MAX_IMAGES)], evaluation.box_format)


def _pattern(is_missing: Flags, has_objects: Flags) -> str:
    """The end of a sentence, if the predicted images are those of one shard."""
    places = np.flatnonzero(has_objects)
    present = np.flatnonzero(has_objects & ~is_missing)
    if len(present) < _MIN_MISSING:
        return ""
    stride = int(np.gcd.reduce(np.diff(present)))
    if stride > 1 and len(present) >= 0.9 * (places % stride == present[0] % stride).sum():
        return f". Only 1 in {stride} has them, as on one of {stride} ranks"
    if len(present) >= 0.9 * ((places >= present[0]) & (places <= present[-1])).sum():
        outside = ((places < present[0]) | (places > present[-1])).sum()
        if outside >= 0.8 * is_missing.sum() and outside >= _MIN_MISSING:
            return f". Only images {present[0] + 1:,} to {present[-1] + 1:,} have them"
    return ""


def _too_many_are_empty(
    objects: Integers, detections: Integers, covered: list[ScoredImage], evaluation: Evaluation
) -> bool:
    """A model that often finds nothing in an image with many objects also often finds just one."""
    empty, single = (int(((objects > 2) & (detections == count)).sum()) for count in (0, 1))
    if empty < max(2 * _MIN_MISSING, 10 * single):
        return False
    matching = _sampled(covered, evaluation)
    return bool(matching.is_correct(matching.match()).sum() > _MIN_RECALL * len(matching.objects))
