"""Finding which sample each part of a batch belongs to, when the batch's format is unknown.

A batch may be a list with one item per sample, a tensor stacked along its first axis, or a table
with one row per object. The adapters say which image each row of such a table belongs to.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from detsan.detection.adapters import DetectionBatch, parse_batch
from detsan.detection.adapters.tables import named_positions, table_positions
from detsan.detection.images import ImageShape, images_among
from detsan.detection.targets import Objects
from detsan.detection.targets.conventions import ConventionInference
from detsan.sanitizer.recording.readback import plain
from detsan.sanitizer.recording.trees import children, rebuild, tensors_in

_NO_IMAGE = ImageShape((3, 0, 0))  # tells an adapter the number of samples


@dataclass(frozen=True)
class Rows:
    """A tensor with one row per sample or one row per object."""

    tensor: Tensor
    owners: Tensor  # (N,) the position of each row's sample, on the CPU
    stacked: bool = False
    position_column: int | None = None
    is_positions: bool = False


class Layout:
    """The parts of a batch or of a call's arguments, by sample."""

    def __init__(
        self, tree: Any, size: int | None = None, inference: ConventionInference | None = None
    ) -> None:
        """`inference` is that of the loader or the module that the tree belongs to."""
        self.tree, self.inference = tree, inference
        self.size = size or _count_samples(tree)
        self.rows: list[Rows] = []
        self.has_unassigned = False  # whether some tensor belongs to no known sample
        self.lists: list[list[Any]] = []
        if self.size:
            self._visit(tree, self._note_list, self._note_rows)

    @cached_property
    def detections(self) -> DetectionBatch | None:
        """The targets as NumPy arrays, if an adapter finds one for each sample."""
        found = parse_batch(self.tree, [_NO_IMAGE] * self.size)
        batch = found and found.on_host()
        return batch if batch and len(batch.targets) == self.size else None

    @cached_property
    def objects(self) -> Objects | None:
        """The boxes of `detections`, in the convention of their source."""
        return self.detections.objects(self.inference) if self.detections else None

    def tensors_of(self, position: int) -> list[Tensor]:
        listed = [t for items in self.lists for t in tensors_in(items[position])]
        selected = [
            rows.tensor[position] if rows.stacked else rows.tensor[rows.owners == position]
            for rows in self.rows
            if not rows.is_positions
        ]
        return [*listed, *selected]

    def object_tables(self) -> list[Rows]:
        """Return the targets as tables of rows. Per-sample lists are concatenated."""
        tables = [rows for rows in self.rows if not rows.is_positions]
        for items in self.lists:
            for same_field in zip(*map(tensors_in, items), strict=False):
                parts = [torch.atleast_1d(plain(tensor)) for tensor in same_field]
                if len({part.shape[1:] for part in parts}) == 1 and parts[0].dim() <= 2:
                    lengths = torch.tensor([len(part) for part in parts])
                    tables.append(Rows(torch.cat(parts), torch.repeat_interleave(lengths)))
        return tables

    def filled_with(self, position: int) -> Any:
        """Return the batch filled with copies of one sample. Models may need its size kept."""

        def repeat_item(items: Any) -> Any:
            return rebuild(items, dict.fromkeys(range(self.size), items[position]))

        def repeat_rows(rows: Rows) -> Tensor:
            kept = rows.tensor[rows.owners == position]
            repeated = torch.cat([kept] * self.size)
            places = torch.arange(self.size).repeat_interleave(len(kept)).to(repeated)
            if rows.is_positions:
                return places.view_as(repeated)
            if rows.position_column is not None:
                repeated[:, rows.position_column] = places
            return repeated

        return self._visit(self.tree, repeat_item, repeat_rows)

    def image_sides(self) -> set[int]:
        images = (t for t in tensors_in(self.tree) if t.dim() >= 3 and t.shape[-3] <= 4)
        return {side for image in images for side in image.shape[-2:] if side}

    def _note_list(self, items: Any) -> Any:
        self.lists.append(list(items))
        return items

    def _note_rows(self, rows: Rows) -> Tensor:
        self.rows.append(rows)
        return rows.tensor

    def _visit(
        self, node: Any, on_list: Callable[[Any], Any], on_rows: Callable[[Rows], Tensor]
    ) -> Any:
        if isinstance(node, Tensor):
            rows = self._rows_of(node)
            self.has_unassigned |= rows is None and node.numel() > 1
            return on_rows(rows) if rows else node
        if self._is_per_sample(node):
            return on_list(node)
        inside = children(node)
        if not inside:
            return node
        column, owners = self._position_column(inside)
        replaced = {}
        for key, child in inside.items():
            if column is not None and _has_row_per_position(child, column):
                replaced[key] = on_rows(Rows(child, owners, is_positions=child is column))
            else:
                replaced[key] = self._visit(child, on_list, on_rows)
        return rebuild(node, replaced)

    def _is_per_sample(self, node: Any) -> bool:
        if not isinstance(node, list | tuple) or len(node) != self.size:
            return False
        if len({_form(item) for item in node}) != 1 or not any(True for _ in tensors_in(node)):
            return False
        # These have the right length only by chance: (images, masks) in a batch of two, and
        # (images,) in a batch of one.
        if all(isinstance(item, list | tuple) and len(item) == self.size for item in node):
            return False
        return not any(t.dim() >= 4 and len(t) == self.size for t in tensors_in(node))

    def _rows_of(self, tensor: Tensor) -> Rows | None:
        if not tensor.is_meta and (positions := table_positions(tensor, self.size)) is not None:
            return Rows(tensor, torch.tensor(positions).long(), position_column=0)
        if tensor.dim() and len(tensor) == self.size:
            return Rows(tensor, torch.arange(self.size), stacked=True)
        return None

    def _position_column(self, fields: dict[Any, Any]) -> tuple[Tensor | None, Tensor]:
        """Return the field that gives the sample of the other fields' rows, and its values."""
        for key, value in fields.items():
            is_readable = isinstance(value, Tensor) and not value.is_meta
            if is_readable and (positions := named_positions(key, value, self.size)) is not None:
                return value, torch.tensor(positions).long()
        return None, torch.zeros(0)


def _has_row_per_position(child: Any, positions: Tensor) -> bool:
    return isinstance(child, Tensor) and 1 <= child.dim() <= 3 and len(child) == len(positions)


def _form(item: Any) -> Any:
    if isinstance(item, Tensor):
        return item.dim() if item.numel() else 2  # an empty target may have any shape
    if isinstance(item, list | tuple):
        return "sequence", _form(item[0]) if item else None
    return type(item)


def _count_samples(node: Any) -> int:
    """Return the number of images, or else the length of a stack of feature maps or of clips."""
    if isinstance(node, Tensor):
        return len(node) if node.dim() >= 4 else 0
    counts = map(_count_samples, children(node).values())
    return len(images_among([node])) or next(filter(None, counts), 0)
