"""Matching predictions to ground truth, and the rules on them. It needs only NumPy."""

from detsan.detection.scoring.diagnosis import Diagnosis, diagnose
from detsan.detection.scoring.evaluation import MAX_IMAGES, Boxes, Evaluation, ScoredImage
from detsan.detection.scoring.limits import check_coverage, check_limit

__all__ = [
    "MAX_IMAGES",
    "Boxes",
    "Diagnosis",
    "Evaluation",
    "ScoredImage",
    "check_coverage",
    "check_limit",
    "diagnose",
]
