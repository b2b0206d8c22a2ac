"""Targets padded to one length and stacked: (B, N, 5), or (B, N, 4) with labels of (B, N)."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from detsan.detection.adapters.adapter import Adapter, DetectionBatch
from detsan.detection.adapters.parallel import box_label_pairs
from detsan.detection.adapters.parts import is_array, target_of, without_padding
from detsan.detection.adapters.yolo_table import if_boxes, split_rows

_MAX_OBJECTS = 1000  # with more rows it holds one encoded target per anchor


class PaddedAdapter(Adapter):
    goes_by_shape = True

    def parse(self, part: Any) -> DetectionBatch | None:
        if _is_stack(part, 5):
            return DetectionBatch((), [{"rows": part}], unpack=_split_table)
        for boxes, labels in box_label_pairs(part):
            has_labels = is_array(labels, 2, 3) and _is_stack(boxes, 4)
            has_labels = has_labels and labels.shape in (boxes.shape[:2], (*boxes.shape[:2], 1))
            if has_labels or (not isinstance(part, list | tuple) and _is_stack(boxes, 4)):
                columns = target_of(boxes=boxes, labels=labels if has_labels else None)
                is_named = isinstance(part, Mapping)
                return DetectionBatch((), [columns], unpack=_split_columns if is_named else _guess)
        return None


def _is_stack(value: Any, columns: int) -> bool:
    return is_array(value, 3) and value.shape[2] == columns and value.shape[1] <= _MAX_OBJECTS


def _split_table(batch: DetectionBatch) -> DetectionBatch | None:
    return split_rows(replace(batch, targets=[{"rows": rows} for rows in batch.targets[0]["rows"]]))


def _guess(batch: DetectionBatch) -> DetectionBatch | None:
    return if_boxes(_split_columns(batch))


def _split_columns(batch: DetectionBatch) -> DetectionBatch:
    boxes, labels = batch.targets[0]["boxes"], batch.targets[0].get("labels")
    targets = [
        target_of(boxes=own, labels=None if labels is None else labels[n].reshape(-1))
        for n, own in enumerate(boxes)
    ]
    return replace(batch, targets=list(map(without_padding, targets)))
