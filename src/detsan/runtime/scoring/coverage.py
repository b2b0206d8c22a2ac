"""Images that are scored without predictions, judged by what the model is known to have done."""

import math
from dataclasses import replace

import numpy as np

from detsan.findings import Finding
from detsan.predictions import Evaluation, check_coverage
from detsan.runtime.scoring.run import Predicted
from detsan.runtime.scoring.scoring import Scoring
from detsan.targets.objects import Flags

_MIN_SHARE_EMPTY = 0.15  # of the images with objects, before all images are read
_MAX_SHARE_PREDICTED = 0.8
_MAX_CHANCE = 0.02
_GOOD_AP = 0.5


def find_unpredicted(scoring: Scoring, predicted: Predicted, world_size: int) -> Finding | None:
    has_objects = np.array(scoring.object_counts) > 0
    is_empty = np.array(scoring.detection_counts) == 0
    if not scoring.whole or (has_objects & is_empty).sum() <= _MIN_SHARE_EMPTY * has_objects.sum():
        return None
    evaluation = scoring.whole()
    total, was_predicted = len(evaluation.images), _proof(evaluation, predicted, world_size)
    finding = check_coverage(evaluation, was_predicted)
    if finding is None:
        return None
    if was_predicted is not None:
        note = f"This process ran the model on {predicted.count:,} images, and scores {total:,}."
        return replace(finding, notes=(*finding.notes, note))
    # A weak model that has seen every image may find objects only in the easy part of a dataset.
    is_doubtful = predicted.count >= total and finding.evidence["ap50_after"] < _GOOD_AP
    return None if is_doubtful else finding


def _proof(evaluation: Evaluation, predicted: Predicted, world_size: int) -> Flags | None:
    """Which images were predicted, if the results are shown to be only this process's."""
    has_results = np.array([len(image.detections.labels) > 0 for image in evaluation.images])
    total, found = len(has_results), int(has_results.sum())
    if not 0 < found <= predicted.count <= _MAX_SHARE_PREDICTED * total:
        return None
    # Gathered results may be as few as one rank's, but would not all fall on that rank's images.
    is_own = np.isin(np.arange(total), list(predicted.indices))
    if not (has_results & ~is_own).any():
        chance = math.prod((is_own.sum() - n) / (total - n) for n in range(found))
        if chance <= _MAX_CHANCE:
            return is_own
    return has_results if world_size == 1 and 2 * found >= predicted.count else None
