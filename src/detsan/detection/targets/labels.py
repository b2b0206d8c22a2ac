"""Rules for class labels."""

from collections.abc import Iterator

import numpy as np

from detsan.detection.targets.defect import Defect
from detsan.detection.targets.objects import Classes, Objects
from detsan.findings import Finding, counted


def describe_unknown_class(label: int, count: int) -> Finding:
    return Finding(
        "label-out-of-range",
        f"class {label}, and the model has {counted(count, 'class')}",
        help=f"Classes count from 0, so the last one is {count - 1}. Subtract 1 from labels that "
        "count from 1, or give the model more classes.",
    )


def check_labels(objects: Objects, classes: Classes) -> Iterator[Defect]:
    labels = objects.labels
    if labels is None:
        return
    count = classes.count
    if not len(labels) or (labels.min() >= classes.background and labels.max() < (count or np.inf)):
        return

    def describe(row: int) -> str:
        if count is None:
            return f"label {labels[row]} is negative"
        valid = f"{int(classes.background)} to {count - 1}"
        background = ", and 0 for the background" if classes.background else ""
        return f"label {labels[row]} is not a class: the labels are {valid}{background}"

    unknown = labels < 0 if count is None else (labels < 0) | (labels >= count)
    if unknown.any():
        yield Defect("label-out-of-range", np.flatnonzero(unknown), describe)
    if classes.background and len(rows := np.flatnonzero(labels == 0)):
        yield Defect(
            "label-is-background", rows, lambda _: "an object has label 0, which means background"
        )
