"""Ultralytics: one dict per batch, with flat columns and each row's image in `batch_idx`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from detsan.detection.adapters.adapter import (
    RELATIVE_CENTERS,
    Adapter,
    DetectionBatch,
    library_of,
    target_of,
    without_angles,
)
from detsan.detection.arrays import is_array, is_list_of
from detsan.detection.targets.masks import IdMap

_METHODS = ("forward", "loss", "init_criterion")  # a subclass with its own may take other targets


class UltralyticsAdapter(Adapter):
    def parse(self, part: Any) -> DetectionBatch | None:
        if is_list_of(part, Mapping) and all(map(_is_sample, part)):
            targets = [_fields(sample, masks=None) for sample in part]
            unpack = without_angles if _is_rotated(part[0]["bboxes"]) else None
            return DetectionBatch((), targets, default_convention=RELATIVE_CENTERS, unpack=unpack)
        if not (isinstance(part, Mapping) and _has_columns(part) and is_array(part.get("img"), 4)):
            return None
        positions = part.get("batch_idx")
        if not (is_array(positions, 1, 2) and len(part["batch_idx"]) == len(part["bboxes"])):
            return None
        columns = _fields(part, part.get("masks")) | {"image": part["batch_idx"].reshape(-1)}
        return DetectionBatch(
            part["img"], [columns], default_convention=RELATIVE_CENTERS, unpack=_by_image
        )

    def knows(self, module: Any) -> bool:
        kind: type = type(module)
        return library_of(kind, *_METHODS) == "ultralytics" and hasattr(module, "loss")

    def parse_call(
        self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> DetectionBatch | None:
        batch = self.parse(args[0]) if args and isinstance(args[0], Mapping) else None
        criterion: type = type(getattr(module, "criterion", None) or module)
        if batch is None or library_of(criterion, "__init__") != "ultralytics":
            return batch
        return batch.declare("cxcywh", relative=True, num_classes=getattr(module, "nc", None))


def parse_validation(detections: Any, truth: Sequence[Any]) -> tuple[list[Any], Any] | None:
    """Read the arguments of a validator's `_process_batch`, which are for one image.

    Returns the objects' boxes and labels and the detections' boxes, labels and scores, and then
    the image's size if it is known.
    """
    if isinstance(detections, dict) and truth:
        predicted = [detections[key] for key in ("bboxes", "cls", "conf")]
        return [truth[0]["bboxes"], truth[0]["cls"], *predicted], truth[0].get("imgsz")
    if len(truth) == 2:  # older releases pass a table of detections, then boxes and labels
        return [*truth, detections[:, :4], detections[:, 5], detections[:, 4]], None
    return None


def _has_columns(fields: Mapping[Any, Any]) -> bool:
    boxes, labels = fields.get("bboxes"), fields.get("cls")
    if not (is_array(boxes, 2) and is_array(labels, 1, 2)):
        return False
    return fields["bboxes"].shape[1] in (4, 5) and len(fields["cls"]) == len(fields["bboxes"])


def _is_sample(fields: Mapping[Any, Any]) -> bool:
    """Whether it is one image, which has not been collated yet."""
    return _has_columns(fields) and not is_array(fields.get("img"), 4)


def _fields(fields: Mapping[Any, Any], masks: Any) -> dict[str, Any]:
    keypoints = fields.get("keypoints")
    return target_of(
        boxes=fields["bboxes"],
        labels=fields["cls"].reshape(-1),
        masks=masks if is_array(masks, 3) else None,
        keypoints=keypoints if is_array(keypoints, 3) else None,
    )


def _is_rotated(boxes: Any) -> bool:
    return bool(boxes.shape[1] == 5)


def _by_image(batch: DetectionBatch) -> DetectionBatch:
    columns = dict(batch.targets[0])
    positions, masks = columns.pop("image"), columns.pop("masks", None)
    columns = {key: value for key, value in columns.items() if len(value) == len(positions)}
    targets = []
    for position in range(len(batch.images)):
        rows = np.flatnonzero(positions == position)
        target = {key: value[rows] for key, value in columns.items()}
        if masks is not None and len(rows):
            target |= _masks_of(masks, position, rows, len(batch.images), len(positions))
        targets.append(target)
    # Masks are a quarter of the image's size, and in an id map one object hides another.
    overrides = {**batch.severity_overrides, "mask-empty": None}
    batch = replace(batch, targets=targets, severity_overrides=overrides)
    return without_angles(batch) if _is_rotated(columns["boxes"]) else batch


def _masks_of(masks: Any, position: int, rows: Any, images: int, objects: int) -> dict[str, Any]:
    """Return an image's masks: one id map with `overlap_mask`, or else one plane per object."""
    if len(masks) == images != objects:
        return {"masks": IdMap(masks[position], len(rows))}
    if len(masks) == objects != images:
        return {"masks": masks[rows[0] : rows[-1] + 1]}
    return {}  # the shapes fit both readings
