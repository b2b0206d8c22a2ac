"""Detectron2: a list with one record per image, whose objects are an `Instances`."""

from collections.abc import Mapping
from typing import Any

from detsan.detection.adapters.adapter import (
    Adapter,
    DetectionBatch,
    library_of,
    rotated_batch,
    target_of,
)
from detsan.detection.arrays import is_list_of
from detsan.detection.boxes import BoxConvention
from detsan.detection.images import is_record


class Detectron2Adapter(Adapter):
    def parse(self, part: Any) -> DetectionBatch | None:
        if not (is_list_of(part, Mapping) and all(map(_has_objects, part))):
            return None
        images, targets = [r["image"] for r in part], [_target(r["instances"]) for r in part]
        if targets[0]["boxes"].shape[-1] == 5:
            return rotated_batch(targets, images)
        return DetectionBatch(images, targets, default_convention=BoxConvention("xyxy"))

    def knows(self, module: Any) -> bool:
        kind: type = type(module)
        return library_of(kind, "forward") == "detectron2" and hasattr(module, "pixel_mean")

    def parse_call(
        self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> DetectionBatch | None:
        batch = self.parse(args[0] if args else kwargs.get("batched_inputs"))
        if batch is None or batch.default_convention is None:
            return None
        count = getattr(getattr(module, "roi_heads", module), "num_classes", None)
        return batch.declare(batch.default_convention.format, num_classes=count)


def _has_objects(item: Mapping[Any, Any]) -> bool:
    return is_record(item) and _tensor(item.get("instances"), "gt_boxes") is not None


def _target(instances: Any) -> dict[str, Any]:
    labels = getattr(instances, "gt_classes", None)
    return target_of(
        boxes=_tensor(instances, "gt_boxes"),
        labels=None if labels is None else labels.clip(0),  # its heads ignore class -1
        masks=_tensor(instances, "gt_masks"),  # polygons have no tensor
        keypoints=_tensor(instances, "gt_keypoints"),
    )


def _tensor(instances: Any, name: str) -> Any:
    return getattr(getattr(instances, name, None), "tensor", None)
