"""Mask AP beside that of pycocotools and hotcoco, also where only nearby masks are compared."""

import hotcoco
import numpy as np
import pytest
from detections_kit import coco_scores, from_records
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detsan.detection.scoring import Matching, masks, matching, mean_ap, within_ap_limit


def record(image, label, box_xywh, side=64, **more):
    """Its mask is a triangle, so that masks and boxes overlap differently."""
    x, y, w, h = box_xywh = np.asarray(box_xywh, float).tolist()
    (mask,) = rle.frPyObjects([[x, y, x + w, y, x, y + h]], side, side)
    mask["counts"] = mask["counts"].decode()
    shape = {"bbox": box_xywh, "area": 1, "iscrowd": 0, "segmentation": mask}
    return {"image_id": image, "category_id": int(label), **shape, **more}


def scene(image, difficult=0.0):
    """Objects that overlap, with crowds, and many equal scores."""
    rng = np.random.default_rng(image)
    boxes = rng.uniform((0, 0, 5, 5), (50, 50, 14, 14), (90, 4))
    labels, kinds = rng.integers(2, size=90), rng.random(90).tolist()
    objects = [
        record(image, label, box, iscrowd=int(kind > 0.9), difficult=kind < difficult)
        for label, box, kind in zip(labels, boxes, kinds, strict=True)
    ]
    found = [
        record(image, labels[n], boxes[n] + rng.normal(0, 0.7, 4), score=round(rng.random(), 1))
        for n in rng.integers(90, size=250)
    ]
    return objects, found


def indexed(document):
    dataset = COCO()
    dataset.dataset = document
    dataset.createIndex()
    return dataset


@pytest.mark.parametrize(
    ("load", "evaluator"), [(indexed, COCOeval), (hotcoco.COCO, hotcoco.COCOeval)]
)
def test_mask_ap_is_that_of_coco(load, evaluator):
    scenes = [scene(0), scene(1)]
    shared = {
        "images": [{"id": n, "height": 64, "width": 64} for n in (0, 1)],
        "categories": [{"id": n, "name": str(n)} for n in (0, 1)],
    }
    documents = (
        shared | {"annotations": [r | {"id": n} for n, r in enumerate(first + second, 1)]}
        for first, second in zip(*scenes, strict=True)
    )
    expected = coco_scores(evaluator(*map(load, documents), "segm"), 100)
    images = [from_records(*each) for each in scenes]
    boxes, _ = within_ap_limit(Matching.of(images, "xyxy"))
    scores = mean_ap(masks.by_masks(boxes, images).class_scores(), "mask")
    assert list(scores.values()) == pytest.approx(expected)


def test_searching_a_crowded_image_changes_no_match(monkeypatch):
    def measure():
        boxes = Matching.of(images, "xyxy")
        tables = boxes.table(), masks.by_masks(boxes, images).table()
        return [column.tolist() for table in tables for column in vars(table).values()]

    images = [from_records(*scene(image, difficult=0.1)) for image in range(2)]
    whole = measure()
    monkeypatch.setattr(masks, "_CROWDED_PAIRS", 0)
    monkeypatch.setattr(matching, "_CROWDED_PAIRS", 0)
    assert measure() == whole


def test_of_thousands_of_masks_only_neighbors_are_compared(monkeypatch):
    corners = 10 * np.argwhere(np.ones((50, 50)))
    objects = [record(0, 0, [*corner, 11, 11], side=501) for corner in corners]
    images = [from_records(objects, [each | {"score": 0.9} for each in objects])]
    compared, iou = [], rle.iou
    monkeypatch.setattr(
        rle, "iou", lambda a, b, c: compared.append(len(a) * len(b)) or iou(a, b, c)
    )
    assert masks.by_masks(Matching.of(images, "xyxy"), images).ap50() == 1
    assert 0 < sum(compared) < len(objects) ** 2 / 20
