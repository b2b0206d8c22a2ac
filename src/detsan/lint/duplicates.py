"""Finds pictures that are in one split several times, and groups them for the hold-out split."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from pycocotools import mask as rle

from detsan.datasets import Dataset
from detsan.findings import counted
from detsan.lint.faults import Fault
from detsan.lint.twin_search import Duplicates, TwinSearch
from detsan.targets import Defect
from detsan.targets.objects import Floats, Integers, Objects

_SAME_BOX_IOU = 0.7  # two people's boxes around one object overlap at least this much
_WHY_DISAGREE = "The model is taught two answers for one picture, so at least one is wrong."
_HELP_DISAGREE = "Keep the copy whose labels are right."


class Twins(NamedTuple):
    faults: list[Fault]
    groups: Integers  # (M,) the lowest row among each image's twins and augmented copies


def find_twins(dataset: Dataset, search: TwinSearch, size_hw: Floats) -> Twins:
    """Search each split. Augmented copies are grouped, but not reported: they are intended."""
    copies: Duplicates = {}
    similar: Duplicates = {}
    augmented: list[tuple[int, int]] = []
    for rows in dataset.splits.values():
        copies |= search.copies(rows, rows)
        siblings = search.siblings(rows, rows)
        augmented += siblings.items()
        rest = np.setdiff1d(rows, np.fromiter(copies, np.int64))
        for row, (twin, likeness) in search.similar(rest, rest).items():
            if likeness == "mirrored" or siblings.get(row, row) == siblings.get(twin, twin):
                augmented.append((row, twin))
            else:
                similar[row] = twin
    faults = [*_faults(dataset, size_hw, copies, True), *_faults(dataset, size_hw, similar, False)]
    groups = _groups(len(dataset.images), [*copies.items(), *similar.items(), *augmented])
    return Twins(faults, groups)


def _faults(dataset: Dataset, size_hw: Floats, twin_of: Duplicates, exact: bool) -> Iterator[Fault]:
    files, relation = dataset.images.file, "is a copy of" if exact else "shows the same picture as"
    differences = {row: _difference(dataset, size_hw, row, twin) for row, twin in twin_of.items()}

    def describe(row: int) -> str:
        labels = f", and their labels disagree: {differences[row]}" if differences[row] else ""
        return f"{files[row]} {relation} {files[twin_of[row]]}{labels}"

    for disagree in (True, False):
        defect = Defect(
            "image-duplicate",
            np.array(
                sorted(row for row in twin_of if bool(differences[row]) == disagree), np.int64
            ),
            describe,
            certainty="proven" if exact else "likely",
            why=_WHY_DISAGREE if disagree else "",
            help=_HELP_DISAGREE if disagree else "",
        )
        yield Fault(defect, "images", duplicate_of=twin_of)


def _difference(dataset: Dataset, size_hw: Floats, image: int, twin: int) -> str:
    """Say how the objects of two images differ. Return "" if they agree."""
    own, other = dataset.objects_of(image), dataset.objects_of(twin)
    if len(own) != len(other):
        return f"it has {counted(len(own), 'object')}, and the other has {len(other):,}"
    if not len(own):
        return ""
    boxes, other_boxes = (_relative_xywh(dataset, size_hw, rows) for rows in (own, other))
    fits = rle.iou(boxes, other_boxes, [0] * len(other)) >= _SAME_BOX_IOU
    fits |= np.isclose(boxes[:, None], other_boxes, equal_nan=True).all(2)  # invalid boxes
    if misplaced := max(np.count_nonzero(~fits.any(axis)) for axis in (0, 1)):
        return f"they place {counted(int(misplaced), 'object')} differently"
    fits &= dataset.objects.label[own, None] == dataset.objects.label[other]
    renamed = int(np.count_nonzero(~fits.any(1)))
    return f"they give {counted(renamed, 'object')} different classes" if renamed else ""


def _relative_xywh(dataset: Dataset, size_hw: Floats, rows: Integers) -> Floats:
    """Return boxes as fractions of their image, since a twin may have been resized."""
    images = dataset.objects.image[rows]
    corners = Objects(dataset.objects.boxes[rows], images, size_hw, dataset.convention).pixels_xyxy
    corners = corners / np.tile(size_hw[images, ::-1], 2)
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])


def _groups(count: int, pairs: Iterable[tuple[int, int]]) -> Integers:
    """Give each row the lowest row that it is connected to by `pairs`."""
    groups, ends = np.arange(count), np.array(list(pairs), np.int64).reshape(-1, 2)
    while np.ptp(groups[ends], axis=1).any():
        np.minimum.at(groups, groups[ends].max(1), groups[ends].min(1))
        while (groups != groups[groups]).any():
            groups = groups[groups]
    return groups
