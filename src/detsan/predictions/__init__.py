"""Matching predictions to ground truth, and the rules on them. It needs only NumPy."""

from detsan.predictions.diagnosis import Diagnosis, diagnose
from detsan.predictions.evaluation import MAX_IMAGES, Boxes, Evaluation, ScoredImage
from detsan.predictions.limits import check_coverage, check_limit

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
