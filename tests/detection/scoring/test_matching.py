"""AP beside pycocotools', and the kinds of error."""

from dataclasses import replace

import numpy as np
import pytest
from detections_kit import detect, evaluation, letterboxed, scenes, with_detections
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detsan import DetsanError
from detsan.detection.scoring import Boxes, ScoredImage, diagnose, matching
from detsan.detection.scoring.errors import count_errors
from detsan.detection.scoring.matching import COCO_IOUS, Matching


def with_crowds(image):
    truth = image.ground_truth
    return replace(image, ground_truth=replace(truth, is_crowd=np.arange(len(truth.labels)) == 2))


def pycocotools_stats(images):
    def records(side):
        return [
            {"image_id": n, "bbox": box.tolist(), "category_id": int(own.labels[row]), "area": 1}
            | {"iscrowd": int(own.is_crowd is not None and own.is_crowd[row])}
            | {"score": 0 if own.scores is None else own.scores[row]}
            for n, own in enumerate(getattr(image, side) for image in images)
            for row, box in enumerate(own.boxes)
        ]

    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": n} for n in range(len(images))],
        "categories": [{"id": n} for n in range(1, 5)],
        "annotations": [r | {"id": n} for n, r in enumerate(records("ground_truth"), 1)],
    }
    truth.createIndex()
    scorer = COCOeval(truth, truth.loadRes(records("detections")), "bbox")
    scorer.evaluate()
    scorer.accumulate()
    scorer.summarize()
    return scorer.stats


@pytest.mark.parametrize(("clutter", "crowded_pairs"), [(5, 50), (400, 2000)])
def test_ap_is_that_of_pycocotools(clutter, crowded_pairs, monkeypatch):
    monkeypatch.setattr(matching, "_CROWDED_PAIRS", crowded_pairs)
    monkeypatch.setattr(matching, "_PAIRS_AT_ONCE", 100)
    images = detect(scenes(12, objects=(0, 12)), jitter=0.1, confusion=0.2, clutter=clutter)
    images = evaluation(list(map(with_crowds, images))).images
    own = Matching.of(images, "xywh")
    own = replace(own, detections=own.detections.best_of_each_class(100))
    by_iou = [np.mean(list(own.ap_by_class(iou).values())) for iou in COCO_IOUS]
    assert [np.mean(by_iou), by_iou[0]] == pytest.approx(pycocotools_stats(images)[:2])


def test_equal_overlaps_go_to_the_object_that_pycocotools_takes():
    def squares(*lefts):
        return np.array([[x, 0, 10, 10] for x in lefts], float)

    truth = Boxes(squares(0, 4), np.ones(2, int))
    images = [ScoredImage(truth, Boxes(squares(2, 5), np.ones(2, int), np.array([0.9, 0.8])))]
    assert Matching.of(images, "xywh").ap50() == pytest.approx(pycocotools_stats(images)[1])


def test_a_pile_of_objects_is_refused_but_not_a_pile_of_detections():
    def pile(count):
        return Boxes(np.tile([0.0, 0, 9, 9], (count, 1)), np.ones(count, int), np.ones(count))

    assert Matching.of([ScoredImage(pile(3), pile(20_000))], "xyxy").ap50() == 1
    piles = [ScoredImage(pile(3000), pile(3000))]
    with pytest.raises(DetsanError, match="more than 2,600,000 pairs"):
        Matching.of(piles, "xyxy").ap50()
    assert diagnose(evaluation(piles)).ap50 is None


@pytest.mark.parametrize(
    ("change", "given_as", "rules"),
    [
        (None, "xywh", []),
        (None, "cxcywh", ["prediction-format"]),
        (lambda corners, _: corners[:, [1, 0, 3, 2]], "xywh", ["prediction-scale"]),
        (letterboxed, "xywh", ["prediction-scale"]),
        (lambda corners, size: corners[::-1] + 3 * size[0], "xywh", ["ap-near-zero"]),
    ],
)
def test_crowded_images_are_diagnosed(change, given_as, rules):
    images = scenes(2, objects=(3000, 3000), sizes=[(3000, 4000)], sides=(0.003, 0.008))
    images = with_detections(detect(images, clutter=300), change)
    found = diagnose(evaluation(images, detections_as=given_as))
    assert [each.rule for each in filter(None, [*found.causes, found.note])] == rules


def test_each_kind_of_error():
    def squares(*lefts):
        return np.array([[x, 0, x + 10, 10] for x in lefts], float)

    truth = Boxes(squares(0, 20, 40, 60, 80), np.ones(5, int))
    found = Boxes(squares(0, 1, 20, 45, 200, 60), np.array([1, 1, 2, 1, 1, 1]), -np.arange(6.0))
    assert count_errors(Matching.of([ScoredImage(truth, found)], "xyxy")) == {
        "correct": 1,
        "duplicate": 1,
        "class": 1,
        "location": 1,
        "background": 1,
        "missed": 2,
    }


def test_a_difficult_object_is_not_missed_and_excuses_any_number_of_detections():
    boxes = np.array([[0, 0, 9, 9], [20, 0, 29, 9], [40, 0, 49, 9]], float)
    truth = Boxes(boxes, np.ones(3, int), is_difficult=np.array([True, False, True]))
    found = Boxes(boxes[[0, 0, 1]], np.ones(3, int), np.array([0.9, 0.8, 0.7]))
    assert Matching.of([ScoredImage(truth, found)], "xyxy").ap50() == 1
