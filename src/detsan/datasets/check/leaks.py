"""Finds images that are in two splits: the same file, a copy, or an augmented copy."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

import numpy as np

from detsan.datasets import Dataset
from detsan.datasets.check.faults import Fault, Purpose
from detsan.datasets.check.twin_search import Duplicates, TwinSearch
from detsan.detection.targets import Defect
from detsan.detection.targets.objects import Integers

_WHY_FOR_TEST = "The test score then includes an image used to train or select the model."


def find_leaks(dataset: Dataset, search: TwinSearch, purpose: Purpose) -> Iterator[Fault]:
    """Find the leaks. A fault's rows are in the later split, in the order train, val, test."""
    wanted = ("train", "val", "test") if purpose == "any" else ("train", "val")
    reported = np.zeros(len(dataset.images), bool)
    for first, second in combinations([name for name in wanted if name in dataset.splits], 2):
        earlier, later = dataset.splits[first], dataset.splits[second]
        shared = np.isin(dataset.images.first[later], dataset.images.first[earlier])
        faults = []
        if purpose == "any":  # training separates these itself, and says so
            listed = later[shared & ~reported[later]]
            faults.append(_listed_twice(first, second, listed, whole_split=bool(shared.all())))
        candidates = later[~reported[later] & ~shared]
        copies = search.copies(earlier, candidates)
        candidates = np.setdiff1d(candidates, np.fromiter(copies, np.int64))
        similar = {row: twin for row, (twin, _) in search.similar(earlier, candidates).items()}
        siblings = search.siblings(
            earlier, np.setdiff1d(candidates, np.fromiter(similar, np.int64))
        )
        faults.append(_duplicate_fault(dataset, first, second, copies, exact=True))
        faults.append(_duplicate_fault(dataset, first, second, similar, exact=False))
        faults.append(_sibling_fault(dataset, first, second, siblings))
        for fault in faults:
            reported[fault.defect.rows] = True
            yield fault


def _listed_twice(first: str, second: str, rows: Integers, whole_split: bool) -> Fault:
    subject = f"every image of {second}" if whole_split else f"an image of {second}"
    why = _WHY_FOR_TEST if second == "test" else ""
    defect = Defect("split-leak", rows, lambda _: f"{subject} is listed in {first} too", why=why)
    if whole_split and first == "val":  # a common way to fill in a missing test split
        defect = replace(defect, severity="note")
    return Fault(defect, "images", one_cause=whole_split)


def _duplicate_fault(
    dataset: Dataset, first: str, second: str, duplicate_of: Duplicates, exact: bool
) -> Fault:
    files, relation = dataset.images.file, "is a copy of" if exact else "shows the same picture as"
    defect = Defect(
        "split-leak",
        np.array(sorted(duplicate_of), np.int64),
        lambda row: f"{files[row]} in {second} {relation} {files[duplicate_of[row]]} in {first}",
        certainty="proven" if exact else "likely",
        why=_WHY_FOR_TEST if second == "test" else "",
    )
    return Fault(defect, "images", duplicate_of=duplicate_of)


def _sibling_fault(dataset: Dataset, first: str, second: str, siblings: Duplicates) -> Fault:
    files = dataset.images.file
    defect = Defect(
        "split-leak",
        np.array(sorted(siblings), np.int64),
        lambda row: (
            f"{files[row]} in {second} and {files[siblings[row]]} in {first} were made from one "
            "image: their names are the same before .rf."
        ),
        certainty="likely",
        why=_WHY_FOR_TEST if second == "test" else "",
    )
    return Fault(defect, "images", duplicate_of=siblings)
