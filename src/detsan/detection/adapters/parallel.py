"""Boxes and labels as two arguments, each a list with one array per image, as in many SSDs."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from detsan.detection.adapters.adapter import Adapter, DetectionBatch
from detsan.detection.adapters.dicts import named_fields
from detsan.detection.adapters.parts import is_array, is_list_of


class ParallelListAdapter(Adapter):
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
    """What may be boxes with their labels: two keys of a dict, or two neighbours in a tuple."""
    if isinstance(part, Mapping):
        fields = named_fields(part)
        return [(fields["boxes"], fields.get("labels"))] if "boxes" in fields else []
    pairs = list(pairwise(part[:8])) if isinstance(part, list | tuple) else []
    return pairs + [(second, first) for first, second in pairs]


def _are_lists(boxes: Any, labels: Any) -> bool:
    if not (is_list_of(boxes, object) and is_list_of(labels, object) and len(boxes) == len(labels)):
        return False
    if not all(is_array(own, 1) or (isinstance(own, list)) for own in labels):
        return False
    if all(map(_is_empty, boxes)) and not all(map(_is_empty, labels)):
        return False
    return all(_is_empty(own) or (is_array(own, 2) and own.shape[1] == 4) for own in boxes)


def _is_empty(boxes: Any) -> bool:
    return (isinstance(boxes, list) or is_array(boxes, 1)) and not len(boxes)
