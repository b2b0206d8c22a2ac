"""Decoding the outputs that DETR-style and Ultralytics models leave to a postprocessor.

This reads their values, so it is for pictures, and not for every step.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detsan.detection.adapters.adapter import Target
from detsan.detection.adapters.frames import SizeHW
from detsan.detection.adapters.parts import first_of, is_whole, library_of
from detsan.detection.targets.conversion import to_numpy
from detsan.detection.targets.inference import MAX_RELATIVE
from detsan.detection.targets.objects import Floats, to_xyxy

_MAX_CANDIDATES = 1000
_NMS_IOU = 0.7  # Ultralytics' default


def decode_output(module: Any, output: Any, sizes_hw: Sequence[SizeHW]) -> list[Target] | None:
    """As `parse_output`, but without masks, and only for as many images as have a size."""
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
    found = [_decode_yolo(_floats(own), len(module.names)) for own in output[: len(sizes_hw)]]
    return [own for own in found if own] if all(found) else None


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
    """Rows of (corners, score, class) from a head without NMS, or else one column per anchor."""
    if table.shape[1] >= 6 and is_whole(table[:, 5]) and table[:, 5].max(initial=0) < classes:
        is_in_pixels = table[:, :4].max(initial=0) > MAX_RELATIVE  # unlike RT-DETR's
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
    """Non-maximum suppression within each class. The boxes are sorted, the best first."""
    near, far = np.hsplit(boxes_xyxy, 2)
    areas, kept = (far - near).prod(1), np.ones(len(labels), bool)
    for row in range(len(labels)):
        if kept[row]:
            shared = (np.minimum(far, far[row]) - np.maximum(near, near[row])).clip(0).prod(1)
            overlaps = (shared > _NMS_IOU * (areas + areas[row] - shared)) & (labels == labels[row])
            kept[row + 1 :] &= ~overlaps[row + 1 :]
    return kept


def _is_stack(value: Any) -> bool:
    return len(getattr(value, "shape", ())) == 3 and 0 not in value.shape


def _floats(value: Any) -> Floats:
    return np.nan_to_num(np.asarray(to_numpy(value), np.float64), posinf=1e9, neginf=-1e9)
