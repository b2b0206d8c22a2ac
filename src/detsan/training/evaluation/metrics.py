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
from detsan.training.evaluation.records import Record, box_record, encode_mask, numbered, to_records

_EXCUSED_SHARE = 0.5  # of a detection's box that lies in an ignore mask


@dataclass(frozen=True)
class ImageResult:
    """One image's objects and detections. It is plain data, so ranks can pool theirs."""

    size_hw: tuple[int, int]
    ground_truth: list[Record]
    detections: list[Record]


class ClassScore(NamedTuple):
    ap: float
    ap50: float
    precision: Floats  # at an IoU of 0.5, for evenly spaced recalls from 0 to 1


class Evaluator:
    """Judges against the annotations as their files give them, at the image's own size."""

    def __init__(self, selection: Selection, model_classes: Sequence[str] | None = None) -> None:
        """`model_classes` are matched to the dataset's by name, where they may differ."""
        self._selection = selection
        own = list(selection.dataset.class_names)
        self._labels: Sequence[int] = range(len(own))
        if model_classes is not None and list(model_classes) != own:
            last = {name: label for label, name in enumerate(own)}
            self._labels = [last.get(name, len(own)) for name in model_classes]

    def __call__(
        self, image: int, detections: Detections, input_hw: Sequence[int], _: Any
    ) -> ImageResult:
        """What was `found` in an image that had been resized to `input_hw`."""
        size_hw = self._selection.size_hw(image)
        detections = detections.resized(input_hw, size_hw)
        records = to_records(detections, image, size_hw, self._labels)
        if (region := self._selection.ignore_mask(image)) is not None:
            shares = covered_fraction(detections.boxes_xyxy.cpu(), torch.from_numpy(region))
            for record, share in zip(records, shares.tolist(), strict=True):
                record["in_ignore_region"] = share >= _EXCUSED_SHARE
        return ImageResult(size_hw, self._ground_truth(image), records)

    def _ground_truth(self, image: int) -> list[Record]:
        selection = self._selection
        rows, labels = selection.annotations_of(image), selection.dataset.objects.label
        records = [
            box_record(image, int(labels[row]), box) | {"iscrowd": int(selection.is_region[row])}
            for row, box in zip(rows, selection.subset.boxes_xyxy[rows].tolist(), strict=True)
        ]
        if selection.masks:
            masks = load_rles(selection.dataset, rows, selection.size_hw(image))
            for record, mask in zip(records, masks, strict=True):
                record["segmentation"] = mask
        return records


def result_from_target(
    image: int, detections: Detections, input_hw: Sequence[int], target: Target
) -> ImageResult:
    """For a user's own Dataset, whose targets are all that is known."""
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
    """`box_ap` and `box_ap50`, and the same for masks, from 0 to 1."""
    names = [f"{kind}_{measure}" for kind in iou_types(masks) for measure in ("ap", "ap50")]
    return {n: sum(own[n] for own in by_class.values()) / max(1, len(by_class)) for n in names}


def class_scores(
    image_results: Mapping[int, ImageResult], masks: bool
) -> dict[int, dict[str, float]]:
    """By label. A class with no true object has none."""
    by_class: dict[int, dict[str, float]] = {}
    for kind, iou_type in iou_types(masks).items():
        for label, score in scores_by_label(run_cocoeval(image_results, iou_type)).items():
            measured = {f"{kind}_ap": score.ap, f"{kind}_ap50": score.ap50}
            by_class.setdefault(label, {}).update(measured)
    return by_class


def scores_by_label(evaluation: COCOeval) -> dict[int, ClassScore]:
    """A class with no true object has no score."""
    by_class = np.moveaxis(evaluation.eval["precision"][..., 0, 0], 2, 0)  # (class, IoU, recall)
    return {
        int(label): ClassScore(float(precision.mean()), float(precision[0].mean()), precision[0])
        for label, precision in zip(evaluation.params.catIds, by_class, strict=True)
        if precision[0, 0] >= 0
    }


def run_cocoeval(image_results: Mapping[int, ImageResult], iou_type: str) -> COCOeval:
    """Accumulated, for "bbox" or "segm"."""
    with redirect_stdout(io.StringIO()):  # pycocotools narrates
        ground_truth, detections = (
            _index(image_results, side) for side in ("ground_truth", "detections")
        )
        evaluation = COCOeval(ground_truth, detections, iou_type)
        # The bands for small, medium and large objects would take three quarters of the time.
        evaluation.params.areaRng, evaluation.params.areaRngLbl = [[0, float("inf")]], ["all"]
        evaluation.params.maxDets = [100]
        evaluation.evaluate()
        for result in filter(None, evaluation.evalImgs):
            # As with a crowd, but for every class: a detection that matched nothing is excused.
            excused = [detections.anns[n].get("in_ignore_region", False) for n in result["dtIds"]]
            result["dtIgnore"] |= (result["dtMatches"] == 0) & np.array(excused, bool)
        evaluation.accumulate()
    return evaluation


def iou_types(masks: bool) -> dict[str, str]:
    """Our name and pycocotools' for each kind of AP."""
    return {"box": "bbox", "mask": "segm"} if masks else {"box": "bbox"}


def _index(image_results: Mapping[int, ImageResult], side: str) -> COCO:
    images = sorted(image_results)
    labels = {
        record["category_id"] for each in image_results.values() for record in each.ground_truth
    }
    coco = COCO()
    coco.dataset = {
        "images": [
            {
                "id": image,
                "height": image_results[image].size_hw[0],
                "width": image_results[image].size_hw[1],
            }
            for image in images
        ],
        "categories": [{"id": label} for label in sorted(labels) or [0]],
        "annotations": numbered(
            [r for image in images for r in getattr(image_results[image], side)]
        ),
    }
    coco.createIndex()
    return coco
