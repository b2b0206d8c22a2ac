"""COCO average precision."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from hotcoco import COCO, COCOeval

from detsan.datasets import load_rles
from detsan.detection.scoring.limits import scored_detections
from detsan.detection.targets.objects import Floats
from detsan.training.data.selection import Selection
from detsan.training.evaluation.crowding import independent_parts, is_crowded, possible_matches
from detsan.training.evaluation.records import (
    Record,
    box_record,
    encode_mask,
    numbered,
    to_records,
)
from detsan.training.models import Detections, Target
from detsan.training.models.ignore_regions import covered_fraction

_MIN_IGNORED_FRACTION = 0.5  # of a detection's box that must lie in an ignore mask
# COCO ignores ground truth whose area is outside this range, and unmatched detections too.
AREA_RANGE = [0.0, 1e12]
_IGNORED_AREA = 2e12
_TIE_STEP = 1e-14  # far below the last digit of a score, even for millions of detections


@dataclass(frozen=True)
class ImageResult:
    """One image's ground truth and detections. It is plain data, so ranks can exchange it."""

    size_hw: tuple[int, int]
    ground_truth: list[Record]
    detections: list[Record]
    tiles: int = 1

    @property
    def objects(self) -> int:
        return sum(not record["iscrowd"] for record in self.ground_truth)


class ClassScore(NamedTuple):
    ap: float
    ap50: float
    precision: Floats  # at an IoU of 0.5, for evenly spaced recalls from 0 to 1


class Evaluator:
    """Builds an `ImageResult` from the dataset's annotations, at the image's original size."""

    def __init__(self, selection: Selection, model_classes: Sequence[str] | None = None) -> None:
        """`model_classes` are matched to the dataset's classes by name."""
        self._selection = selection
        names = selection.dataset.class_names
        self._labels = dataset_labels(model_classes or names, names)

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


def dataset_labels(model_classes: Sequence[str], names: Sequence[str]) -> Sequence[int]:
    """Return each model class's label among a dataset's `names`, or a label past them."""
    if list(model_classes) == list(names):
        return range(len(names))
    last = {name: label for label, name in enumerate(names)}
    return [last.get(name, len(names) + n) for n, name in enumerate(model_classes)]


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
    assert evaluation.eval is not None
    by_class = np.moveaxis(evaluation.eval["precision"][..., 0, 0], 2, 0)  # (class, IoU, recall)
    return {
        int(label): ClassScore(float(precision.mean()), float(precision[0].mean()), precision[0])
        for label, precision in zip(evaluation.params.cat_ids, by_class, strict=True)
        if precision[0, 0] >= 0
    }


def detection_limit(image_results: Mapping[int, ImageResult]) -> int:
    """Return how many detections count per image and class."""
    return scored_detections(result.objects for result in image_results.values())


def run_cocoeval(image_results: Mapping[int, ImageResult], iou_type: str) -> COCOeval:
    """Evaluate and accumulate. `iou_type` is "bbox" or "segm"."""
    ground_truth, detections = coco_documents(image_results, iou_type)
    evaluation = COCOeval(COCO(ground_truth), COCO(detections), iou_type)
    evaluation.params.area_rng, evaluation.params.area_rng_lbl = [AREA_RANGE], ["all"]
    evaluation.params.max_dets = [detection_limit(image_results)]
    evaluation.evaluate()
    evaluation.accumulate()
    return evaluation


def iou_types(masks: bool) -> dict[str, str]:
    """Map our name for each kind of AP to COCO's."""
    return {"box": "bbox", "mask": "segm"} if masks else {"box": "bbox"}


def coco_documents(
    image_results: Mapping[int, ImageResult], iou_type: str
) -> tuple[Record, Record]:
    """Return the ground truth and the detections, with all that is ignored put in COCO's terms."""
    images: list[Record] = []
    ground_truth, detections = [], []
    for (height, width), objects, found in _parts(image_results, iou_type):
        image = {"image_id": len(images)}
        images.append({"id": len(images), "height": height, "width": width})
        ground_truth += [record | image for record in objects]
        detections += [
            record | image | ({"area": _IGNORED_AREA} if record.get("in_ignore_region") else {})
            for record in found
        ]
    # A class without ground truth has no AP, but its detections count against precision.
    labels = {record["category_id"] for record in (*ground_truth, *detections)}
    shared = {"images": images, "categories": [{"id": n, "name": str(n)} for n in sorted(labels)]}
    return (
        shared | {"annotations": numbered(ground_truth)},
        shared | {"annotations": numbered(detections)},
    )


def _parts(
    image_results: Mapping[int, ImageResult], iou_type: str
) -> Iterator[tuple[tuple[int, int], list[Record], list[Record]]]:
    """Yield what COCO gets as one image. It compares all pairs, so a crowded one is divided."""
    results = [result for _, result in sorted(image_results.items())]
    is_any_divided = any(is_crowded(each.ground_truth, each.detections) for each in results)
    limit, order = detection_limit(image_results), count()
    for result in results:
        objects, found = _with_difficult_copies(result, iou_type), result.detections
        if is_any_divided:  # equal scores must keep their order, whichever part they are in
            found = [each | {"score": each["score"] - next(order) * _TIE_STEP} for each in found]
        if not is_crowded(result.ground_truth, found):
            yield result.size_hw, objects, found
            continue
        ranks: dict[int, Iterator[int]] = defaultdict(count)
        found = sorted(found, key=lambda record: -record["score"])
        found = [record for record in found if next(ranks[record["category_id"]]) < limit]
        for part in independent_parts(objects, found, iou_type):
            yield result.size_hw, *part


def _with_difficult_copies(result: ImageResult, iou_type: str) -> list[Record]:
    """Return the ground truth, with an ignored copy of a difficult object for each possible match.

    As in VOC, any number of detections may match it, by the usual IoU. COCO's crowds have another
    overlap, and its other objects are matched only once.
    """
    difficult = [record for record in result.ground_truth if record.get("difficult")]
    return [record for record in result.ground_truth if not record.get("difficult")] + [
        difficult[row] | {"iscrowd": 0, "area": _IGNORED_AREA}
        for row, _, _ in possible_matches(difficult, result.detections, iou_type)
    ]
