"""COCO average precision, against the annotations at the images' own size."""

import io
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout

import numpy as np
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detsan.datasets import load_rles
from detsan.models import Detections
from detsan.models.ignoring import covered_share
from detsan.training.coco import Record, numbered, to_records
from detsan.training.selection import Selection

_MOSTLY = 0.5


class Evaluator:
    """Holds no state, so that records can be gathered from any number of processes."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._labels = range(len(selection.dataset.class_names))

    def records(self, image: int, found: Detections, input_hw: Sequence[int]) -> list[Record]:
        """What was `found` in an image that had been resized to `input_hw`."""
        size_hw = self._selection.size_hw(image)
        found = found.resized(input_hw, size_hw)
        records = to_records(found, image, size_hw, self._labels)
        if (region := self._selection.masked_in(image)) is not None:
            shares = covered_share(found.boxes_xyxy.cpu(), torch.from_numpy(region))
            for record, share in zip(records, shares.tolist(), strict=True):
                record["in_ignore_region"] = share >= _MOSTLY
        return records

    def score(self, records_by_image: Mapping[int, list[Record]]) -> dict[str, float]:
        """`box_ap` and `box_ap50`, then the same for masks where they are trained, from 0 to 1."""
        images = sorted(records_by_image)
        kinds = {"box": "bbox", "mask": "segm"} if self._selection.masks else {"box": "bbox"}
        scores = {}
        with redirect_stdout(io.StringIO()):  # pycocotools narrates
            truth = self._index(images, [r for image in images for r in self._truth(image)])
            found = self._index(images, [r for image in images for r in records_by_image[image]])
            for name, kind in kinds.items():
                scores[f"{name}_ap"], scores[f"{name}_ap50"] = _precision(truth, found, kind)
        return scores

    def _truth(self, image: int) -> list[Record]:
        selection = self._selection
        rows, objects = selection.annotations_of(image), selection.dataset.objects
        boxes = selection.verdict.boxes_xyxy[rows].tolist()
        records: list[Record] = [
            {
                "image_id": image,
                "category_id": int(objects.label[row]),
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "area": (x2 - x1) * (y2 - y1),
                "iscrowd": int(selection.is_region[row]),
            }
            for row, (x1, y1, x2, y2) in zip(rows, boxes, strict=True)
        ]
        if selection.masks:
            masks = load_rles(selection.dataset, rows, selection.size_hw(image))
            for record, mask in zip(records, masks, strict=True):
                record["segmentation"] = mask
        return records

    def _index(self, images: list[int], records: list[Record]) -> COCO:
        sizes = map(self._selection.size_hw, images)
        coco = COCO()
        coco.dataset = {
            "images": [
                {"id": image, "height": height, "width": width}
                for image, (height, width) in zip(images, sizes, strict=True)
            ],
            "categories": [{"id": label} for label in self._labels],
            "annotations": numbered(records),
        }
        coco.createIndex()
        return coco


def _precision(truth: COCO, found: COCO, kind: str) -> tuple[float, float]:
    """AP over IoU 0.5 to 0.95, and at 0.5. Classes with no true object do not count."""
    evaluation = COCOeval(truth, found, kind)
    # The bands for small, medium and large objects would take three quarters of the time.
    evaluation.params.areaRng, evaluation.params.areaRngLbl = [[0, float("inf")]], ["all"]
    evaluation.params.maxDets = [100]
    evaluation.evaluate()
    for result in filter(None, evaluation.evalImgs):
        # As with a crowd, but for every class: only a detection that matched nothing is excused.
        excused = [found.anns[n].get("in_ignore_region", False) for n in result["dtIds"]]
        result["dtIgnore"] |= (result["dtMatches"] == 0) & np.array(excused, bool)
    evaluation.accumulate()
    precision = evaluation.eval["precision"][..., 0, 0]  # (IoU, recall, class)
    precision = precision[:, :, precision[0, 0] >= 0]
    return (float(precision.mean()), float(precision[0].mean())) if precision.size else (0.0, 0.0)
