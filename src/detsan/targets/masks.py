"""Rules over per-object mask summaries."""

from collections.abc import Iterator

import numpy as np

from detsan.findings.wording import numbers
from detsan.targets.boxes import name_box
from detsan.targets.defect import Defect
from detsan.targets.objects import Flags, Objects

# Boxes drawn apart from their masks are a little off, and may be loose by any amount.
_SLACK_PX = 2.0
_MIN_SHARE_INSIDE = 0.7


def empty(objects: Objects, unexplained: Flags) -> Iterator[Defect]:
    if objects.masks is None:
        return
    if len(rows := np.flatnonzero(unexplained & (objects.masks.extent_xyxy[:, 2] == 0))):
        yield Defect(
            "mask-empty", rows, lambda row: f"the mask of {name_box(objects, row)} has no pixel"
        )


def outside_box(objects: Objects, unexplained: Flags) -> Iterator[Defect]:
    if objects.masks is None:
        return
    boxes, extents = objects.pixels_xyxy, objects.masks.extent_xyxy
    near = np.maximum(boxes[:, :2] - _SLACK_PX, extents[:, :2])
    far = np.minimum(boxes[:, 2:] + _SLACK_PX, extents[:, 2:])
    inside = np.maximum(far - near, 0) / (extents[:, 2:] - extents[:, :2])
    if len(rows := np.flatnonzero(unexplained & (inside.prod(1) < _MIN_SHARE_INSIDE))):
        yield Defect(
            "mask-box-mismatch",
            rows,
            lambda row: (
                f"a mask spans {numbers(extents[row])}, "
                f"but its box spans {numbers(boxes[row].round(1))}"
            ),
        )


def not_binary(objects: Objects) -> Iterator[Defect]:
    masks = objects.masks
    if masks is None or masks.value_range is None:
        return
    lowest, highest = masks.value_range[:, 0], masks.value_range[:, 1]
    odd = (lowest < 0) | (highest > 1)
    if masks.fractional is not None:
        odd |= masks.fractional
    if not odd.any():
        return
    rows = np.flatnonzero(odd)
    yield Defect(
        "mask-not-binary",
        rows,
        lambda row: _describe_values(lowest[row], highest[row]),
        help=_remedy(highest[rows[0]]),
    )


def _describe_values(lowest: float, highest: float) -> str:
    if (lowest, highest) == (0, 1):
        return "a mask holds values between 0 and 1, not only 0 and 1"
    return f"a mask holds values from {lowest:.4g} to {highest:.4g}, not only 0 and 1"


def _remedy(highest: float) -> str:
    if highest < 1:
        return "The masks seem to have been divided by 255. Keep them out of to_tensor."
    if highest > 1:
        return "Make each plane 0 or 1: masks = id_map == ids[:, None, None], or masks > 0."
    return ""
