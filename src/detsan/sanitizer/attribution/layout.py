"""Finding which sample each part of a batch belongs to, when the batch's format is unknown.

Detectors use three layouts: a list with one item per sample (torchvision, DETR), a tensor stacked
along its first axis, and one row per object. In the last, the sample's position is in a column
(YOLOv3 to v7) or in a separate tensor (Ultralytics).
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from detsan.detection.adapters import DetectionBatch, parse_batch
from detsan.detection.adapters.detectron2 import is_record
from detsan.sanitizer.recording.readback import plain
from detsan.sanitizer.recording.trees import children, rebuild, tensors_in

_MIN_TABLE_COLUMNS = 5  # a position and a box
_NO_IMAGE = np.zeros((3, 0, 0))  # a placeholder, to tell an adapter the number of samples


@dataclass(frozen=True)
class Rows:
    """A tensor with one row per sample or one row per object."""

    tensor: Tensor
    owners: Tensor  # (N,) the position of each row's sample, on the CPU
    stacked: bool = False
    position_column: int | None = None
    is_positions: bool = False


class Layout:
    def __init__(self, tree: Any, size: int | None = None) -> None:
        self.tree = tree
        self.size = size or _count_images(tree) or 0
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

    def boxes(self) -> Iterator[tuple[int, NDArray[Any]]]:
        """Each sample's position with its (N, 4) boxes, if the batch has any that can be found."""
        for position, target in enumerate(self.detections.targets if self.detections else ()):
            boxes = np.asarray(target["boxes"], dtype=float)
            if not boxes.size or boxes.shape[1:] == (4,):
                yield position, boxes.reshape(-1, 4)

    def tensors_of(self, position: int) -> list[Tensor]:
        listed = [t for items in self.lists for t in tensors_in(items[position])]
        selected = [
            rows.tensor[position] if rows.stacked else rows.tensor[rows.owners == position]
            for rows in self.rows
            if not rows.is_positions
        ]
        return [*listed, *selected]

    def object_tables(self) -> list[Rows]:
        """The targets as tables of rows. Per-sample lists are concatenated into tables too."""
        tables = [rows for rows in self.rows if not rows.is_positions]
        for items in self.lists:
            for same_field in zip(*map(tensors_in, items), strict=False):
                parts = [torch.atleast_1d(plain(tensor)) for tensor in same_field]
                if len({part.shape[1:] for part in parts}) == 1 and parts[0].dim() <= 2:
                    lengths = torch.tensor([len(part) for part in parts])
                    tables.append(Rows(torch.cat(parts), torch.repeat_interleave(lengths)))
        return tables

    def filled_with(self, position: int) -> Any:
        """The batch filled with copies of one sample. It keeps its size, which models may need."""

        def repeat_item(items: Any) -> Any:
            return rebuild(items, dict.fromkeys(range(self.size), items[position]))

        def repeat_rows(rows: Rows) -> Tensor:
            own = rows.tensor[rows.owners == position]
            repeated = torch.cat([own] * self.size)
            places = torch.arange(self.size).repeat_interleave(len(own)).to(repeated)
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
        positions = next((t for k, t in inside.items() if self._holds_positions(k, t)), None)
        replaced = {}
        for key, child in inside.items():
            if positions is not None and _has_row_per_position(child, positions):
                owners = positions.flatten().long().cpu()
                replaced[key] = on_rows(Rows(child, owners, is_positions=child is positions))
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
        if tensor.dim() == 2 and tensor.shape[1] >= _MIN_TABLE_COLUMNS and not tensor.is_meta:
            column = tensor[:, 0]
            # With one row per sample, the first column may be a class instead of a position.
            ambiguous = len(tensor) == self.size and column.tolist() != list(range(self.size))
            if self._are_positions(column) and not (ambiguous and tensor.shape[1] == 5):
                return Rows(tensor, column.long().cpu(), position_column=0)
        if tensor.dim() and len(tensor) == self.size:
            return Rows(tensor, torch.arange(self.size), stacked=True)
        return None

    def _holds_positions(self, key: Any, value: Any) -> bool:
        named = isinstance(key, str) and any(w in key for w in ("batch", "image_i", "img_i"))
        if not (named and isinstance(value, Tensor) and value.dim()):
            return False
        return value.numel() == len(value) and self._are_positions(value.flatten())

    def _are_positions(self, values: Tensor) -> bool:
        if values.is_meta:
            return False
        listed = values.tolist()
        return listed == sorted(listed) and set(listed) <= set(range(self.size))


def _has_row_per_position(child: Any, positions: Tensor) -> bool:
    return isinstance(child, Tensor) and 1 <= child.dim() <= 3 and len(child) == len(positions)


def _form(item: Any) -> Any:
    if isinstance(item, Tensor):
        return item.dim() if item.numel() else 2  # an empty target may have any shape
    if isinstance(item, list | tuple):
        return "sequence", _form(item[0]) if item else None
    return type(item)


def _is_image(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dim() == 3


def _count_images(node: Any) -> int | None:
    if isinstance(node, Tensor):
        return len(node) if node.dim() >= 4 else None
    inside = list(children(node).values())
    is_sequence = isinstance(node, list | tuple) and inside
    if is_sequence and all(_is_image(item) or is_record(item) for item in inside):
        return len(inside)
    return next(filter(None, map(_count_images, inside)), None)
