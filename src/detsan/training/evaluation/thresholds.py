"""The score from which a detection counts as an object: choosing it, and saying which is used."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from detsan.detection.scoring.table import DEFAULT_MIN_SCORE, Matches
from detsan.training.evaluation.records import SCORE_DIGITS

# With fewer validation objects, a class's best threshold is mostly chance.
_MIN_OBJECTS = 10
_MIN_RARE_F1 = 0.5
_MAX_CLASSES_NAMED = 8


class Thresholds(NamedTuple):
    by_label: tuple[float, ...]
    source: str  # for messages; empty if the user chose them

    @classmethod
    def choose(
        cls, given: float | None, validated: Sequence[float] | None, class_count: int
    ) -> "Thresholds":
        """Take the user's score, or else the checkpoint's thresholds, or else the default."""
        if given is not None:
            return cls((given,) * class_count, "")
        if validated:
            return cls(tuple(validated), "which gave the best F1 in validation")
        return cls(
            (DEFAULT_MIN_SCORE,) * class_count, "since this checkpoint has no validated thresholds"
        )

    @property
    def is_given(self) -> bool:
        return not self.source

    def describe(self, class_names: Sequence[str]) -> str:
        """Return a phrase such as "a score of at least 0.3 for cat, 0.4 for dog, which ..."."""
        low, high = min(self.by_label), max(self.by_label)
        if low == high:
            scores = f"{low:g}"
        elif len(class_names) > _MAX_CLASSES_NAMED:
            scores = f"{low:g} to {high:g} by class"
        else:
            named = zip(self.by_label, class_names, strict=True)
            scores = ", ".join(f"{score:g} for {name}" for score, name in named)
        return ", ".join(filter(None, [f"a score of at least {scores}", self.source]))


def best_thresholds(matches: Matches, class_count: int) -> list[float] | None:
    """Return each label's threshold with the best F1, or None if no object was detected.

    A class with few objects gets the best threshold of all classes together. It keeps its own only
    if that is lower and works well, since a rare class often has low scores.
    """
    if not matches.is_correct.any():
        return None
    shared = _below(matches.best_threshold(), matches)
    thresholds = [shared] * class_count
    for label in np.unique(matches.label[matches.is_correct]).tolist():
        of_class = matches.of_class(label)
        best = of_class.best_threshold()
        counts = of_class.above(best).counts()
        f1 = 2 * counts["correct"] / (counts["objects"] + counts["detections"])
        if counts["objects"] >= _MIN_OBJECTS or (best < shared and f1 >= _MIN_RARE_F1):
            thresholds[label] = _below(best, of_class)
    return thresholds


def _below(score: float, matches: Matches) -> float:
    """Return a short number about halfway from `score` to the next lower one.

    It keeps the same validation detections, and leaves a margin for those of new images.
    """
    lower = float(matches.score[matches.score < score].max(initial=0))
    middle = (score + lower) / 2
    shortened = (round(middle, digits) for digits in range(2, SCORE_DIGITS + 1))
    return next((each for each in shortened if lower < each < score), score)
