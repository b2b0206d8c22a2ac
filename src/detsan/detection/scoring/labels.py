"""Searching for the class ids with which well-placed predictions fit the ground truth."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from detsan.detection.scoring.evaluation import MAX_ID
from detsan.detection.scoring.matching import Matching
from detsan.detection.targets.objects import Integers

_MIN_CORRECTED = 6  # well-placed detections whose id the change puts right
_MIN_AGREEMENT = 0.7  # of the well-placed detections whose id it changes
_MAX_SPOILED = 0.2  # of the number that it corrects
_MIN_FOR_ONE_CLASS = 3
_SHOWN = 4

Confusion = Counter[tuple[int, int]]  # by predicted id and true id


@dataclass(frozen=True)
class Relabelling:
    state: str  # completes "the class ids ..."
    undone: str  # completes "after ..."
    help: str
    ids: dict[int, int]  # from predicted to true. Other ids stay

    def apply(self, labels: Integers) -> Integers:
        return np.array([self.ids.get(label, label) for label in labels.tolist()], dtype=int)


def best_relabelling(matching: Matching, declared: Sequence[int]) -> Relabelling | None:
    """A change of ids that most well-placed detections agree with, if there is one."""
    matched = matching.match(any_class=True)
    placed = matching.is_correct(matched)
    labels = matching.detections.labels[placed], matching.objects.labels[matched[placed]]
    confusion = Counter(zip(labels[0].tolist(), labels[1].tolist(), strict=True))
    classes = sorted({*declared, *matching.objects.labels.tolist()})
    predicted = np.unique(matching.detections.labels).tolist()
    gains = [
        (gain, candidate)
        for candidate in _candidates(confusion, classes, predicted)
        if (gain := _gain(candidate, confusion, classes))
    ]
    # A rule that covers every class comes first, and is worth a few detections.
    enough = 0.9 * max((gain for gain, _ in gains), default=0)
    return next((candidate for gain, candidate in gains if gain >= enough), None)


def _candidates(
    confusion: Confusion, classes: list[int], predicted: list[int]
) -> Iterator[Relabelling]:
    differences: Counter[int] = Counter()
    for (label, actual), count in confusion.items():
        differences[actual - label] += count * (actual != label)
    if classes[-1] - classes[0] >= len(classes):
        yield from _by_position(classes)
    for shift, _ in differences.most_common(1):
        verb, to = ("add", "to") if shift > 0 else ("subtract", "from")
        yield Relabelling(
            f"are {abs(shift)} too {'low' if shift > 0 else 'high'}",
            f"{verb}ing {abs(shift)} {to} the ids",
            f"{verb.capitalize()} {abs(shift)} {to} each predicted label before scoring it.",
            {label: label + shift for label in predicted if abs(label + shift) <= MAX_ID},
        )
    if ids := _permutation(confusion):
        shown = ", ".join(f"{label} for {ids[label]}" for label in sorted(ids)[:_SHOWN])
        yield Relabelling(
            f"follow another order than the ground truth's: {shown}{', ...' * (len(ids) > _SHOWN)}",
            "reordering the ids",
            "Use one list of classes for training and for scoring. A list that is built from a "
            "set, or from each split's own files, can differ in its order.",
            ids,
        )


def _by_position(classes: list[int]) -> Iterator[Relabelling]:
    """For ids with gaps, as COCO's 80 classes have ids from 1 to 90."""
    for first in (0, 1):
        yield Relabelling(
            f"count the classes from {first}, but the dataset's ids have gaps",
            "looking up the dataset's ids",
            f"Look each one up: category_id = sorted(category_ids)[label{' - 1' * first}].",
            dict(enumerate(classes, first)),
        )


def _permutation(confusion: Confusion) -> dict[int, int]:
    """The ids that change, if each is given to the class that it stands for most often."""
    ids: dict[int, int] = {}
    taken = set()
    for (label, actual), count in confusion.most_common():
        if count >= _MIN_FOR_ONE_CLASS and label not in ids and actual not in taken:
            ids[label] = actual
            taken.add(actual)
    return {label: actual for label, actual in ids.items() if label != actual}


def _gain(candidate: Relabelling, confusion: Confusion, classes: list[int]) -> int:
    """How many more detections have the right id. 0 if a weak classifier could explain them."""
    corrected: Counter[int] = Counter()
    changed = spoiled = 0
    for (label, actual), count in confusion.items():
        if (new := candidate.ids.get(label, label)) != label:
            changed += count
            spoiled += count * (label == actual)
            corrected[label] += count * (new == actual)
    total = corrected.total()
    if total < max(_MIN_CORRECTED, _MIN_AGREEMENT * changed) or spoiled > _MAX_SPOILED * total:
        return 0
    # A weak model may call everything by one class, but never by an id that is no class.
    supporters = [label for label, count in corrected.items() if count >= _MIN_FOR_ONE_CLASS]
    return total - spoiled if len(supporters) > 1 or set(supporters) - set(classes) else 0
