"""MMDetection 3: `inputs`, and `data_samples` with one `DetDataSample` per image."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from detsan.detection.adapters.adapter import (
    Adapter,
    DetectionBatch,
    library_of,
    rotated_batch,
    target_of,
)
from detsan.detection.arrays import is_array, is_list_of
from detsan.detection.boxes import BoxConvention


class MMDetectionAdapter(Adapter):
    def parse(self, part: Any) -> DetectionBatch | None:
        if is_list_of(part, Mapping) and "data_samples" in part[0]:  # samples, not yet collated
            part = [sample.get("data_samples") for sample in part]
        if not (is_list_of(part, object) and all(map(_is_data_sample, part))):
            return None
        targets = [_target(sample.gt_instances) for sample in part]
        widths = {target["boxes"].shape[-1] for target in targets}
        if widths == {5}:
            return rotated_batch(targets)
        return (
            DetectionBatch((), targets, default_convention=BoxConvention("xyxy"))
            if widths == {4}
            else None
        )

    def knows(self, module: Any) -> bool:
        kind: type = type(module)
        return library_of(kind, "forward") == "mmdet" and hasattr(module, "data_preprocessor")

    def parse_call(
        self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> DetectionBatch | None:
        given = dict(zip(("inputs", "data_samples", "mode"), args, strict=False)) | kwargs
        # In validation the boxes are those of the original image, and no loss gets them.
        if given.get("mode") != "loss" or not is_array(given.get("inputs"), 4):
            return None
        batch = self.parse(given.get("data_samples"))
        if batch is None or batch.default_convention is None:
            return None
        box_format = batch.default_convention.format
        batch = replace(batch, images=list(map(_unpadded, given["inputs"], batch.targets)))
        kind: type = type(module)
        if library_of(kind, "loss") != "mmdet":  # a project's own detector
            return batch
        return batch.declare(box_format, num_classes=_class_count(module))


def _is_data_sample(item: Any) -> bool:
    return hasattr(getattr(item, "gt_instances", None), "bboxes")


def _target(instances: Any) -> dict[str, Any]:
    masks = getattr(getattr(instances, "masks", None), "masks", None)  # a list, for polygons
    return target_of(
        boxes=getattr(instances.bboxes, "tensor", instances.bboxes),
        labels=getattr(instances, "labels", None),
        masks=masks if is_array(masks, 3) else None,
    )


def _unpadded(image: Any, target: Mapping[str, Any]) -> Any:
    """Crop the image to its masks, which may not have been padded with it."""
    height, width = target["masks"].shape[1:] if "masks" in target else image.shape[1:]
    return image[:, :height, :width]


def _class_count(model: Any) -> int | None:
    if hasattr(model, "language_model"):  # a text's phrases are the classes
        return None
    head = getattr(getattr(model, "roi_head", model), "bbox_head", None)
    stages = list(head) if hasattr(head, "__iter__") else [head]  # type: ignore[arg-type]
    return getattr(stages[-1], "num_classes", None)
