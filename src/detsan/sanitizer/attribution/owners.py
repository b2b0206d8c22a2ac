"""Which samples of a batch explain a fault, from their values and with nothing run again."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from detsan.detection.boxes import box_sizes
from detsan.sanitizer.attribution.layout import Layout
from detsan.sanitizer.recording.readback import all_finite, plain
from detsan.sanitizer.recording.trees import SMALL

_MAX_TABLE_COLUMNS = 64

_EXTREME_RATIO = 8.0  # times the largest value of any other sample
_ABSURD = 1e9  # more than the area of any image


def owners_of_index(
    layout: Layout, index: Tensor, offending: Tensor, axis_size: int, image_sides: set[int]
) -> set[int]:
    """Return the samples whose targets gave the offending entries of `index`.

    An index comes from a column of the targets: a class, a relative coordinate times the grid size,
    or a pixel coordinate divided by the stride. A column matches only if it also explains the valid
    entries. The result is empty unless all matching columns point to the same samples.
    """
    index, offending = plain(index).flatten().cpu(), offending.flatten().cpu()
    every, wanted = index.unique().double(), index[offending].unique().double()
    candidates = set()
    for column, owners in _columns(layout):
        whole = bool((column == column.round()).all())
        scales = {axis_size / side for side in image_sides} | {1 if whole else axis_size}
        for scale in scales:
            for derived in ((column * scale).floor(), (column * scale).trunc()):
                if torch.isin(every, derived.double()).all():
                    candidates.add(frozenset(owners[torch.isin(derived.double(), wanted)].tolist()))
    return set(candidates.pop()) if len(candidates) == 1 else set()


def owners_of_label(layout: Layout, offending: Tensor, class_count: int) -> set[int]:
    """Return the samples with an offending label, in a column that otherwise holds classes."""
    wanted = offending.cpu().unique().double()
    candidates = set()
    for column, owners in _columns(layout):
        holds = torch.isin(column.double(), wanted)
        others = column[~holds]
        if (
            holds.any()
            and ((others == others.round()) & (others >= 0) & (others < class_count)).all()
        ):
            candidates.add(frozenset(owners[holds].tolist()))
    return set(candidates.pop()) if len(candidates) == 1 else set()


def owners_by_position(layout: Layout, offending: Tensor) -> set[int]:
    """Return the offending entries' samples, if an axis has one entry per sample or per object."""
    if not offending.dim():
        return set()
    offending = offending.cpu()
    tables = [rows for rows in layout.object_tables() if not rows.stacked]
    if offending.dim() <= 2:
        for rows in tables:
            for axis in range(offending.dim()):
                if offending.shape[axis] == len(rows.owners) > 0:
                    return set(rows.owners[_along(offending, axis)].tolist())
    if len(offending) == layout.size:
        return set(_along(offending, 0).nonzero().flatten().tolist())
    return set()


def owners_by_image_index(layout: Layout, args: Sequence[Any], offending: Tensor) -> set[int]:
    """Return the images that go with the offending entries of `output[image, :, row, column]`."""
    source, indices = args[:2]
    if not isinstance(indices, list | tuple) or source.dim() < 3 or len(source) != layout.size:
        return set()
    images = indices[0]
    if images is None or images.dtype == torch.bool or images.shape != offending.shape:
        return set()
    owners = set(images[offending].tolist())
    return owners if owners <= set(range(layout.size)) else set()


def _along(flags: Tensor, axis: int) -> Tensor:
    return flags.movedim(axis, 0).reshape(flags.shape[axis], -1).any(1)


def _columns(layout: Layout) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each column of the targets, with the position of each row's sample."""
    for rows in layout.object_tables():
        table, owners = plain(rows.tensor), rows.owners
        if not table.numel() or table.numel() > 16 * SMALL or table.dim() > 3:
            continue
        if table.dim() == 3:  # padded: (samples, objects, fields)
            table, owners = table.flatten(0, 1), owners.repeat_interleave(table.shape[1])
        table = table.reshape(len(table), -1).cpu()
        table = table if table.is_floating_point() else table.double()
        if table.shape[1] <= _MAX_TABLE_COLUMNS:
            for number, column in enumerate(table.T):
                if number != rows.position_column:
                    yield column, owners
        if rows.stacked and table.shape[1] > 1 and rows.tensor.dim() == 2:  # padded labels
            yield table.flatten(), owners.repeat_interleave(table.shape[1])


def with_non_finite_values(layout: Layout) -> set[int]:
    return {n for n in range(layout.size) if not all_finite(layout.tensors_of(n))}


def without_objects(layout: Layout) -> set[int]:
    boxes = layout.detections.boxes() if layout.detections else []
    if any(each is not None for each in boxes):
        return {n for n, each in enumerate(boxes) if each is not None and not len(each)}
    # The targets may not be boxes. They may be points, for example.
    tables = [rows for rows in layout.object_tables() if not rows.stacked]
    if not tables:  # in a batch of one, torch's own collate function stacks any number of rows
        is_empty = any(rows.tensor.shape[1:2] == (0,) for rows in layout.rows)
        return {0} if is_empty and layout.size == 1 else set()
    return set(range(layout.size)) - {owner for rows in tables for owner in rows.owners.tolist()}


def with_flat_boxes(layout: Layout) -> set[int]:
    """Return the samples that have a box with no width or no height."""
    if (objects := layout.objects) is None:
        return set()
    return set(objects.images_of((box_sizes(objects.corners) <= 0).any(1)))


def has_extreme_values(layout: Layout, position: int) -> bool:
    """Whether this sample has far larger values than the others. True in a batch of one."""
    peaks = [_peak(layout.tensors_of(n)) for n in range(layout.size)]
    return peaks.pop(position) > _EXTREME_RATIO * max(peaks, default=0)


def _peak(tensors: Sequence[Tensor]) -> float:
    """Return the image's largest value. Ids, areas and boxes count only if they are absurd."""
    peaks = {t: float(plain(t).cpu().double().abs().max()) for t in tensors if t.numel()}
    image_dim = max((t.dim() for t in peaks), default=0)
    counted = (
        peak
        for t, peak in peaks.items()
        if t.dim() == image_dim or (t.is_floating_point() and peak > _ABSURD)
    )
    return max(counted, default=0)
