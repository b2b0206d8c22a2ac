"""`check --predictions`, the scoring of `evaluate` and pycocotools give one AP."""

import json

import numpy as np
import pytest
from dataset_files import write
from detections_kit import detect, scenes
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import detsan
from detsan.training.evaluation.metrics import ImageResult, class_scores, mean_scores
from detsan.training.evaluation.records import box_record, numbered

SIZE_HW = (900, 900)


def records(image, side):
    rows = zip(side.labels.tolist(), side.boxes.round().tolist(), strict=True)
    return [box_record(image, label, box) for label, box in rows]


def image_result(number, image):
    """Scores have one digit, so that many are equal."""
    scores = np.random.default_rng(number).random(len(image.detections.labels)).round(1).tolist()
    pairs = zip(records(number, image.detections), scores, strict=True)
    found = [record | {"score": score} for record, score in pairs]
    return ImageResult(SIZE_HW, records(number, image.ground_truth), found)


def pycocotools_ap(dataset, predictions, limit):
    truth = COCO(dataset)
    scorer = COCOeval(truth, truth.loadRes(str(predictions)), "bbox")
    scorer.params.maxDets, scorer.params.areaRng = [limit], [[0, 1e10]]
    scorer.evaluate()
    scorer.accumulate()
    precision = scorer.eval["precision"]
    return {"box_ap": precision.mean(), "box_ap50": precision[0].mean()}


@pytest.mark.parametrize(
    ("objects", "ids", "limit"), [(20, [1], 100), (150, [1], 300), (120, [1, 2], 300)]
)
def test_all_three_agree(tmp_path, objects, ids, limit):
    images = scenes(2, (objects, objects), ids, sizes=[SIZE_HW], sides=(0.02, 0.05))
    results = dict(enumerate(map(image_result, (0, 1), detect(images, clutter=180))))
    document = {
        "info": {},
        "images": [{"id": n, "file_name": f"{n}.jpg", "height": 900, "width": 900} for n in (1, 0)],
        "annotations": numbered([r for each in results.values() for r in each.ground_truth]),
        "categories": [{"id": n, "name": str(n)} for n in ids],
    }
    dataset = write(tmp_path / "val.json", json.dumps(document))
    found = [record for each in results.values() for record in each.detections]
    predictions = write(tmp_path / "results.json", json.dumps(found))

    expected = pycocotools_ap(dataset, predictions, limit)
    checked = detsan.check(dataset, predictions=predictions, images="none").summary["predictions"]
    assert {key: checked[key] for key in expected} == pytest.approx(expected)
    assert checked["max_detections"] == limit
    assert mean_scores(class_scores(results, masks=False), masks=False) == pytest.approx(expected)
