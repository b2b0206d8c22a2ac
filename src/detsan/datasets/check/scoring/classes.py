"""Finds the dataset's class for each predicted class id."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import count

import numpy as np

from detsan.datasets import Dataset, text
from detsan.datasets.prediction_files import PredictionFile
from detsan.detection.scoring.evaluation import MAX_ID
from detsan.detection.targets.objects import Integers
from detsan.findings import Finding

_CLASSES_SHOWN = 8
_COCO_IDS = [n for n in range(1, 91) if n not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]


@dataclass(frozen=True)
class Numbering:
    """One way of reading the predicted class ids."""

    description: str  # completes "the class ids are read as ..."
    ids: Mapping[int, int] = field(default_factory=dict)  # the dataset's. Other ids stay
    is_expected: bool = True  # for this kind of file, so that nobody needs to be told

    def apply(self, labels: Integers) -> Integers:
        written, rows = np.unique(labels, return_inverse=True)
        return np.array([self.ids.get(n, n) for n in written.tolist()], dtype=np.int64)[rows]


def possible_numberings(dataset: Dataset, file: PredictionFile) -> list[Numbering]:
    """Return the numberings that the file's writer may have used, with the most likely first."""
    written = np.unique(file.labels)
    if by_name := _by_name(dataset, file.class_names, written.tolist()):
        return [Numbering("the names that the file gives them", by_name)]
    usual = Numbering("the dataset's ids")
    if file.convention.relative:
        usual = Numbering("the dataset's classes in order", _by_place(dataset, written.tolist(), 0))
    if file.class_names:
        description = f"{usual.description}, since the dataset has none of their names"
        return [replace(usual, description=description, is_expected=False)]
    others = list(_of_yolo_validators(dataset, file, written.tolist()))
    distinct: dict[bytes, Numbering] = {}
    for option in [usual, *others] if dataset.format == "coco" else [*others, usual]:
        distinct.setdefault(option.apply(written).tobytes(), option)
    options = list(distinct.values())
    return [n for n in options if np.isin(n.apply(written), dataset.category_ids).all()] or options


def _of_yolo_validators(
    dataset: Dataset, file: PredictionFile, written: list[int]
) -> Iterator[Numbering]:
    """Yield the numberings of `save_json`, where they cannot be a script's mistake."""
    if file.convention.relative or min(written, default=0) < 1:
        return
    if file.is_ultralytics_json:
        ids = _by_place(dataset, written, 1)
        yield Numbering("counting from 1, as Ultralytics writes them", ids, is_expected=False)
    # YOLOv5's file has no mark of its own, but an id past 80 is not one that is 1 too high.
    is_coco = len(dataset.category_ids) == len(_COCO_IDS) and set(written) <= set(_COCO_IDS)
    is_marked = file.is_ultralytics_json or (dataset.format == "yolo" and max(written) > 80)
    if is_coco and is_marked:
        ids = dict(zip(_COCO_IDS, dataset.category_ids, strict=True))
        yield Numbering("COCO's ids from 1 to 90", ids, is_expected=False)


def _by_place(dataset: Dataset, written: Iterable[int], first: int) -> dict[int, int]:
    """Count the dataset's classes from `first`. Past either end, the ids go on without gaps."""
    ids = dataset.category_ids
    if dataset.format == "yolo" or not ids:  # its ids are places, even if it leaves some out
        return {n: n - first for n in written}

    def at(place: int) -> int:
        if place < 0:
            return max(lowest + place, -MAX_ID)
        return ids[place] if place < len(ids) else min(highest + 1 + place - len(ids), MAX_ID)

    lowest, highest = min(ids), max(ids)
    return {n: at(n - first) for n in written}


def _by_name(dataset: Dataset, names: Mapping[int, str], written: list[int]) -> dict[int, int]:
    """Return the dataset's id for each of the file's, by name. Return {} if no name matches."""
    labels = zip(names, text.match_class_names([*names.values()], dataset.class_names), strict=True)
    if not (ids := {n: dataset.category_ids[label] for n, label in labels if label is not None}):
        return {}
    # Every other class gets an id that the dataset does not use.
    taken = set(dataset.category_ids)
    spare = (n for n in count(len(taken)) if n not in taken)
    return {n: ids[n] if n in ids else next(spare) for n in sorted({*names, *written})}


def with_notes_on_ids(finding: Finding, dataset: Dataset, file: PredictionFile) -> Finding:
    """Add to a finding about class ids what else may explain it."""
    if finding.rule != "prediction-labels" or file.class_names:
        return finding
    notes, changes = list(finding.notes), finding.evidence["ids"].items()
    if not dataset.traits.class_ids:
        ids = range(len(dataset.class_names)) if file.convention.relative else dataset.category_ids
        pairs = [f"{n} for {name}" for n, name in zip(ids, dataset.class_names, strict=True)]
        shown = ", ".join(pairs[:_CLASSES_SHOWN]) + ", ..." * (len(pairs) > _CLASSES_SHOWN)
        notes.append(f"The dataset's files give no ids, so detsan takes {shown}.")
    is_unmarked = dataset.format == "yolo" and not any(image.file for image in file.images)
    if is_unmarked and all(given == actual + 1 for given, actual in changes):
        notes.append(
            "Some versions of Ultralytics 8.3 count from 1 without writing file_name. If one of "
            "them wrote this file, your model's ids are right."
        )
    return replace(finding, notes=tuple(notes))
