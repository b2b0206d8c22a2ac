"""Images that are scored without predictions, judged by what the model is known to have done."""

import math
from dataclasses import replace

import numpy as np

from detsan.detection.scoring import check_coverage
from detsan.detection.targets.objects import Flags
from detsan.findings import Finding
from detsan.sanitizer.evaluators.run import Predicted
from detsan.sanitizer.evaluators.scoring import Scoring

_MIN_SHARE_EMPTY = 0.15  # of the images with objects, before all images are read
_MAX_SHARE_PREDICTED = 0.8
_MAX_CHANCE = 0.02
_MAX_PASSES = 2  # over its images, as by a model and its EMA
_GOOD_AP = 0.5


def find_unpredicted(scoring: Scoring, predicted: Predicted, world_size: int) -> Finding | None:
    has_objects = np.array(scoring.object_counts) > 0
    is_empty = np.array(scoring.detection_counts) == 0
    if not scoring.whole or (has_objects & is_empty).sum() <= _MIN_SHARE_EMPTY * has_objects.sum():
        return None
    evaluation = scoring.whole()
    has_results = np.array([len(image.detections.labels) > 0 for image in evaluation.images])
    # A loader may leave out the images without objects, which costs no recall.
    needed = sum(len(image.ground_truth.labels) > 0 for image in evaluation.images)
    total, was_predicted = len(has_results), _proof(has_results, needed, predicted, world_size)
    finding = check_coverage(evaluation, was_predicted)
    if finding is None:
        return None
    if was_predicted is not None:
        note = f"This process ran the model on {predicted.count:,} images, and scores {total:,}."
        return replace(finding, notes=(*finding.notes, note))
    is_gathered = has_results.sum() > predicted.count
    if predicted.count * (world_size if is_gathered else 1) < needed:
        return finding
    # The model has seen every image. A weak one may find objects only in the easy ones.
    is_clear = finding.certainty == "proven" and finding.evidence["ap50_after"] >= _GOOD_AP
    return finding if is_clear else None


def _proof(has_results: Flags, needed: int, predicted: Predicted, world_size: int) -> Flags | None:
    """Which images were predicted, if the results are shown to be only this process's."""
    total, found = len(has_results), int(has_results.sum())
    is_own = np.isin(np.arange(total), list(predicted.indices))
    # Gathered results may be as few as one rank's, but would not all fall on that rank's images.
    if is_own.any() and not (has_results & ~is_own).any():
        chance = math.prod((int(is_own.sum()) - n) / (total - n) for n in range(found))
        if chance <= _MAX_CHANCE and predicted.count <= _MAX_PASSES * is_own.sum():
            return is_own
    are_few = found <= predicted.count <= min(2 * found, _MAX_SHARE_PREDICTED * needed)
    return has_results if world_size == 1 and are_few else None
