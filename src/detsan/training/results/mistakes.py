"""Matching ground truth to detections across classes, and the confusion matrix."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from pycocotools import mask as rle

from detsan.training.evaluation.records import Record, is_crowd

_MIN_IOU = 0.5
_MAX_MATRIX_CLASSES = 20
_OTHERS = -1


class Pair(NamedTuple):
    ground_truth: Record | None  # None for a false positive
    detection: Record | None  # None for an object that was missed

    @property
    def labels(self) -> tuple[int | None, int | None]:
        ground_truth, detection = (
            None if record is None else record["category_id"] for record in self
        )
        return ground_truth, detection

    @property
    def is_wrong(self) -> bool:
        return len(set(self.labels)) > 1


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


def match_detections(
    ground_truth: Sequence[Record], detections: Sequence[Record], min_score: float
) -> list[Pair]:
    """Match greedily by score, first within each class and then across classes.

    As in AP, an unmatched detection is dropped if it is in an ignore region, or on a crowd or a
    difficult object of its class.
    """
    detections = sorted(
        (r for r in detections if r["score"] >= min_score), key=lambda r: -r["score"]
    )
    is_ignored = np.array([record["iscrowd"] for record in ground_truth], bool)
    ious = np.zeros((len(detections), len(ground_truth)))
    if ious.size:
        crowds = [is_crowd(record) for record in ground_truth]
        ious = rle.iou([r["bbox"] for r in detections], [r["bbox"] for r in ground_truth], crowds)
    overlaps = ious >= _MIN_IOU
    same_class = np.equal.outer(
        *([r["category_id"] for r in side] for side in (detections, ground_truth))
    )

    pairs, is_free, unmatched = [], ~is_ignored, dict(enumerate(detections))
    for allowed in (overlaps & same_class, overlaps):
        for row in list(unmatched):
            if (options := allowed[row] & is_free).any():
                column = int((ious[row] * options).argmax())
                is_free[column] = False
                pairs.append(Pair(ground_truth[column], unmatched.pop(row)))
            elif (allowed[row] & same_class[row] & is_ignored).any():
                del unmatched[row]
    pairs += [Pair(ground_truth[column], None) for column in np.flatnonzero(is_free).tolist()]
    return pairs + [Pair(None, r) for r in unmatched.values() if not r.get("in_ignore_region")]


def confusion(pairs: Iterable[Pair], class_names: Sequence[str]) -> Confusion:
    """Build the confusion matrix. With many classes, those with the fewest mistakes are merged."""
    counts = Counter(pair.labels for pair in pairs)
    mistakes: Counter[int] = Counter()
    for (actual, predicted), count in counts.items():
        mistakes.update(
            {n: count * (actual != predicted) for n in (actual, predicted) if n is not None}
        )
    shown = sorted(label for label, _ in mistakes.most_common(_MAX_MATRIX_CLASSES))
    merged = len(mistakes) - len(shown)
    axis: list[int | None] = [*shown, *[_OTHERS] * bool(merged), None]

    cells: Counter[tuple[int | None, ...]] = Counter()
    for labels, count in counts.items():
        cells[tuple(label if label in axis else _OTHERS for label in labels)] += count
    rows = []
    for actual in axis:
        total = max(1, sum(cells[actual, predicted] for predicted in axis))
        rows.append(
            [
                Cell(None, 0, False)
                if actual == predicted and actual not in shown
                else Cell(
                    cells[actual, predicted], cells[actual, predicted] / total, actual == predicted
                )
                for predicted in axis
            ]
        )
    return Confusion([class_names[n] for n in shown] + ["others"] * bool(merged), rows, merged)
