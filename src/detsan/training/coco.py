"""Detections as COCO records. Validation scores the very records that prediction writes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pycocotools import mask as rle

from detsan.models import Detections

Record = dict[str, Any]


def to_records(
    found: Detections, image_id: int, size_hw: tuple[int, int], category_ids: Sequence[int]
) -> list[Record]:
    """Annotations with scores and no ids. `found` is in the pixels of an image of `size_hw`."""
    columns = (found.boxes_xyxy.tolist(), found.labels.tolist(), found.scores.tolist())
    records: list[Record] = [
        {
            "image_id": image_id,
            "category_id": category_ids[label],
            "bbox": [round(value, 2) for value in (x1, y1, x2 - x1, y2 - y1)],
            "score": round(score, 5),
            "area": round((x2 - x1) * (y2 - y1), 2),
            "iscrowd": 0,
        }
        for (x1, y1, x2, y2), label, score in zip(*columns, strict=True)
    ]
    for record, mask in zip(records, found.masks(size_hw), strict=False):
        encoded = rle.encode(np.asfortranarray(mask.numpy(), dtype=np.uint8))
        record["segmentation"] = {"size": list(size_hw), "counts": encoded["counts"].decode()}
        record["area"] = int(rle.area(encoded))
    return records


def numbered(records: Sequence[Record]) -> list[Record]:
    """Copies with ids from 1, since pycocotools takes id 0 to mean no match."""
    return [{"id": number, **record} for number, record in enumerate(records, start=1)]
