"""Rules over keypoints. They are in the units of their boxes, with an optional visibility."""

from collections.abc import Iterator

import numpy as np

from detsan.detection.targets.boxes import name_box
from detsan.detection.targets.defect import Defect
from detsan.detection.targets.objects import Flags, Objects
from detsan.findings.wording import numbers

_MARGIN = 0.5  # of the box's size: limbs often reach past a box that was drawn by hand


def not_finite(objects: Objects, unexplained: Flags) -> Iterator[Defect]:
    keypoints = objects.keypoints
    if keypoints is None:
        return
    bad = _visible(objects) & ~np.isfinite(keypoints).all(2)

    def describe(row: int) -> str:
        number = int(bad[row].argmax())
        return f"keypoint {number} of {name_box(objects, row)} is {numbers(keypoints[row, number])}"

    if len(rows := np.flatnonzero(unexplained & bad.any(1))):
        yield Defect("keypoint-not-finite", rows, describe)


def outside_box(objects: Objects, unexplained: Flags) -> Iterator[Defect]:
    if objects.keypoints is None:
        return
    points, visible = objects.keypoints[..., :2], _visible(objects)
    near, far = objects.corners[:, None, :2], objects.corners[:, None, 2:]
    margin = _MARGIN * (far - near)
    inside = ((points >= near - margin) & (points <= far + margin)).all(2)
    is_apart = (visible.sum(1) >= 2) & ~(visible & inside).any(1)

    def describe(row: int) -> str:
        first = numbers(points[row, visible[row].argmax()])
        return f"every keypoint lies far outside {name_box(objects, row)}, the first at {first}"

    if len(rows := np.flatnonzero(unexplained & is_apart)):
        yield Defect("keypoint-box-mismatch", rows, describe)


def _visible(objects: Objects) -> Flags:
    """(N, K). Without a visibility, NaN and coordinates of 0 or less mark a missing keypoint."""
    assert objects.keypoints is not None
    if objects.keypoints.shape[2] > 2:
        return objects.keypoints[..., 2] > 0
    return np.asarray((objects.keypoints > 0).any(2))
