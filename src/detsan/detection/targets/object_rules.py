"""Applying the object rules in order, causes before symptoms."""

from collections.abc import Callable, Iterator

import numpy as np

from detsan.detection.targets import boxes, conventions, keypoints, labels, masks
from detsan.detection.targets.defect import Defect
from detsan.detection.targets.objects import Classes, Flags, Objects
from detsan.findings import RULES

_MIN_FAST_PATH_PX = 2

# Each function takes the objects, and the rows that no earlier rule has explained.
OBJECT_RULES: dict[str, Callable[[Objects, Flags], Iterator[Defect]]] = {
    "box-not-finite": boxes.not_finite,
    "box-units": conventions.wrong_units,
    "box-format": conventions.wrong_format,
    "box-degenerate": boxes.degenerate,
    "box-center-on-edge": boxes.centre_on_edge,
    "box-outside-image": boxes.outside_image,
    "mask-empty": masks.empty,
    "mask-box-mismatch": masks.outside_box,
    "box-duplicate": boxes.duplicates,
    "keypoint-not-finite": keypoints.not_finite,
    "keypoint-box-mismatch": keypoints.outside_box,
}


def check_objects(objects: Objects, classes: Classes | None = None) -> list[Defect]:
    """Every defect of these objects; a defect's rows are objects.

    One cause gives one defect: a box in the wrong format is not also outside its image.
    Conventions are checked over all the rows, so pass one batch or one annotation file at a time.
    """
    defects = []
    unexplained = np.ones(len(objects.boxes), dtype=bool)
    with np.errstate(all="ignore"):
        use_fast_path = _fit_fast_path(objects)
        for name, rule in OBJECT_RULES.items():
            if use_fast_path and RULES[name].fast_path_may_skip:
                continue
            for defect in list(rule(objects, unexplained)):
                defects.append(defect)
                if defect.severity != "note":
                    unexplained[defect.rows] = False
        defects += labels.check_labels(objects, classes or Classes())
        defects += masks.not_binary(objects)
    return defects


def _fit_fast_path(objects: Objects) -> bool:
    """Whether all boxes are large enough, lie inside their images and fit their masks.

    This is true of nearly every training batch, and is much faster to test than the rules.
    """
    corners = objects.pixels_xyxy
    if not len(corners) or not corners.min() >= 0:
        return False
    far = corners[:, 2:]
    if not (far - corners[:, :2]).min() > _MIN_FAST_PATH_PX:
        return False
    if not (objects.canvas_xyxy[:, 2:] - far).min() >= 0:
        return False
    return objects.masks is None or bool(np.abs(corners - objects.masks.extent_xyxy).max() <= 1)
