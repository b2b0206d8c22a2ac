"""AP beside pycocotools', and the kinds of error."""

from dataclasses import replace

import numpy as np
import pytest
from detections_kit import detect, evaluation, letterboxed, scenes, with_detections
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detsan import DetsanError
from detsan.detection.scoring import (
    Instances,
    Outcome,
    ScoredImage,
    diagnose,
    matching,
    within_ap_limit,
)
from detsan.detection.scoring.matching import Matching, mean_ap


def with_crowds(image):
    truth = image.ground_truth
    return replace(image, ground_truth=replace(truth, is_crowd=np.arange(len(truth.labels)) == 2))


def pycocotools_stats(images):
    def records(side):
        return [
            {"image_id": n, "bbox": box.tolist(), "category_id": int(each.labels[row]), "area": 1}
            | {"iscrowd": int(each.is_crowd is not None and each.is_crowd[row])}
            | {"score": 0 if each.scores is None else each.scores[row]}
            for n, each in enumerate(getattr(image, side) for image in images)
            for row, box in enumerate(each.boxes)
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
    limited, _ = within_ap_limit(Matching.of(images, "xywh"))
    scores = mean_ap(limited.class_scores(), "box")
    assert list(scores.values()) == pytest.approx(pycocotools_stats(images)[:2])


def test_equal_overlaps_go_to_the_object_that_pycocotools_takes():
    def squares(*lefts):
        return np.array([[x, 0, 10, 10] for x in lefts], float)

    truth = Instances(squares(0, 4), np.ones(2, int))
    images = [ScoredImage(truth, Instances(squares(2, 5), np.ones(2, int), np.array([0.9, 0.8])))]
    assert Matching.of(images, "xywh").ap50() == pytest.approx(pycocotools_stats(images)[1])


def test_a_pile_of_objects_is_refused_but_not_a_pile_of_detections():
    def pile(count):
        return Instances(np.tile([0.0, 0, 9, 9], (count, 1)), np.ones(count, int), np.ones(count))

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

    truth = Instances(squares(0, 20, 40, 60, 80), np.ones(5, int))
    found = Instances(squares(0, 1, 20, 45, 200, 60), np.array([1, 1, 2, 1, 1, 1]), -np.arange(6.0))
    assert Matching.of([ScoredImage(truth, found)], "xyxy").table().error_counts() == {
        "correct": 1,
        "duplicate": 1,
        "class": 1,
        "location": 1,
        "background": 1,
        "missed": 2,
    }


def test_a_difficult_object_is_not_missed_and_excuses_any_number_of_detections():
    boxes = np.array([[0, 0, 9, 9], [20, 0, 29, 9], [40, 0, 49, 9]], float)
    truth = Instances(boxes, np.ones(3, int), is_difficult=np.array([True, False, True]))
    found = Instances(boxes[[0, 0, 1]], np.ones(3, int), np.array([0.9, 0.8, 0.7]))
    assert Matching.of([ScoredImage(truth, found)], "xyxy").ap50() == 1


def test_the_table_and_its_views():
    def squares(*lefts):
        return np.array([[x, 0, x + 10, 10] for x in lefts], float)

    truth = Instances(squares(0, 20, 40), np.array([0, 0, 1]))
    scores = np.array([0.2, 0.9, 0.8, 0.7, 0.6])
    found = Instances(squares(40, 0, 20, 20, 90), np.array([1, 0, 1, 2, 0]), scores)
    empty = ScoredImage(truth.take(np.arange(0)), found.take(np.arange(0)))
    table = Matching.of([empty, ScoredImage(truth, found)], "xyxy").table()
    names = [Outcome(each).name for each in table.outcome]
    assert names == ["CORRECT", "CLASS", "CLASS", "BACKGROUND", "CORRECT", "MISSED"]
    assert table.image.tolist() == [1] * 6
    assert table.detection.tolist() == [1, 2, 3, 4, 0, -1]
    assert table.object.tolist() == [0, 1, 1, -1, 2, 1]
    assert table.iou.tolist() == [1, 1, 1, 0, 1, 0]
    assert table.object_counts() == table.above(0.85).object_counts() == {0: 2, 1: 1}
    pairs = [(0, 0), (0, 1), (None, 2), (None, 0), (1, None)]
    assert table.above([0.5] * 3).one_to_one().confusion() == dict.fromkeys(pairs, 1)
    without_errors = table.take(table.is_correct | table.is_missed)
    assert (table.ap(), without_errors.ap()) == pytest.approx([0.5, 0.75], abs=0.005)


def test_a_pile_can_be_scored_on_request(monkeypatch):
    monkeypatch.setattr(matching, "_MAX_NEAR_PAIRS", 0)
    pile = Instances(np.tile([0.0, 0, 9, 9], (300, 1)), np.ones(300, int), np.ones(300))
    assert replace(Matching.of([ScoredImage(pile, pile)], "xyxy"), refuses_piles=False).ap50() == 1
