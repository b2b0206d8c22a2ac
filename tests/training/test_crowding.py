import numpy as np
import pytest
import torch

from detsan.training.evaluation import crowding
from detsan.training.evaluation.counts import Matches
from detsan.training.evaluation.metrics import (
    ImageResult,
    class_scores,
    coco_documents,
    run_cocoeval,
)
from detsan.training.evaluation.records import box_record, encode_mask
from detsan.training.results.mistakes import match_detections


def record(label, box, **more):
    mask = torch.zeros(64, 64, dtype=torch.bool)
    x1, y1, x2, y2 = box.clip(0).astype(int)
    mask[y1:y2, x1:x2] = True
    return box_record(0, int(label), box.tolist()) | {"segmentation": encode_mask(mask)} | more


def image_result(rng):
    """Objects that overlap, with crowds and difficult ones, and many equal scores."""
    corners, labels, kinds = rng.uniform(0, 50, (90, 2)), rng.integers(2, size=90), rng.random(90)
    boxes = np.hstack([corners, corners + rng.uniform(5, 14, (90, 2))])
    objects = [
        record(label, box, iscrowd=int(kind < 0.2), difficult=bool(kind < 0.1))
        for label, box, kind in zip(labels, boxes, kinds, strict=True)
    ]
    found = [
        record(labels[n], boxes[n] + rng.normal(0, 0.7, 4), score=round(rng.random(), 1))
        for n in rng.integers(90, size=250)
    ]
    return ImageResult((64, 64), objects, found)


def test_dividing_crowded_images_changes_no_result(monkeypatch):
    def measure():
        matches = Matches.of(run_cocoeval(results, "bbox"))
        pairs = match_detections(results[0].ground_truth, results[0].detections, [0.2, 0.4])
        return class_scores(results, masks=True), matches.counts(0.5), pairs

    rng = np.random.default_rng(0)
    results = {image: image_result(rng) for image in range(2)}
    whole = measure()
    monkeypatch.setattr(crowding, "_MAX_PAIRS", 0)
    monkeypatch.setattr(crowding, "_RECORDS_PER_PART", 20)
    assert len(coco_documents(results, "bbox")[0]["images"]) > 10
    assert measure() == whole


def test_thousands_of_objects_are_compared_in_small_parts():
    corners = 10 * np.argwhere(np.ones((50, 50)))
    objects = [box_record(0, 0, box) for box in np.hstack([corners, corners + 11]).tolist()]
    results = {0: ImageResult((1001, 1001), objects, [o | {"score": 0.9} for o in objects])}
    images = [each["image_id"] for each in coco_documents(results, "bbox")[0]["annotations"]]
    assert np.bincount(images).max() <= 100
    assert class_scores(results, masks=False)[0]["box_ap"] == pytest.approx(1)
