"""Finding the samples that could explain a fault, when its value cannot be traced to one."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from detsan.sanitizer.attribution.layout import Layout
from detsan.sanitizer.recording.readback import all_finite, plain

_MAJORITY_SHARE = 0.75
_EXTREME_RATIO = 8.0  # times the largest value of any other sample
_ABSURD = 1e9  # more than the area of any image


def with_non_finite_values(layout: Layout) -> set[int]:
    return {n for n in range(layout.size) if not all_finite(layout.tensors_of(n))}


def without_objects(layout: Layout) -> set[int]:
    if counts := {position: len(boxes) for position, boxes in layout.boxes()}:
        return {position for position, count in counts.items() if not count}
    # The targets may not be boxes. They may be points, for example.
    tables = [rows for rows in layout.object_tables() if not rows.stacked]
    if not tables:  # in a batch of one, torch's own collate function stacks any number of rows
        is_empty = any(rows.tensor.shape[1:2] == (0,) for rows in layout.rows)
        return {0} if is_empty and layout.size == 1 else set()
    return set(range(layout.size)) - {owner for rows in tables for owner in rows.owners.tolist()}


def with_flat_boxes(layout: Layout) -> set[int]:
    """The samples that have a box with no width or no height."""
    boxes = dict(layout.boxes())
    every = np.concatenate([np.zeros((0, 4)), *boxes.values()])
    # The majority of boxes decides whether the last two columns hold a corner or a size.
    are_corners = (every[:, 2:] >= every[:, :2]).all(1).sum() > _MAJORITY_SHARE * len(every)
    return {n for n, own in boxes.items() if (own[:, 2:] - are_corners * own[:, :2] <= 0).any()}


def has_extreme_values(layout: Layout, position: int) -> bool:
    """Whether this sample has far larger values than the others. True in a batch of one."""
    peaks = [_peak(layout.tensors_of(n)) for n in range(layout.size)]
    return peaks.pop(position) > _EXTREME_RATIO * max(peaks, default=0)


def _peak(tensors: Sequence[Tensor]) -> float:
    """That of the image. Ids, areas and boxes vary widely, so they count only if absurd."""
    peaks = {t: float(plain(t).cpu().double().abs().max()) for t in tensors if t.numel()}
    image_dim = max((t.dim() for t in peaks), default=0)
    counted = (
        peak
        for t, peak in peaks.items()
        if t.dim() == image_dim or (t.is_floating_point() and peak > _ABSURD)
    )
    return max(counted, default=0)
