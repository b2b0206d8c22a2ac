"""The detections in what a model returns, and the frames in which its boxes are measured."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detsan.detection.adapters.adapter import Target, library_of, target_of
from detsan.detection.arrays import Floats, first_of, is_array, is_list_of, is_whole, to_numpy
from detsan.detection.boxes import exceeds_relative, iou, to_xyxy
from detsan.detection.images import is_record

_MAX_CANDIDATES = 1000
_NMS_IOU = 0.7  # Ultralytics' default

SizeHW = tuple[float, float]


def parse_output(output: Any) -> list[Target] | None:
    """Return one dict per image, with "boxes" as corners, "scores", "labels" and perhaps "masks".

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


def decode_output(module: Any, output: Any, sizes_hw: Sequence[SizeHW]) -> list[Target] | None:
    """Decode what DETR-style and Ultralytics models leave to a postprocessor, without masks.

    Only the images that have a size are decoded. This reads values, so it is not for every step.
    """
    if isinstance(output, Mapping):
        logits = first_of(output, ("pred_logits", "logits"))
        boxes: Any = output.get("pred_boxes")
        if not (_is_stack(logits) and _is_stack(boxes) and boxes.shape[1:] == (logits.shape[1], 4)):
            return None
        return list(map(_decode_queries, logits, boxes, sizes_hw))
    kind: type = type(module)
    if library_of(kind, "forward") != "ultralytics" or not getattr(module, "names", None):
        return None
    while isinstance(output, list | tuple) and output:
        output = output[0]
    if not _is_stack(output):
        return None
    found = [_decode_yolo(_floats(rows), len(module.names)) for rows in output[: len(sizes_hw)]]
    return list(filter(None, found)) if all(found) else None


def _decode_queries(logits: Any, boxes: Any, size_hw: SizeHW) -> Target:
    values = _floats(logits).clip(-50, 50)
    # With a softmax, the last class means "no object", and most queries choose it.
    if values.shape[1] > 1 and (values.argmax(1) == values.shape[1] - 1).mean() > 0.5:
        scores = (np.exp(values) / np.exp(values).sum(1, keepdims=True))[:, :-1]
    else:
        scores = 1 / (1 + np.exp(-values))
    corners = to_xyxy(_floats(boxes), "cxcywh") * np.tile(size_hw[::-1], 2)
    return {"boxes": corners, "scores": scores.max(1), "labels": scores.argmax(1)}


def _decode_yolo(table: Floats, classes: int) -> Target | None:
    """Decode rows of (corners, score, class) from a head without NMS, or one column per anchor."""
    if table.shape[1] >= 6 and is_whole(table[:, 5]) and table[:, 5].max(initial=0) < classes:
        is_in_pixels = exceeds_relative(table[:, :4]).any()  # RT-DETR's are not
        fields = {"boxes": table[:, :4], "scores": table[:, 4], "labels": table[:, 5]}
        return fields if is_in_pixels else None
    scores = table[4 : 4 + classes]
    if len(scores) != classes or not ((scores >= 0) & (scores <= 1)).all():
        return None
    best = np.argsort(-scores.max(0))[:_MAX_CANDIDATES]
    boxes, labels = to_xyxy(table[:4, best].T, "cxcywh"), scores[:, best].argmax(0)
    kept = _without_overlaps(boxes, labels)
    return {"boxes": boxes[kept], "scores": scores.max(0)[best[kept]], "labels": labels[kept]}


def _without_overlaps(boxes_xyxy: Floats, labels: NDArray[Any]) -> NDArray[np.bool_]:
    """Apply non-maximum suppression within each class, to boxes sorted with the best first."""
    kept = np.ones(len(labels), bool)
    for row in range(len(labels)):
        if kept[row]:
            overlaps = (iou(boxes_xyxy, boxes_xyxy[row]) > _NMS_IOU) & (labels == labels[row])
            kept[row + 1 :] &= ~overlaps[row + 1 :]
    return kept


def _is_stack(value: Any) -> bool:
    return len(getattr(value, "shape", ())) == 3 and 0 not in value.shape


def _floats(value: Any) -> Floats:
    return np.nan_to_num(np.asarray(to_numpy(value), np.float64), posinf=1e9, neginf=-1e9)


def unpadded_sizes(inputs: Sequence[Any]) -> tuple[Any, Any] | None:
    """Return the (B,) heights and widths, on their device. None if there is no padding mask.

    The DETR family measures relative boxes against the image without its padding. Transformers'
    processors may include the padding, and then say so in each label's `size`.
    """
    for part in _parts(inputs):
        if isinstance(part, Mapping) and is_array(part.get("pixel_mask"), 3):
            is_image = part["pixel_mask"] != 0
            if sizes := _stated_sizes(part.get("labels"), len(is_image)):
                return sizes
        elif hasattr(part, "tensors") and is_array(getattr(part, "mask", None), 3):
            is_image = part.mask == 0
        else:
            continue
        return is_image.any(2).sum(1), is_image.any(1).sum(1)
    return None


def original_frames(inputs: Sequence[Any], sizes_hw: Sequence[SizeHW]) -> list[SizeHW] | None:
    """Return the images' sizes in the pixels of the original files, if the call states them.

    Detectron2 and MMDetection give their predictions in those pixels.
    """
    for part in _parts(inputs):
        if not (is_list_of(part, object) and len(part) == len(sizes_hw)):
            continue
        if all(is_record(item) and {"height", "width"} <= item.keys() for item in part):
            return [(float(record["height"]), float(record["width"])) for record in part]
        if all(hasattr(item, "scale_factor") for item in part):
            factors = (item.scale_factor for item in part)  # of the width, then of the height
            return [(h / f[1], w / f[0]) for (h, w), f in zip(sizes_hw, factors, strict=True)]
    return None


def _stated_sizes(labels: Any, count: int) -> tuple[Any, Any] | None:
    if not (is_list_of(labels, Mapping) and len(labels) == count):
        return None
    sizes = [label.get("size") for label in labels]
    if not all(hasattr(size, "new_empty") and size.shape == (2,) for size in sizes):
        return None
    stack = sizes[0].new_empty((2, count))  # this package does not import torch
    for column, size in enumerate(sizes):
        stack[:, column] = size
    return stack[0], stack[1]


def _parts(inputs: Sequence[Any]) -> Iterator[Any]:
    for part in inputs:
        yield part
        if isinstance(part, Mapping):
            yield from part.values()
