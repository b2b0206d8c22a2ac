"""Detections as COCO records. Validation scores the same records that prediction writes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pycocotools import mask as rle
from torch import Tensor

from detsan.models import Detections

Record = dict[str, Any]


def to_records(
    detections: Detections, image_id: int, size_hw: tuple[int, int], category_ids: Sequence[int]
) -> list[Record]:
    """Convert detections in an image of `size_hw` to annotations, with scores and without ids."""
    columns = (
        detections.boxes_xyxy.tolist(),
        detections.labels.tolist(),
        detections.scores.tolist(),
    )
    records = []
    for box, label, score in zip(*columns, strict=True):
        record = box_record(image_id, category_ids[label], box)
        rounded = {"bbox": [round(v, 2) for v in record["bbox"]], "area": round(record["area"], 2)}
        records.append(record | rounded | {"score": round(score, 5)})
    for record, mask in zip(records, detections.masks(size_hw), strict=False):
        record["segmentation"] = encode_mask(mask)
        record["area"] = int(rle.area(record["segmentation"]))
    return records


def box_record(image_id: int, category_id: int, box_xyxy: Sequence[float]) -> Record:
    x1, y1, x2, y2 = box_xyxy
    shape = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1)}
    return {"image_id": image_id, "category_id": category_id, **shape, "iscrowd": 0}


def is_crowd(ground_truth: Record) -> bool:
    """Return whether a detection's overlap with it is the share of the detection that lies inside.

    A difficult object has `iscrowd` too, so that it is ignored. But its overlap is the usual IoU.
    """
    return bool(ground_truth["iscrowd"]) and not ground_truth.get("difficult")


def encode_mask(mask: Tensor) -> Record:
    encoded = rle.encode(np.asfortranarray(mask.numpy(), dtype=np.uint8))
    return {"size": list(mask.shape), "counts": encoded["counts"].decode()}


def numbered(records: Sequence[Record]) -> list[Record]:
    """Copy the records and give them ids from 1. In pycocotools, id 0 means no match."""
    return [{"id": number, **record} for number, record in enumerate(records, start=1)]
