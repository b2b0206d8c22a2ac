"""Finds pictures that are in one split several times, and groups them for the hold-out split."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from detsan.datasets import Dataset
from detsan.datasets.check.faults import Fault
from detsan.datasets.check.twin_search import Duplicates, TwinSearch
from detsan.detection.targets import Defect
from detsan.detection.targets.objects import Flags, Floats, Integers, Objects
from detsan.detection.targets.overlaps import overlapping_pairs
from detsan.findings import counted

_SAME_BOX_IOU = 0.7  # two people's boxes around one object overlap at least this much
_STEPS_PER_SIDE = 32  # boxes whose edges differ by less than a step overlap more than that
_INVALID_BOX_STEP = 1e-5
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
    boxes, other_boxes = (_relative_xyxy(dataset, size_hw, rows) for rows in (own, other))
    labels, other_labels = dataset.objects.label[own], dataset.objects.label[other]
    if np.array_equal(boxes, other_boxes, equal_nan=True) and (labels == other_labels).all():
        return ""
    pairs = (boxes, other_boxes), (other_boxes, boxes)
    if misplaced := max(_count_unmatched(*pair, 0 * labels, 0 * labels) for pair in pairs):
        return f"they place {counted(misplaced, 'object')} differently"
    renamed = _count_unmatched(boxes, other_boxes, labels, other_labels)
    return f"they give {counted(renamed, 'object')} different classes" if renamed else ""


def _count_unmatched(
    boxes: Floats, others: Floats, labels: Integers, other_labels: Integers
) -> int:
    """Count the boxes for which `others` has none with the same label in the same place."""
    keys = np.column_stack([_rounded(np.vstack([boxes, others])), np.r_[labels, other_labels]])
    # Matching rounded boxes first keeps a pile of boxes from being compared pair by pair.
    _, cells = np.unique(
        np.ascontiguousarray(keys).view(f"V{keys[0].nbytes}").ravel(), return_inverse=True
    )
    other_cells, distinct = np.unique(cells[len(boxes) :], return_index=True)
    rest = np.flatnonzero(~np.isin(cells[: len(boxes)], other_cells))
    matched: Flags = np.zeros(len(rest), bool)
    for rows, columns, _ in overlapping_pairs(boxes[rest], others[distinct], _SAME_BOX_IOU):
        matched[rows[labels[rest[rows]] == other_labels[distinct[columns]]]] = True
    return int(np.count_nonzero(~matched))


def _rounded(boxes_xyxy: Floats) -> Floats:
    """Return a key for each box: its edges in steps that depend on its size, and those steps."""
    sides = boxes_xyxy[:, 2:] - boxes_xyxy[:, :2]
    steps = np.exp2(np.floor(np.log2(sides))) / _STEPS_PER_SIDE
    steps[~(np.isfinite(steps) & (steps > 0)).all(1)] = _INVALID_BOX_STEP
    edges = np.rint(boxes_xyxy / np.tile(steps, 2)) + 0.0  # adding 0 turns -0 into 0
    return np.hstack([np.nan_to_num(edges, nan=np.inf), steps])


def _relative_xyxy(dataset: Dataset, size_hw: Floats, rows: Integers) -> Floats:
    """Return boxes as fractions of their image, since a twin may have been resized."""
    images = dataset.objects.image[rows]
    corners = Objects(dataset.objects.boxes[rows], images, size_hw, dataset.convention).pixels_xyxy
    return np.asarray(corners / np.tile(size_hw[images, ::-1], 2))


def _groups(count: int, pairs: Iterable[tuple[int, int]]) -> Integers:
    """Give each row the lowest row that it is connected to by `pairs`."""
    groups, ends = np.arange(count), np.array(list(pairs), np.int64).reshape(-1, 2)
    while np.ptp(groups[ends], axis=1).any():
        np.minimum.at(groups, groups[ends].max(1), groups[ends].min(1))
        while (groups != groups[groups]).any():
            groups = groups[groups]
    return groups
