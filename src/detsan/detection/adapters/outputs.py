"""Where the detections are in what a model returns in evaluation mode."""

from collections.abc import Mapping
from typing import Any

from detsan.detection.adapters.adapter import Target
from detsan.detection.adapters.parts import is_list_of, target_of


def parse_output(output: Any) -> list[Target] | None:
    """One dict per image, with "boxes" as corners, "scores", "labels" and perhaps "masks".

    None if the output is not a list of decoded detections. No values are read.
    """
    if isinstance(output, tuple) and len(output) == 2 and isinstance(output[0], Mapping):
        output = output[1]  # a scripted torchvision model returns its losses first
    if not is_list_of(output, object):
        return None
    found = [detections for item in output if (detections := _detections(item))]
    return found if len(found) == len(output) else None


def _detections(item: Any) -> Target | None:
    if isinstance(item, Mapping) and "instances" in item:  # Detectron2
        fields, names = item["instances"], ("pred_boxes", "scores", "pred_classes", "pred_masks")
    elif isinstance(item, Mapping):  # torchvision, and the DETR family after postprocessing
        fields, names = item, ("boxes", "scores", "labels", "masks")
    else:  # MMDetection
        fields = getattr(item, "pred_instances", None)
        names = "bboxes", "scores", "labels", "masks"
    boxes, scores, labels, masks = (
        fields.get(name) if isinstance(fields, Mapping) else getattr(fields, name, None)
        for name in names
    )
    boxes = getattr(boxes, "tensor", boxes)
    if tuple(getattr(boxes, "shape", ())[1:]) != (4,) or scores is None or labels is None:
        return None
    return target_of(boxes=boxes, scores=scores, labels=labels, masks=masks)
