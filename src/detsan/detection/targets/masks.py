"""Summaries of each object's mask, and the rules that check them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detsan.detection.arrays import Flags, Floats
from detsan.detection.boxes import box_sizes
from detsan.detection.targets.objects import Defect, MaskSummaries, Objects
from detsan.findings.wording import numbers

# A box that was annotated separately from its mask may be slightly too small, or larger by any
# amount.
_SLACK_PX = 2.0
_MIN_SHARE_INSIDE = 0.7


@dataclass(frozen=True)
class IdMap:
    """The masks of one image as one (H, W) plane, in which object n has the value n + 1."""

    ids: Any
    count: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.count, *self.ids.shape


def extents_from_projections(rows: Flags, columns: Flags) -> Floats:
    """Return the box around each mask, given which rows (N, H) and columns (N, W) have pixels."""
    extents = np.zeros((len(rows), 4))
    if rows.size and columns.size:
        extents[:, 0], extents[:, 1] = columns.argmax(1), rows.argmax(1)
        extents[:, 2] = columns.shape[1] - columns[:, ::-1].argmax(1)
        extents[:, 3] = rows.shape[1] - rows[:, ::-1].argmax(1)
        extents *= rows.any(1, keepdims=True)
    return extents


def summarize_projections(projections: Sequence[Any], counts: Sequence[int]) -> MaskSummaries:
    """Build summaries from each image's `Arrays.project` result, or None if it has no masks."""
    forms = {each and tuple(part.shape[1:] for part in each) for each in projections}
    if len(forms) == 1 and projections[0]:  # images of one size need only one pass
        joined = [np.concatenate(parts) for parts in zip(*projections, strict=True)]
        table = _summary_rows(joined, sum(counts))
    else:
        table = np.concatenate(list(map(_summary_rows, projections, counts)))
    return MaskSummaries(table[:, :4], table[:, 4:6], table[:, 6] > 0)


def _summary_rows(projection: list[NDArray[Any]] | None, count: int) -> Floats:
    """(N, 7): extent, lowest value, highest value, and whether there are fractions."""
    if projection is None:
        return np.full((count, 7), np.nan)
    rows, columns, *signed = projection
    table = np.zeros((count, 7))
    table[:, :4] = extents_from_projections(rows != 0, columns != 0)
    table[:, 5] = rows.max(1)
    if signed:
        table[:, 4], table[:, 6] = signed
    return table


def empty(objects: Objects, unexplained: Flags) -> Iterator[Defect]:
    if objects.masks is None:
        return
    if len(rows := np.flatnonzero(unexplained & (objects.masks.extent_xyxy[:, 2] == 0))):
        yield Defect(
            "mask-empty", rows, lambda row: f"the mask of {objects.name_box(row)} has no pixel"
        )


def outside_box(objects: Objects, unexplained: Flags) -> Iterator[Defect]:
    if objects.masks is None:
        return
    boxes, extents = objects.pixels_xyxy, objects.masks.extent_xyxy
    near = np.maximum(boxes[:, :2] - _SLACK_PX, extents[:, :2])
    far = np.minimum(boxes[:, 2:] + _SLACK_PX, extents[:, 2:])
    inside = np.maximum(far - near, 0) / box_sizes(extents)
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
    non_binary = (lowest < 0) | (highest > 1)
    if masks.fractional is not None:
        non_binary |= masks.fractional
    if not non_binary.any():
        return
    rows = np.flatnonzero(non_binary)
    yield Defect(
        "mask-not-binary",
        rows,
        lambda row: _describe_values(lowest[row], highest[row]),
        help=_help_for(highest[rows[0]]),
    )


def _describe_values(lowest: float, highest: float) -> str:
    if (lowest, highest) == (0, 1):
        return "a mask holds values between 0 and 1, not only 0 and 1"
    return f"a mask holds values from {lowest:.4g} to {highest:.4g}, not only 0 and 1"


def _help_for(highest: float) -> str:
    if highest < 1:
        return "The masks seem to have been divided by 255. Keep them out of to_tensor."
    if highest > 1:
        return "Make each plane 0 or 1: masks = id_map == ids[:, None, None], or masks > 0."
    return ""
