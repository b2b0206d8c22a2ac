"""CPU seconds that pycocotools, faster-coco-eval and hotcoco take to score the same validation.

python benchmarks/scoring_speed.py

The generated images have crowds, difficult objects and detections in ignore masks. Each library
gets the documents that detsan builds, and its precision table is compared with pycocotools'.
"""

import io
import time
from contextlib import redirect_stdout

import faster_coco_eval
import hotcoco
import numpy as np
from pycocotools import coco, cocoeval
from pycocotools import mask as rle

from detsan.training.evaluation.metrics import (
    AREA_RANGE,
    ImageResult,
    coco_documents,
    detection_limit,
)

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


def image_result(image, classes, objects, detections):
    rng = np.random.default_rng(image)
    boxes = rng.uniform((5, 5, 12, 12), (SIDE - 40, SIDE - 40, 30, 30), (objects, 4))
    labels, kinds = rng.integers(classes, size=objects), rng.random(objects).tolist()
    truth = [
        record(image, label, box, iscrowd=int(kind < 0.1), difficult=kind < 0.05)
        for label, box, kind in zip(labels, boxes, kinds, strict=True)
    ]
    found = [
        record(image, labels[n], boxes[n] + rng.normal(0, 1.5, 4), score=rng.random())
        | {"in_ignore_region": rng.random() < 0.05}
        for n in rng.integers(objects, size=detections)
    ]
    return ImageResult((SIDE, SIDE), truth, found)


def score(library, results, iou_type):
    load, evaluator = LIBRARIES[library]
    documents = coco_documents(results, iou_type)
    started = time.process_time()
    with redirect_stdout(io.StringIO()):
        evaluation = evaluator(*map(load, documents), iou_type)
        evaluation.params.areaRng, evaluation.params.areaRngLbl = [AREA_RANGE], ["all"]
        evaluation.params.maxDets = [detection_limit(results)]
        evaluation.evaluate()
        evaluation.accumulate()
    return time.process_time() - started, np.asarray(evaluation.eval["precision"])


def main():
    for case, (images, *counts) in CASES.items():
        results = {image: image_result(image, *counts) for image in range(images)}
        for iou_type in ("bbox", "segm"):
            scored = {library: score(library, results, iou_type) for library in LIBRARIES}
            for library, (seconds, precision) in scored.items():
                gap = np.abs(precision - scored["pycocotools"][1]).max()
                print(f"{case:7}{iou_type:5}{library:17}{seconds:6.2f} s, differs by {gap:.0e}")


if __name__ == "__main__":
    main()
