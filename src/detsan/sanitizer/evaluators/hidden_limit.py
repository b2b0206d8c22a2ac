"""A limit in the script's own postprocessing, which shows only in the number of detections."""

from dataclasses import replace

import numpy as np

from detsan.detection.adapters.limits import Limit
from detsan.detection.scoring import check_limit
from detsan.findings import Finding
from detsan.sanitizer.evaluators.scoring import Scoring

_MIN_CROWDED = 4  # images
_MIN_SHARE_AT_LIMIT = 0.8  # of those
_MIN_SHARE_OF_AP = 0.5  # that the limit allows. An untrained model repeats itself in every image
_MIN_FOR_WARNING = 3  # a weak model may find just the one or two easy objects of every image


def find_hidden_limit(scoring: Scoring, ap50: float) -> Finding | None:
    count = max(scoring.detection_counts, default=0)
    if not count:
        return None
    crowded = np.array(scoring.detection_counts)[np.array(scoring.object_counts) > count]
    if len(crowded) < _MIN_CROWDED or (crowded == count).mean() < _MIN_SHARE_AT_LIMIT:
        return None
    limit = Limit(count, "the predictions hold", "the limit in your postprocessing")
    finding = check_limit(scoring.object_counts, count, limit.whose, limit.help)
    if finding is None or ap50 < _MIN_SHARE_OF_AP * finding.evidence["highest_recall"]:
        return None
    severity = finding.severity if count >= _MIN_FOR_WARNING else "note"
    return replace(finding, severity=severity, certainty="likely")
