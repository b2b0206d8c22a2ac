"""Layouts with one list item per image: dicts, COCO's records, or separate lists of arrays."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from detsan.detection.adapters.adapter import (
    Adapter,
    DetectionBatch,
    rotated_batch,
    target_of,
    without_angles,
)
from detsan.detection.arrays import first_of, is_array, is_list_of
from detsan.detection.boxes import BOX_FORMATS, BoxConvention

BOX_KEYS = ("boxes", "bboxes", "gt_boxes", "gt_bboxes", "bbox")
LABEL_KEYS = ("labels", "class_labels", "gt_labels", "gt_classes", "classes", "cls")


class DictListAdapter(Adapter):
    """One dict per image, as torchvision and most hand-written trainers have."""

    def parse(self, part: Any) -> DetectionBatch | None:
        if not (is_list_of(part, Mapping) and _is_target(part[0])):
            return None
        targets = _as_named(part)
        if targets is None:
            if not all(map(_is_target, part)):
                return None
            targets = [_with_flat_labels(named_fields(item)) for item in part]
        # torchvision's BoundingBoxes state their own format.
        stated = str(getattr(targets[0]["boxes"], "format", "")).rpartition(".")[2].lower()
        if stated == "cxcywhr":
            return rotated_batch(targets)
        if not stated and all("labels" in t and _has_angles(t["boxes"]) for t in targets):
            return DetectionBatch((), targets, unpack=without_angles)
        default = next((BoxConvention(name) for name in BOX_FORMATS if name == stated), None)
        return DetectionBatch((), targets, default_convention=default)


def named_fields(fields: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the fields that the rules read, under the names that the rules use."""
    labels = first_of(fields, LABEL_KEYS)
    return target_of(
        boxes=first_of(fields, BOX_KEYS),
        labels=None if isinstance(labels, Mapping) else labels,
        masks=fields.get("masks"),
        keypoints=fields.get("keypoints"),
    )


def _as_named(items: Any) -> list[dict[str, Any]] | None:
    """Return the targets quickly if all have the first one's keys, and arrays of the usual rank."""
    keys = items[0].keys()
    if not ("boxes" in keys and "labels" in keys and all(item.keys() == keys for item in items)):
        return None
    try:
        if not all(item["boxes"].ndim == 2 and item["labels"].ndim == 1 for item in items):
            return None
    except AttributeError:
        return None
    names = [name for name in ("boxes", "labels", "masks", "keypoints") if name in keys]
    return [{name: item[name] for name in names if item[name] is not None} for item in items]


def _with_flat_labels(target: dict[str, Any]) -> dict[str, Any]:
    if is_array(target.get("labels"), 2) and target["labels"].shape[1] == 1:
        target["labels"] = target["labels"][:, 0]
    return target


def _is_target(item: Mapping[Any, Any]) -> bool:
    boxes = first_of(item, BOX_KEYS)
    if boxes is None or "scores" in item or getattr(boxes, "requires_grad", False):
        return False
    # A list of tables is a whole batch, and so is a padded stack.
    if isinstance(boxes, list | tuple):
        return not any(is_array(row, 2) for row in boxes)
    return len(getattr(boxes, "shape", ())) < 3


def _has_angles(boxes: Any) -> bool:
    return is_array(boxes, 2) and bool(boxes.shape[1] == 5)


class CocoAdapter(Adapter):
    """Lists of COCO's annotation records, as torchvision's CocoDetection returns them."""

    def parse(self, part: Any) -> DetectionBatch | None:
        if not is_list_of(part, list) or not any(part):
            return None
        if not all(_is_annotation(record) for records in part for record in records):
            return None
        targets = [
            {"boxes": [r["bbox"] for r in records], "labels": [r["category_id"] for r in records]}
            for records in part
        ]
        return DetectionBatch((), targets, default_convention=BoxConvention("xywh"))


def _is_annotation(item: Any) -> bool:
    return isinstance(item, Mapping) and "bbox" in item and "category_id" in item


class ParallelListAdapter(Adapter):
    """Boxes and labels as two lists, each with one array per image, as in many SSDs."""

    goes_by_shape = True

    def parse(self, part: Any) -> DetectionBatch | None:
        pairs = (pair for pair in box_label_pairs(part) if _are_lists(*pair))
        if (pair := next(pairs, None)) is None:
            return None
        targets = [
            {"boxes": np.zeros((0, 4)) if _is_empty(boxes) else boxes, "labels": labels}
            for boxes, labels in zip(*pair, strict=True)
        ]
        return DetectionBatch((), targets)


def box_label_pairs(part: Any) -> list[tuple[Any, Any]]:
    """Return what may be boxes with their labels: two keys of a dict, or two adjacent items."""
    if isinstance(part, Mapping):
        fields = named_fields(part)
        return [(fields["boxes"], fields.get("labels"))] if "boxes" in fields else []
    pairs = list(pairwise(part[:8])) if isinstance(part, list | tuple) else []
    return pairs + [(second, first) for first, second in pairs]


def _are_lists(boxes: Any, labels: Any) -> bool:
    if not (is_list_of(boxes, object) and is_list_of(labels, object) and len(boxes) == len(labels)):
        return False
    if not all(is_array(each, 1) or (isinstance(each, list)) for each in labels):
        return False
    if all(map(_is_empty, boxes)) and not all(map(_is_empty, labels)):
        return False
    return all(_is_empty(each) or (is_array(each, 2) and each.shape[1] == 4) for each in boxes)


def _is_empty(boxes: Any) -> bool:
    return (isinstance(boxes, list) or is_array(boxes, 1)) and not len(boxes)
