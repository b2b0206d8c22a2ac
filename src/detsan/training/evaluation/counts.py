"""Precision, recall and the best score threshold, from a COCO evaluation at an IoU of 0.5."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from hotcoco import COCOeval

from detsan.detection.targets.objects import Flags, Floats, Integers
from detsan.training.evaluation.records import SCORE_DIGITS

DEFAULT_MIN_SCORE = 0.5


@dataclass(frozen=True)
class Matches:
    """The detections that AP counts, and whether each matches an object."""

    labels: Integers
    scores: Floats
    is_correct: Flags
    objects: Counter[int]  # the ground truth by label, without ignore regions

    @classmethod
    def of(cls, evaluation: COCOeval) -> "Matches":
        rows: list[tuple[int, float, bool]] = []
        objects: Counter[int] = Counter()
        for result in filter(None, evaluation.eval_imgs):
            label = result["category_id"]
            objects[label] += sum(not ignored for ignored in result["gtIgnore"])
            each = zip(
                result["dtScores"], result["dtMatches"][0], result["dtIgnore"][0], strict=True
            )
            rows += [
                (label, round(score, SCORE_DIGITS), match > 0)
                for score, match, ignored in each
                if not ignored
            ]
        labels, scores, is_correct = np.array(rows, float).reshape(-1, 3).T
        return cls(labels.astype(int), scores, is_correct > 0, objects)

    def best_threshold(self) -> float:
        """Find the score threshold with the highest F1, over all classes."""
        if not self.is_correct.any():
            return DEFAULT_MIN_SCORE
        order = np.argsort(-self.scores, kind="stable")
        scores, correct = self.scores[order], self.is_correct[order].cumsum()
        f1 = 2 * correct / (self.objects.total() + np.arange(1, len(order) + 1))
        f1[:-1][scores[:-1] == scores[1:]] = 0  # no threshold parts equal scores
        return float(scores[f1.argmax()])

    def of_class(self, label: int) -> "Matches":
        rows, objects = self.labels == label, Counter({label: self.objects[label]})
        return Matches(self.labels[rows], self.scores[rows], self.is_correct[rows], objects)

    def counts(self, min_score: float | Floats) -> dict[str, float]:
        """Count at one threshold, or at one per detection. Precision is 0 without detections."""
        kept, objects = self.scores >= min_score, self.objects.total()
        detections, correct = int(kept.sum()), int(self.is_correct[kept].sum())
        return {
            "precision": correct / max(1, detections),
            "recall": correct / max(1, objects),
            "objects": objects,
            "detections": detections,
            "correct": correct,
        }
