"""Applying the object rules in order, causes before symptoms."""

from collections.abc import Callable, Iterator

import numpy as np

from detsan.targets import boxes, conventions, labels, masks
from detsan.targets.defect import Defect
from detsan.targets.objects import Classes, Flags, Objects

# Each takes the objects and the rows that no earlier rule has explained.
_GEOMETRY_RULES: tuple[Callable[[Objects, Flags], Iterator[Defect]], ...] = (
    boxes.not_finite,
    conventions.wrong_units,
    conventions.wrong_format,
    boxes.degenerate,
    boxes.centre_on_edge,
    boxes.outside_image,
    masks.empty,
    masks.outside_box,
    boxes.duplicates,
)


def judge_objects(objects: Objects, classes: Classes | None = None) -> list[Defect]:
    """Every defect of these objects; a defect's rows are objects.

    One cause gives one defect: a box in the wrong format is not also outside its image.
    Conventions are judged over all the rows, so pass one batch or one annotation source at a time.
    """
    defects = []
    unexplained = np.ones(len(objects.boxes), dtype=bool)
    with np.errstate(all="ignore"):
        for rule in _GEOMETRY_RULES:
            for defect in list(rule(objects, unexplained)):
                defects.append(defect)
                if defect.severity != "note":
                    unexplained[defect.rows] = False
        defects += labels.judge_labels(objects, classes or Classes())
        defects += masks.not_binary(objects)
    return defects
