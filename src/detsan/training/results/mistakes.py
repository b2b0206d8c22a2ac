"""The mistakes of a validation at the score thresholds: for the confusion matrix and pictures."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from detsan.detection.arrays import Flags
from detsan.detection.scoring import Instances, Matches
from detsan.training.validation import Validation

Side = Literal["ground_truth", "detections"]

_MAX_MATRIX_CLASSES = 20
_OTHERS = -1


class Cell(NamedTuple):
    total: int | None  # None where a count has no meaning
    fraction: float  # of its row
    is_correct: bool


@dataclass(frozen=True)
class Confusion:
    """Rows are ground-truth classes, then background. Columns are detected classes, then missed."""

    names: list[str]
    rows: list[list[Cell]]
    classes_merged: int  # into the last of `names`


class Mistakes:
    """Images are given by their rows in the dataset. What AP ignores is left out."""

    def __init__(self, validation: Validation, min_scores: Sequence[float]) -> None:
        self._validation, self._rows = validation, list(validation.images)
        self._pairs = validation.matches.above(min_scores).one_to_one()

    def worst(self, count: int) -> list[int]:
        """Return the images with the most mistakes, and none without any."""
        wrong = np.array(self._rows, int)[self._pairs.image[~self._pairs.is_correct]]
        return [row for row, _ in Counter(sorted(wrong.tolist())).most_common(count)]

    def describe(self, row: int) -> str:
        pairs = self._of_image(row)
        flags = {
            "correct": pairs.is_correct,
            "missed": pairs.is_missed,
            "falsely detected": pairs.object < 0,
            "with the wrong class": pairs.label != pairs.true_label,
        }
        text = ", ".join(f"{each.sum():,} {name}" for name, each in flags.items() if each.any())
        return text or "no objects, and no detections"

    def shown(self, row: int, side: Side) -> tuple[Instances, Flags]:
        """Return the objects or the detections to draw, and which of them are mistakes."""
        pairs, matching = self._of_image(row), self._validation.matching
        is_truth = side == "ground_truth"
        rows = pairs.object if is_truth else pairs.detection
        indices = (matching.objects if is_truth else matching.detections).index[rows[rows >= 0]]
        instances: Instances = getattr(self._validation.images[row], side)
        return instances.take(indices), ~pairs.is_correct[rows >= 0]

    def confusion(self, class_names: Sequence[str]) -> Confusion:
        """Build the confusion matrix. Of many classes, those with few mistakes are merged."""
        counts = self._pairs.confusion()
        mistakes: Counter[int] = Counter()
        for (actual, predicted), count in counts.items():
            labels = {actual, predicted}
            mistakes.update({n: count * (actual != predicted) for n in labels if n is not None})
        shown = sorted(label for label, _ in mistakes.most_common(_MAX_MATRIX_CLASSES))
        merged = len(mistakes) - len(shown)
        axis: list[int | None] = [*shown, *[_OTHERS] * bool(merged), None]
        cells: Counter[tuple[int | None, ...]] = Counter()
        for pair, count in counts.items():
            cells[tuple(label if label in axis else _OTHERS for label in pair)] += count

        def cell(actual: int | None, predicted: int | None) -> Cell:
            if actual == predicted and actual not in shown:
                return Cell(None, 0, False)
            count, total = cells[actual, predicted], sum(cells[actual, each] for each in axis)
            return Cell(count, count / max(1, total), actual == predicted)

        rows = [[cell(actual, predicted) for predicted in axis] for actual in axis]
        return Confusion([class_names[n] for n in shown] + ["others"] * bool(merged), rows, merged)

    def _of_image(self, row: int) -> Matches:
        return self._pairs.take(self._pairs.image == self._rows.index(row))
