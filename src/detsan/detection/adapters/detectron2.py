"""Detectron2: a list with one record per image, whose objects are an `Instances`."""

from collections.abc import Mapping
from typing import Any

from detsan.detection.adapters.adapter import Adapter, DetectionBatch
from detsan.detection.adapters.parts import is_list_of, library_of, target_of
from detsan.detection.adapters.rotated import without_angles
from detsan.detection.targets import BoxConvention


class Detectron2Adapter(Adapter):
    def parse(self, part: Any) -> DetectionBatch | None:
        if not (is_list_of(part, Mapping) and all(map(_is_record, part))):
            return None
        images, targets = [r["image"] for r in part], [_target(r["instances"]) for r in part]
        if targets[0]["boxes"].shape[-1] == 5:
            habit = BoxConvention("cxcywh")
            return DetectionBatch(images, targets, habit=habit, unpack=without_angles)
        return DetectionBatch(images, targets, habit=BoxConvention("xyxy"))

    def knows(self, module: Any) -> bool:
        kind: type = type(module)
        return library_of(kind, "forward") == "detectron2" and hasattr(module, "pixel_mean")

    def parse_call(
        self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> DetectionBatch | None:
        batch = self.parse(args[0] if args else kwargs.get("batched_inputs"))
        if batch is None or batch.habit is None:
            return None
        count = getattr(getattr(module, "roi_heads", module), "num_classes", None)
        return batch.declare(batch.habit.format, num_classes=count)


def is_record(item: Any) -> bool:
    """Whether it is one image as a dict, with or without its objects."""
    return isinstance(item, dict) and len(getattr(item.get("image"), "shape", ())) == 3


def _is_record(item: Mapping[Any, Any]) -> bool:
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
