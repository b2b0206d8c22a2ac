"""COCO average precision."""

import io
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detsan.datasets import load_rles
from detsan.models import Detections, Target
from detsan.models.ignore_regions import covered_fraction
from detsan.targets.objects import Floats
from detsan.training.data.selection import Selection
from detsan.training.evaluation.records import (
    Record,
    box_record,
    encode_mask,
    is_crowd,
    numbered,
    to_records,
)

_MIN_IGNORED_FRACTION = 0.5  # of a detection's box that must lie in an ignore mask


@dataclass(frozen=True)
class ImageResult:
    """One image's ground truth and detections. It is plain data, so ranks can exchange it."""

    size_hw: tuple[int, int]
    ground_truth: list[Record]
    detections: list[Record]


class ClassScore(NamedTuple):
    ap: float
    ap50: float
    precision: Floats  # at an IoU of 0.5, for evenly spaced recalls from 0 to 1


class Evaluator:
    """Builds an `ImageResult` from the dataset's annotations, at the image's original size."""

    def __init__(self, selection: Selection, model_classes: Sequence[str] | None = None) -> None:
        """`model_classes` are matched to the dataset's classes by name."""
        self._selection = selection
        names = list(selection.dataset.class_names)
        self._labels: Sequence[int] = range(len(names))
        if model_classes is not None and list(model_classes) != names:
            last = {name: label for label, name in enumerate(names)}
            self._labels = [last.get(name, len(names)) for name in model_classes]

    def __call__(
        self, image: int, detections: Detections, input_hw: Sequence[int], _: Any
    ) -> ImageResult:
        """`detections` are in the pixels of the model's input, whose size is `input_hw`."""
        size_hw = self._selection.size_hw(image)
        detections = detections.resized(input_hw, size_hw)
        records = to_records(detections, image, size_hw, self._labels)
        if (region := self._selection.ignore_mask(image)) is not None:
            fractions = covered_fraction(detections.boxes_xyxy.cpu(), torch.from_numpy(region))
            for record, fraction in zip(records, fractions.tolist(), strict=True):
                record["in_ignore_region"] = fraction >= _MIN_IGNORED_FRACTION
        return ImageResult(size_hw, self._ground_truth(image), records)

    def _ground_truth(self, image: int) -> list[Record]:
        selection = self._selection
        rows, objects = selection.annotations_of(image), selection.dataset.objects
        records = [
            box_record(image, int(objects.label[row]), box)
            | {"iscrowd": int(selection.is_ignore_region[row])}
            | {"difficult": bool(objects.difficult[row] and not objects.crowd[row])}
            for row, box in zip(rows, selection.subset.boxes_xyxy[rows].tolist(), strict=True)
        ]
        if selection.masks:
            masks = load_rles(selection.dataset, rows, selection.size_hw(image))
            for record, mask in zip(records, masks, strict=True):
                record["segmentation"] = mask
        return records


class _COCOeval(COCOeval):  # type: ignore[misc]
    """pycocotools' evaluation, except that difficult objects are matched by IoU, as in VOC."""

    def computeIoU(self, image: int, label: int) -> Any:  # noqa: N802
        records = self._gts[image, label]
        self._gts[image, label] = [record | {"iscrowd": is_crowd(record)} for record in records]
        try:
            return super().computeIoU(image, label)
        finally:
            self._gts[image, label] = records


def result_from_target(
    image: int, detections: Detections, input_hw: Sequence[int], target: Target
) -> ImageResult:
    """Build an `ImageResult` for a user's Dataset, with its target as the ground truth."""
    size_hw = input_hw[0], input_hw[1]
    pairs = zip(target["labels"].tolist(), target["boxes"].tolist(), strict=True)
    ground_truth = [box_record(image, label, box) for label, box in pairs]
    for record, crowd in zip(ground_truth, target.get("iscrowd", ()), strict=False):
        record["iscrowd"] = int(crowd)
    for record, mask in zip(ground_truth, target.get("masks", ()), strict=False):
        record["segmentation"] = encode_mask(mask.cpu())
    labels = range(int(detections.labels.max()) + 1 if len(detections.labels) else 0)
    return ImageResult(size_hw, ground_truth, to_records(detections, image, size_hw, labels))


def mean_scores(by_class: Mapping[int, dict[str, float]], masks: bool) -> dict[str, float]:
    """Average `box_ap`, `box_ap50` and the same for masks over the classes. All are 0 to 1."""
    names = [f"{kind}_{measure}" for kind in iou_types(masks) for measure in ("ap", "ap50")]
    return {n: sum(ap[n] for ap in by_class.values()) / max(1, len(by_class)) for n in names}


def class_scores(
    image_results: Mapping[int, ImageResult], masks: bool
) -> dict[int, dict[str, float]]:
    """Return the box and mask AP by label. Classes with no ground truth are left out."""
    by_class: dict[int, dict[str, float]] = {}
    for kind, iou_type in iou_types(masks).items():
        for label, score in scores_by_label(run_cocoeval(image_results, iou_type)).items():
            measured = {f"{kind}_ap": score.ap, f"{kind}_ap50": score.ap50}
            by_class.setdefault(label, {}).update(measured)
    return by_class


def scores_by_label(evaluation: COCOeval) -> dict[int, ClassScore]:
    """Read each class's AP from an evaluation. Classes with no ground truth are left out."""
    by_class = np.moveaxis(evaluation.eval["precision"][..., 0, 0], 2, 0)  # (class, IoU, recall)
    return {
        int(label): ClassScore(float(precision.mean()), float(precision[0].mean()), precision[0])
        for label, precision in zip(evaluation.params.catIds, by_class, strict=True)
        if precision[0, 0] >= 0
    }


def run_cocoeval(image_results: Mapping[int, ImageResult], iou_type: str) -> COCOeval:
    """Evaluate and accumulate with pycocotools. `iou_type` is "bbox" or "segm"."""
    with redirect_stdout(io.StringIO()):  # pycocotools prints its progress
        ground_truth, detections = (
            _as_coco(image_results, side) for side in ("ground_truth", "detections")
        )
        evaluation = _COCOeval(ground_truth, detections, iou_type)
        # The area ranges for small, medium and large objects would take three quarters of the time.
        evaluation.params.areaRng, evaluation.params.areaRngLbl = [[0, float("inf")]], ["all"]
        evaluation.params.maxDets = [100]
        evaluation.evaluate()
        for result in filter(None, evaluation.evalImgs):
            # Ignore unmatched detections in an ignore mask, as for a crowd but in every class.
            ignored = [detections.anns[n].get("in_ignore_region", False) for n in result["dtIds"]]
            result["dtIgnore"] |= (result["dtMatches"] == 0) & np.array(ignored, bool)
        evaluation.accumulate()
    return evaluation


def iou_types(masks: bool) -> dict[str, str]:
    """Map our name for each kind of AP to the name in pycocotools."""
    return {"box": "bbox", "mask": "segm"} if masks else {"box": "bbox"}


def _as_coco(image_results: Mapping[int, ImageResult], side: str) -> COCO:
    sizes_hw = {image: image_results[image].size_hw for image in sorted(image_results)}
    labels = {
        record["category_id"] for each in image_results.values() for record in each.ground_truth
    }
    coco = COCO()
    coco.dataset = {
        "images": [
            {"id": image, "height": height, "width": width}
            for image, (height, width) in sizes_hw.items()
        ],
        "categories": [{"id": label} for label in sorted(labels) or [0]],
        "annotations": numbered(
            [r for image in sizes_hw for r in getattr(image_results[image], side)]
        ),
    }
    coco.createIndex()
    return coco
