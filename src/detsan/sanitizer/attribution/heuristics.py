"""Samples that are odd in just the way that explains a fault, where its value leads to none."""

from collections.abc import Iterator

from torch import Tensor

from detsan.sanitizer.attribution.layout import Layout
from detsan.sanitizer.recording.readback import all_finite, plain

_BOX_WIDTHS = (4, 5, 6)  # alone, after a class, or after a position and a class
_OUTSIZED = 8.0  # times the largest value of any other sample


def with_non_finite_values(layout: Layout) -> set[int]:
    return {n for n in range(layout.size) if not all_finite(layout.tensors_of(n))}


def without_objects(layout: Layout) -> set[int]:
    tables = [rows for rows in layout.object_tables() if not rows.stacked]
    owners = {owner for rows in tables for owner in rows.owners.tolist()}
    return set(range(layout.size)) - owners if tables else set()


def with_flat_boxes(layout: Layout) -> set[int]:
    """A box with no width or height. Most rows say whether the table holds corners or sizes."""
    found = set()
    for boxes, owners in _boxes(layout):
        spans = boxes[:, 2:] - boxes[:, :2]
        are_corners = (spans >= 0).all(1).float().mean() > 0.75
        found |= set(owners[((spans if are_corners else boxes[:, 2:]) <= 0).any(1)].tolist())
    return found


def has_extreme_values(layout: Layout, position: int) -> bool:
    """Whether it holds values far larger than the others do. A lone sample may."""
    peaks = [
        max(
            (float(plain(t).double().abs().max()) for t in layout.tensors_of(n) if t.numel()),
            default=0,
        )
        for n in range(layout.size)
    ]
    return peaks.pop(position) > _OUTSIZED * max(peaks, default=0)


def _boxes(layout: Layout) -> Iterator[tuple[Tensor, Tensor]]:
    """Padded tables are left out, as their padding has no width either."""
    for rows in layout.object_tables():
        table = rows.tensor
        is_table = table.dim() == 2 and table.shape[1] in _BOX_WIDTHS and not table.is_meta
        if is_table and table.is_floating_point() and len(table):
            yield plain(table)[:, -4:].cpu(), rows.owners
