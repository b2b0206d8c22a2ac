"""Putting a dataset's table before the object rules."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from detsan.datasets import Dataset
from detsan.datasets.table import NO_ID
from detsan.lint.faults import Fault
from detsan.targets import Classes, Defect, MaskSummaries, Objects, judge_objects
from detsan.targets.objects import Flags, Floats, Integers

_BACKGROUND = re.compile(r"[\W_]*(background|bg)[\W_]*", re.IGNORECASE)
# An object that the frame cuts off is often boxed whole. With less in view, the box is astray.
_LEAST_SHARE_IN_VIEW = 0.25
# Drawn apart from a sound box, a thin or rotated mask may differ from it.
_IN_DOUBT = ("mask-box-mismatch", "box-duplicate", "box-center-on-edge")


def judge_table(
    dataset: Dataset, judged: Flags, size_hw: Floats, extent_xyxy: Floats | None, in_view: Floats
) -> Iterator[Fault]:
    """The faults of the `judged` objects. `in_view` is the share of each box inside its image."""
    for rows in _sources_of_one_convention(dataset, judged):
        objects = Objects(
            boxes=dataset.objects.boxes[rows],
            image=dataset.objects.image[rows],
            image_size_hw=size_hw,
            convention=dataset.convention,
            labels=dataset.objects.label[rows],
            masks=None if extent_xyxy is None else MaskSummaries(extent_xyxy[rows]),
        )
        for defect in judge_objects(objects, _classes(dataset)):
            yield from _faults(dataset, _in_table(defect, rows), in_view)


def _sources_of_one_convention(dataset: Dataset, judged: Flags) -> Iterator[Integers]:
    """Each COCO file came from one export. One file an image is too little to judge a format by."""
    if dataset.format != "coco":
        yield np.flatnonzero(judged)
        return
    for source in range(len(dataset.sources)):
        yield np.flatnonzero(judged & (dataset.objects.source == source))


def _classes(dataset: Dataset) -> Classes:
    # YOLO has no background label, so its class 0 is a class under any name.
    first_is_zero = dataset.format == "coco" and dataset.category_ids[:1] == (0,)
    background = first_is_zero and bool(_BACKGROUND.fullmatch(dataset.class_names[0]))
    return Classes(len(dataset.class_names), background)


def _in_table(defect: Defect, rows: Integers) -> Defect:
    """A defect of some of the objects, with the rows of the whole table."""
    return replace(
        defect,
        rows=rows[defect.rows],
        describe=lambda row: defect.describe(int(np.searchsorted(rows, row))),
    )


def _faults(dataset: Dataset, defect: Defect, in_view: Floats) -> Iterator[Fault]:
    if defect.severity == "note":
        yield Fault(defect, "objects", left_out=False)
    elif defect.rule == "box-outside-image":
        astray = ~(in_view[defect.rows] >= _LEAST_SHARE_IN_VIEW)
        yield Fault(replace(defect, rows=defect.rows[astray], severity="error"), "objects")
        clipped = replace(
            defect,
            rows=defect.rows[~astray],
            describe=lambda row: f"{defect.describe(row)}; detsan clips it",
        )
        yield Fault(clipped, "objects", left_out=False)
    elif defect.rule == "label-out-of-range":
        yield Fault(_undeclared_class(dataset, defect), "objects")
    else:
        certain = defect.certainty == "proven" and defect.rule not in _IN_DOUBT
        yield Fault(replace(defect, severity="error") if certain else defect, "objects")


def _undeclared_class(dataset: Dataset, defect: Defect) -> Defect:
    """The defect in the file's own numbers, which are not the model's labels."""
    ids = dataset.category_ids
    unbroken = bool(ids) and ids[-1] - ids[0] + 1 == len(ids)
    known = f"the classes are {ids[0]} to {ids[-1]}" if unbroken else "no class has that id"

    def describe(row: int) -> str:
        category = dataset.objects.category_id[row]
        if category == NO_ID and dataset.format == "coco":
            return "an annotation's category_id is missing, or not among the categories"
        return f"an object has class {category}, but {known}"

    remedy = "Declare the class, or correct the object's."
    return replace(defect, describe=describe, help=remedy)
