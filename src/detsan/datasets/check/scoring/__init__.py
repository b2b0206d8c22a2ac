"""Scores a file of predictions against a dataset, and applies the evaluation rules."""

from detsan.datasets.check.scoring.score import Scoring, score_predictions

__all__ = ["Scoring", "score_predictions"]
