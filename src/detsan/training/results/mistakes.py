"""Matching ground truth to detections across classes, and the confusion matrix."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from detsan.training.evaluation.crowding import possible_matches
from detsan.training.evaluation.records import Record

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
    ground_truth: Sequence[Record], detections: Sequence[Record], min_scores: Sequence[float]
) -> list[Pair]:
    """Match greedily by score, first within each class and then across classes.

    As in AP, an unmatched detection is dropped if it is in an ignore region, or on a crowd or a
    difficult object of its class.
    """
    detections = sorted(
        (r for r in detections if r["score"] >= min_scores[r["category_id"]]),
        key=lambda r: -r["score"],
    )
    near: dict[int, list[int]] = defaultdict(list)  # each detection's objects, the nearest first
    for n, row, _ in sorted(
        possible_matches(ground_truth, detections), key=lambda m: (-m[2], m[0])
    ):
        near[row].append(n)
    free = {n: record for n, record in enumerate(ground_truth) if not record["iscrowd"]}
    pairs, unmatched = [], dict(enumerate(detections))
    for any_class in (False, True):
        for row, detection in list(unmatched.items()):
            own = [
                n for n in near[row] if ground_truth[n]["category_id"] == detection["category_id"]
            ]
            if options := [n for n in (near[row] if any_class else own) if n in free]:
                pairs.append(Pair(free.pop(options[0]), unmatched.pop(row)))
            elif any(ground_truth[n]["iscrowd"] for n in own):
                del unmatched[row]
    pairs += [Pair(record, None) for record in free.values()]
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
