"""Matching predictions to ground truth, and the rules on them. Importing it needs only NumPy.

matching = Matching.of(images, "xyxy")  # of a list of ScoredImage
matches = matching.table()  # every figure is a view of this table
matches.ap(), matches.error_counts(), matches.above(0.3).one_to_one().confusion()
"""

from detsan.detection.scoring.diagnosis import diagnose
from detsan.detection.scoring.evaluation import (
    MAX_IMAGES,
    Evaluation,
    Instances,
    ScoredImage,
    sorted_by_id,
    spread,
)
from detsan.detection.scoring.limits import Limit, check_coverage, within_ap_limit
from detsan.detection.scoring.matching import ClassScore, Matching, mean_ap
from detsan.detection.scoring.table import Matches, Outcome

__all__ = [
    "MAX_IMAGES",
    "ClassScore",
    "Evaluation",
    "Instances",
    "Limit",
    "Matches",
    "Matching",
    "Outcome",
    "ScoredImage",
    "check_coverage",
    "diagnose",
    "mean_ap",
    "sorted_by_id",
    "spread",
    "within_ap_limit",
]
