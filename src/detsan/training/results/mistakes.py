"""Pairing an image's objects with its detections, whatever their classes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from pycocotools import mask as rle

from detsan.training.evaluation.records import Record

_MIN_IOU = 0.5
_MAX_CONFUSED = 20
_OTHERS = -1


class Pair(NamedTuple):
    ground_truth: Record | None  # None for a detection of nothing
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
    total: int | None  # None where there is nothing to tell
    share: float  # of its row
    is_right: bool


@dataclass(frozen=True)
class Confusion:
    """Rows are true classes and then the background. Columns are the classes found, then none."""

    names: list[str]
    rows: list[list[Cell]]
    classes_merged: int  # into the last of `names`


def match_detections(
    ground_truth: Sequence[Record], detections: Sequence[Record], min_score: float
) -> list[Pair]:
    """The best detection chooses first, and all choose within their class before any strays.

    As in AP, a spare detection is excused in an ignore region, or on a crowd of its class.
    """
    detections = sorted(
        (r for r in detections if r["score"] >= min_score), key=lambda r: -r["score"]
    )
    is_crowd = np.array([record["iscrowd"] for record in ground_truth], bool)
    ious = np.zeros((len(detections), len(ground_truth)))
    if ious.size:
        ious = rle.iou(
            [r["bbox"] for r in detections], [r["bbox"] for r in ground_truth], is_crowd.tolist()
        )
    is_near = ious >= _MIN_IOU
    is_alike = np.equal.outer(
        *([r["category_id"] for r in side] for side in (detections, ground_truth))
    )

    pairs, is_free, spare = [], ~is_crowd, dict(enumerate(detections))
    for allowed in (is_near & is_alike, is_near):
        for row in list(spare):
            if (options := allowed[row] & is_free).any():
                column = int((ious[row] * options).argmax())
                is_free[column] = False
                pairs.append(Pair(ground_truth[column], spare.pop(row)))
            elif (allowed[row] & is_alike[row] & is_crowd).any():
                del spare[row]
    pairs += [Pair(ground_truth[column], None) for column in np.flatnonzero(is_free).tolist()]
    return pairs + [Pair(None, r) for r in spare.values() if not r.get("in_ignore_region")]


def confusion(pairs: Iterable[Pair], class_names: Sequence[str]) -> Confusion:
    """Of many classes, those in the most mistakes are shown and the rest are merged."""
    counts = Counter(pair.labels for pair in pairs)
    mistakes: Counter[int] = Counter()
    for (actual, predicted), count in counts.items():
        mistakes.update(
            {n: count * (actual != predicted) for n in (actual, predicted) if n is not None}
        )
    shown = sorted(label for label, _ in mistakes.most_common(_MAX_CONFUSED))
    merged = len(mistakes) - len(shown)
    places: list[int | None] = [*shown, *[_OTHERS] * bool(merged), None]

    cells: Counter[tuple[int | None, ...]] = Counter()
    for labels, count in counts.items():
        cells[tuple(label if label in places else _OTHERS for label in labels)] += count
    rows = []
    for actual in places:
        total = max(1, sum(cells[actual, predicted] for predicted in places))
        rows.append(
            [
                Cell(None, 0, False)
                if actual == predicted and actual not in shown
                else Cell(
                    cells[actual, predicted], cells[actual, predicted] / total, actual == predicted
                )
                for predicted in places
            ]
        )
    return Confusion([class_names[n] for n in shown] + ["others"] * bool(merged), rows, merged)
