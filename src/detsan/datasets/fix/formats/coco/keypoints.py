"""Reads the keypoints of COCO's annotations and categories."""

from typing import Any

import numpy as np

from detsan.datasets.fix.skeleton import Skeleton
from detsan.datasets.formats.yolo.keypoints import with_visibility
from detsan.detection.targets.objects import Floats


def keypoints_of(annotation: dict[str, Any]) -> Floats:
    """Return (K, 3) values, with K = 0 if there are none. Raises ValueError if unreadable."""
    try:
        values = np.array(annotation.get("keypoints") or [], float).reshape(-1, 3)
    except (TypeError, ValueError, OverflowError):
        raise ValueError("they are not a list of x, y and visibility") from None
    return with_visibility(values.ravel().tolist(), (len(values), 3))


def skeleton_of(category: dict[str, Any], usual_count: int) -> Skeleton:
    """`usual_count` is the number of keypoints to take if the category names none."""
    names = category.get("keypoints")
    names = tuple(map(str, names)) if isinstance(names, list) else ()
    return Skeleton(len(names) or usual_count, names, category.get("skeleton"))
