"""A list with one dict per image, as torchvision and most hand-written trainers have."""

from collections.abc import Mapping
from typing import Any, get_args

from detsan.detection.adapters.adapter import Adapter, DetectionBatch
from detsan.detection.adapters.parts import first_of, is_array, is_list_of, target_of
from detsan.detection.adapters.rotated import without_angles
from detsan.detection.targets import BoxConvention, BoxFormat

BOX_KEYS = ("boxes", "bboxes", "gt_boxes", "gt_bboxes", "bbox")
LABEL_KEYS = ("labels", "class_labels", "gt_labels", "gt_classes", "classes", "cls")


class DictListAdapter(Adapter):
    def parse(self, part: Any) -> DetectionBatch | None:
        if not (is_list_of(part, Mapping) and all(map(_is_target, part))):
            return None
        targets = [named_fields(item) for item in part]
        for target in targets:
            if is_array(target.get("labels"), 2) and target["labels"].shape[1] == 1:
                target["labels"] = target["labels"][:, 0]
        # torchvision's BoundingBoxes state their own format.
        stated = str(getattr(targets[0]["boxes"], "format", "")).rpartition(".")[2].lower()
        if stated == "cxcywhr":
            return DetectionBatch((), targets, habit=BoxConvention("cxcywh"), unpack=without_angles)
        if not stated and all("labels" in t and _has_angles(t["boxes"]) for t in targets):
            return DetectionBatch((), targets, unpack=without_angles)
        habit = next((BoxConvention(name) for name in get_args(BoxFormat) if name == stated), None)
        return DetectionBatch((), targets, habit=habit)


def named_fields(fields: Mapping[Any, Any]) -> dict[str, Any]:
    """The fields that the rules read, under the names that the rules use."""
    labels = first_of(fields, LABEL_KEYS)
    return target_of(
        boxes=first_of(fields, BOX_KEYS),
        labels=None if isinstance(labels, Mapping) else labels,
        masks=fields.get("masks"),
        keypoints=fields.get("keypoints"),
    )


def _is_target(item: Mapping[Any, Any]) -> bool:
    boxes = first_of(item, BOX_KEYS)
    if boxes is None or "scores" in item or getattr(boxes, "requires_grad", False):
        return False
    # A list of tables is a whole batch, and so is a padded stack.
    if isinstance(boxes, list | tuple):
        return not any(is_array(own, 2) for own in boxes)
    return len(getattr(boxes, "shape", ())) < 3


def _has_angles(boxes: Any) -> bool:
    return is_array(boxes, 2) and bool(boxes.shape[1] == 5)
