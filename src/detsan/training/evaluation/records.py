"""Detections as COCO records. Validation scores the same records that prediction writes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from pycocotools import mask as rle
from torch import Tensor

from detsan.datasets.segmentation import compress
from detsan.training.models import Detections, MaskPatch

Record = dict[str, Any]

SCORE_DIGITS = 5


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
        records.append(record | rounded | {"score": round(score, SCORE_DIGITS)})
    for record, patch in zip(records, detections.mask_patches(size_hw), strict=False):
        record["segmentation"] = encode_patch(patch, size_hw)
        record["area"] = int(rle.area(record["segmentation"]))
    return records


def with_score(detections: Detections, min_scores: Sequence[float]) -> Detections:
    """Keep the detections whose records have at least the score of their label."""
    each = zip(detections.scores.tolist(), detections.labels.tolist(), strict=True)
    is_kept = [round(score, SCORE_DIGITS) >= min_scores[label] for score, label in each]
    return detections[torch.tensor(is_kept, dtype=torch.bool)]


def box_record(image_id: int, category_id: int, box_xyxy: Sequence[float]) -> Record:
    x1, y1, x2, y2 = box_xyxy
    shape = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1)}
    return {"image_id": image_id, "category_id": category_id, **shape, "iscrowd": 0}


def encode_mask(mask: Tensor) -> Record:
    encoded = rle.encode(np.asfortranarray(mask.numpy(), dtype=np.uint8))
    return {"size": list(mask.shape), "counts": encoded["counts"].decode()}


def encode_patch(patch: MaskPatch, size_hw: tuple[int, int]) -> Record:
    """Encode a mask without drawing it at the image's size, which may be gigabytes."""
    height, width = size_hw
    columns, rows = np.diff(patch.inside.numpy().T, prepend=False, append=False).nonzero()
    changes = (columns + patch.columns.start) * height + rows + patch.rows.start
    # A run that ends at the bottom of a column continues if the next column starts with one.
    places, counts = np.unique(changes, return_counts=True)
    ends = places[(counts == 1) & (places < height * width)]
    runs = np.diff(ends, prepend=0, append=height * width)
    return {"size": [height, width], "counts": compress(runs, size_hw)["counts"].decode()}


def numbered(records: Sequence[Record]) -> list[Record]:
    """Copy the records and give them ids from 1. In pycocotools, id 0 means no match."""
    return [{"id": number, **record} for number, record in enumerate(records, start=1)]
