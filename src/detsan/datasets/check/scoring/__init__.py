"""Scores a file of predictions against a dataset, and applies the evaluation rules."""

from detsan.datasets.check.scoring.score import PredictionScores, score_predictions

__all__ = ["PredictionScores", "score_predictions"]
