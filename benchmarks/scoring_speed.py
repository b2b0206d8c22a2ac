"""CPU seconds that detsan, pycocotools, faster-coco-eval and hotcoco take to score one validation.

python benchmarks/scoring_speed.py

The generated images have crowds. Each AP is compared with pycocotools'.
"""

import io
import time
from contextlib import redirect_stdout
from itertools import chain

import faster_coco_eval
import hotcoco
import numpy as np
from pycocotools import coco, cocoeval
from pycocotools import mask as rle

from detsan.detection.boxes import to_xyxy
from detsan.detection.scoring import Instances, Matching, ScoredImage, mean_ap, within_ap_limit
from detsan.detection.scoring.masks import by_masks

SIDE = 400
# Images, classes, objects per image and detections per image.
CASES = {"photos": (500, 20, 7, 100), "cells": (20, 1, 300, 375)}


def indexed(document):
    dataset = coco.COCO()
    dataset.dataset = document
    dataset.createIndex()
    return dataset


LIBRARIES = {
    "pycocotools": (indexed, cocoeval.COCOeval),
    "faster-coco-eval": (faster_coco_eval.COCO, faster_coco_eval.COCOeval_faster),
    "hotcoco": (hotcoco.COCO, hotcoco.COCOeval),
}


def record(image, label, box, **more):
    (mask,) = rle.frPyObjects(np.array([box]), SIDE, SIDE)
    shape = {"bbox": box.tolist(), "area": float(box[2] * box[3]), "iscrowd": 0}
    mask["counts"] = mask["counts"].decode()
    return {"image_id": image, "category_id": int(label), **shape, "segmentation": mask, **more}


def scene(image, classes, objects, detections):
    """Return the records of one image's objects and detections."""
    rng = np.random.default_rng(image)
    boxes = rng.uniform((5, 5, 12, 12), (SIDE - 40, SIDE - 40, 30, 30), (objects, 4))
    labels, kinds = rng.integers(classes, size=objects), rng.random(objects).tolist()
    truth = [
        record(image, label, box, iscrowd=int(kind < 0.1))
        for label, box, kind in zip(labels, boxes, kinds, strict=True)
    ]
    found = [
        record(image, labels[n], boxes[n] + rng.normal(0, 1.5, 4), score=rng.random())
        for n in rng.integers(objects, size=detections)
    ]
    return truth, found


def instances(records):
    keys = "bbox", "category_id", "score", "iscrowd"
    boxes, *columns = (np.array([each.get(key, 0) for each in records]) for key in keys)
    return Instances(to_xyxy(boxes, "xywh"), *columns, masks=[r["segmentation"] for r in records])


def score_with_detsan(scenes, iou_type):
    started = time.process_time()
    images = [ScoredImage(*map(instances, sides)) for sides in scenes]
    matching, limit = within_ap_limit(Matching.of(images, "xyxy"))
    matching = by_masks(matching, images) if iou_type == "segm" else matching
    ap = mean_ap(matching.class_scores(), iou_type)[f"{iou_type}_ap"]
    return time.process_time() - started, ap, limit


def score(library, scenes, classes, iou_type, limit):
    load, evaluator = LIBRARIES[library]
    shared = {
        "images": [{"id": n, "height": SIDE, "width": SIDE} for n in range(len(scenes))],
        "categories": [{"id": n, "name": str(n)} for n in range(classes)],
    }
    documents = [
        shared | {"annotations": [r | {"id": n} for n, r in enumerate(chain(*side), 1)]}
        for side in zip(*scenes, strict=True)
    ]
    started = time.process_time()
    with redirect_stdout(io.StringIO()):
        evaluation = evaluator(*map(load, documents), iou_type)
        evaluation.params.areaRng, evaluation.params.areaRngLbl = [[0, 1e12]], ["all"]
        evaluation.params.maxDets = [limit]
        evaluation.evaluate()
        evaluation.accumulate()
    return time.process_time() - started, np.mean(evaluation.eval["precision"])


def main():
    for case, (images, classes, *counts) in CASES.items():
        scenes = [scene(image, classes, *counts) for image in range(images)]
        for iou_type in ("bbox", "segm"):
            *ours, limit = score_with_detsan(scenes, iou_type)
            scored = {name: score(name, scenes, classes, iou_type, limit) for name in LIBRARIES}
            for name, (seconds, ap) in (scored | {"detsan": ours}).items():
                gap = abs(ap - scored["pycocotools"][1])
                print(f"{case:7}{iou_type:5}{name:17}{seconds:6.2f} s, differs by {gap:.0e}")


if __name__ == "__main__":
    main()
