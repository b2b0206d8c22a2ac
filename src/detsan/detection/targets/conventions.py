"""Rules that check many boxes at once: are they in the units and the format that is expected?"""

from collections.abc import Iterator
from typing import get_args

import numpy as np

from detsan.detection.targets.boxes import name_box, overshoot
from detsan.detection.targets.defect import Defect
from detsan.detection.targets.objects import (
    BoxConvention,
    BoxFormat,
    Flags,
    Floats,
    Objects,
    to_xyxy,
)

FORMAT_NAMES = {"xyxy": "x1, y1, x2, y2", "xywh": "x, y, w, h", "cxcywh": "cx, cy, w, h"}

_RELATIVE_LIMIT = 1.05  # rounding can take relative boxes a little over 1
_MIN_IMAGE_PX = 16
_MIN_MISFITS = 3  # fewer than this are single bad boxes, not a wrong format
_MISFIT_SHARE = 0.25
_FIT_SHARE = 0.98
_MAJORITY_SHARE = 0.85
_EDGE_SLACK_SHARE = 0.15  # of the mask's size


def are_pixels(boxes: Floats) -> Flags:
    """Which boxes cannot be in 0..1. One stray value is one bad box, not a change of units."""
    return np.asarray((np.abs(boxes) > 2).sum(1) >= 3)


def wrong_units(objects: Objects, unexplained: Flags) -> Iterator[Defect]:
    """Boxes in the wrong unit, in images where every box has that unit."""
    if objects.convention.relative:
        in_other_unit = are_pixels(objects.boxes)
        units, expected = "pixels", "0..1"
    else:
        in_other_unit = np.asarray((np.abs(objects.boxes) <= _RELATIVE_LIMIT).all(1))
        if not in_other_unit.any():
            return
        # Whole numbers are pixels: a box clipped to nothing, or one pixel in the corner.
        in_other_unit &= ~(objects.canvas_xyxy.min(1) < _MIN_IMAGE_PX)
        fractions = in_other_unit & (objects.boxes != objects.boxes.round()).any(1)
        in_other_unit &= np.isin(objects.image, objects.image[fractions])
        units, expected = "0..1", "pixels"
    ordinary_images = objects.image[unexplained & ~in_other_unit]
    if len(
        rows := np.flatnonzero(
            unexplained & in_other_unit & ~np.isin(objects.image, ordinary_images)
        )
    ):
        yield Defect(
            "box-units",
            rows,
            lambda row: f"{name_box(objects, row)} is in {units} where {expected} is expected",
        )


def wrong_format(objects: Objects, unexplained: Flags) -> Iterator[Defect]:
    """Boxes that fit their masks, or else their images, only when read in another format."""
    expected = objects.convention.format
    for evidence, fits in (("masks", _fit_masks), ("images", fit_images)):
        checked = unexplained & _has_mask(objects) if evidence == "masks" else unexplained
        total = np.count_nonzero(checked)
        if not total:
            continue
        misfits = np.count_nonzero(checked & ~fits(objects, objects.corners))
        if misfits < max(1 if evidence == "masks" else _MIN_MISFITS, _MISFIT_SHARE * total):
            if evidence == "masks":
                return  # the masks confirm the boxes, whatever the images' sizes say
            continue
        for actual in _others(expected):
            fitting = checked & fits(objects, to_xyxy(objects.boxes, actual))
            if np.count_nonzero(fitting) >= _FIT_SHARE * total:
                yield _format_defect(objects, unexplained, actual, evidence)
                return


def is_other_format(count: int, fit_as_expected: int, fit_otherwise: int) -> bool:
    """Whether so many boxes fit only in another format that it is not a few bad boxes."""
    enough = max(_MIN_MISFITS, _MISFIT_SHARE * count)
    return fit_otherwise - fit_as_expected >= enough and fit_otherwise >= _MAJORITY_SHARE * count


def describe_convention(convention: BoxConvention) -> str:
    return f"{FORMAT_NAMES[convention.format]} in {'0..1' if convention.relative else 'pixels'}"


def _format_defect(objects: Objects, rows: Flags, actual: BoxFormat, evidence: str) -> Defect:
    expected = objects.convention.format
    message = (
        f"boxes are {FORMAT_NAMES[actual]} where {FORMAT_NAMES[expected]} is expected: "
        f"only then do they fit their {evidence}"
    )
    return Defect(
        "box-format",
        np.flatnonzero(rows),
        lambda _: message,
        certainty="proven" if evidence == "masks" else "likely",
        help=f'Convert them where they are read: box_convert(boxes, "{actual}", "{expected}").',
    )


def _others(expected: BoxFormat) -> list[BoxFormat]:
    return [other for other in get_args(BoxFormat) if other != expected]


def _has_mask(objects: Objects) -> Flags:
    if objects.masks is None:
        return np.zeros(len(objects.boxes), dtype=bool)
    return objects.masks.extent_xyxy[:, 2] > 0


def fit_images(objects: Objects, corners: Floats) -> Flags:
    past, allowed = overshoot(objects, corners)
    # A crop can leave a box of zero size. Only a negative size suggests another format.
    not_inverted = (corners[:, 2] >= corners[:, 0]) & (corners[:, 3] >= corners[:, 1])
    return not_inverted & ~(past > allowed)


def _fit_masks(objects: Objects, corners: Floats) -> Flags:
    assert objects.masks is not None
    boxes, extents = objects.in_pixels(corners), objects.masks.extent_xyxy
    sizes = extents[:, 2:] - extents[:, :2]
    allowed = np.maximum(1.5, _EDGE_SLACK_SHARE * sizes)
    return np.asarray((np.abs(boxes - extents) <= allowed[:, [0, 1, 0, 1]]).all(1))
