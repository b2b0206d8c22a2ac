"""The scores of a validation, and what they are computed from."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from detsan.datasets import load_rles
from detsan.datasets.text import match_class_names
from detsan.detection.boxes import to_xyxy
from detsan.detection.scoring import (
    Instances,
    Matching,
    ScoredImage,
    mean_ap,
    sorted_by_id,
    within_ap_limit,
)
from detsan.detection.scoring.masks import by_masks
from detsan.training.data.selection import Selection
from detsan.training.evaluation.records import encode_mask, to_records
from detsan.training.models import Detections, Target
from detsan.training.models.detector import covered_fraction

_MIN_IGNORED_FRACTION = 0.5  # of a detection's box that must lie in an ignore mask


class Validation:
    """COCO's box and mask AP of images, which are given by their rows in the dataset."""

    def __init__(self, images: Mapping[int, ScoredImage], masks: bool) -> None:
        self.images = sorted_by_id(images)
        listed = list(self.images.values())
        # A run must not end at a validation, however slow that is.
        given = replace(Matching.of(listed, "xyxy"), refuses_piles=False)
        self.matching, self.max_detections = within_ap_limit(given)
        self.matches = self.matching.table()  # of boxes, at an IoU of 0.5
        self.class_scores = {"box": self.matching.class_scores()}
        if masks:
            self.class_scores["mask"] = by_masks(self.matching, listed).class_scores()

    def scores(self, label: int | None = None) -> dict[str, float]:
        """Return `box_ap`, `box_ap50` and the same for masks, for one label or as their mean."""
        scores: dict[str, float] = {}
        for kind, by_label in self.class_scores.items():
            scores |= mean_ap(by_label if label is None else {label: by_label[label]}, kind)
        return scores


class Evaluator:
    """Pairs detections with the dataset's annotations, at the image's original size."""

    def __init__(self, selection: Selection, model_classes: Sequence[str] | None = None) -> None:
        """`model_classes` are matched to the dataset's classes by name."""
        self._selection = selection
        names = selection.dataset.class_names
        self._labels = dataset_labels(model_classes or names, names)

    def __call__(
        self, image: int, detections: Detections, input_hw: Sequence[int], _: Any
    ) -> ScoredImage:
        """`detections` are in the pixels of the model's input, whose size is `input_hw`."""
        selection, dataset = self._selection, self._selection.dataset
        rows, size_hw = selection.annotations_of(image), selection.size_hw(image)
        detections = detections.resized(input_hw, size_hw)
        predicted = _as_written(detections, size_hw, self._labels)
        if (region := selection.ignore_mask(image)) is not None:
            inside = covered_fraction(detections.boxes_xyxy.cpu(), torch.from_numpy(region))
            predicted = replace(predicted, in_ignore_region=inside.numpy() >= _MIN_IGNORED_FRACTION)
        ground_truth = Instances(
            selection.subset.boxes_xyxy[rows],
            dataset.objects.label[rows],
            is_crowd=dataset.objects.crowd[rows],
            is_difficult=dataset.objects.difficult[rows],
            masks=load_rles(dataset, rows, size_hw) if selection.masks else None,
        )
        return ScoredImage(ground_truth, predicted, size_hw, dataset.images.id[image])


def dataset_labels(model_classes: Sequence[str], names: Sequence[str]) -> list[int]:
    """Return each model class's label among a dataset's `names`, or a label past them."""
    labels = match_class_names(model_classes, names)
    return [len(names) + n if label is None else label for n, label in enumerate(labels)]


def result_from_target(
    image: int, detections: Detections, input_hw: Sequence[int], target: Target
) -> ScoredImage:
    """Pair detections with a target of a user's Dataset, as their ground truth."""
    size_hw, count = (input_hw[0], input_hw[1]), len(target["labels"])
    is_crowd = np.zeros(count, bool)
    for row, flag in zip(range(count), target.get("iscrowd", ()), strict=False):
        is_crowd[row] = bool(flag)
    ground_truth = Instances(
        np.array(target["boxes"].tolist(), float).reshape(-1, 4),
        np.array(target["labels"].tolist(), int),
        is_crowd=is_crowd,
        masks=[encode_mask(mask.cpu()) for mask in target.get("masks", ())] or None,
    )
    labels = range(int(detections.labels.max()) + 1 if len(detections) else 0)
    return ScoredImage(ground_truth, _as_written(detections, size_hw, labels), size_hw)


def _as_written(
    detections: Detections, size_hw: tuple[int, int], labels: Sequence[int]
) -> Instances:
    """Round detections as `predict` does, so that its file gets the same AP."""
    records = to_records(detections, 0, size_hw, labels)
    return Instances(
        to_xyxy(np.array([record["bbox"] for record in records], float).reshape(-1, 4), "xywh"),
        np.array([record["category_id"] for record in records], int),
        np.array([record["score"] for record in records], float),
        masks=[record["segmentation"] for record in records if "segmentation" in record] or None,
    )
