"""Applying the object rules in order, causes before symptoms."""

from collections.abc import Callable, Iterator

import numpy as np

from detsan.targets import boxes, conventions, labels, masks
from detsan.targets.defect import Defect
from detsan.targets.objects import Classes, Flags, Objects

_FAIR_PX = 2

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


def check_objects(objects: Objects, classes: Classes | None = None) -> list[Defect]:
    """Every defect of these objects; a defect's rows are objects.

    One cause gives one defect: a box in the wrong format is not also outside its image.
    Conventions are checked over all the rows, so pass one batch or one annotation source at a time.
    """
    defects = []
    unexplained = np.ones(len(objects.boxes), dtype=bool)
    with np.errstate(all="ignore"):
        for rule in (boxes.duplicates,) if _are_plain(objects) else _GEOMETRY_RULES:
            for defect in list(rule(objects, unexplained)):
                defects.append(defect)
                if defect.severity != "note":
                    unexplained[defect.rows] = False
        defects += labels.check_labels(objects, classes or Classes())
        defects += masks.not_binary(objects)
    return defects


def _are_plain(objects: Objects) -> bool:
    """Boxes of a fair size, inside their images and tight round their masks.

    Nearly every training batch is so, and this takes a fraction of the time that the rules do.
    """
    corners = objects.pixels_xyxy
    if not len(corners) or not corners.min() >= 0:
        return False
    far = corners[:, 2:]
    if not (
        (far - corners[:, :2]).min() > _FAIR_PX and (objects.canvas_xyxy[:, 2:] - far).min() >= 0
    ):
        return False
    return objects.masks is None or bool(np.abs(corners - objects.masks.extent_xyxy).max() <= 1)
