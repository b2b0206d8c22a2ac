from dataclasses import replace

import numpy as np
import pytest
from detections_kit import detect, scenes, with_labels

from detsan.detection.boxes import from_xyxy, iou, to_xyxy
from detsan.detection.review.labels import review_labels
from detsan.detection.review.ranking import DOUBTFUL
from detsan.detection.scoring import Instances, Matching

pytestmark = pytest.mark.filterwarnings("error")

SMALL = {"sides": (0.08, 0.2)}
SCENES = scenes(90, ids=(0, 1, 2), **SMALL)
IMAGES = detect(SCENES, recall=0.97, confusion=0.01)
PART = range(30, 60)


def review(images, class_count=3):
    sizes = np.array([image.size_hw for image in images], float)
    names = [f"c{n}" for n in range(class_count)]
    return review_labels(Matching.of(images, "xyxy"), sizes, [np.arange(len(images))], names)


def boxes(change):
    return lambda truth, size_wh: replace(truth, boxes=change(truth.boxes, np.tile(size_wh, 2)))


def renamed(ids):
    return lambda truth, _: replace(truth, labels=np.array(ids)[truth.labels])


def without(label):
    return lambda truth, _: truth.take(np.flatnonzero(truth.labels != label))


def moved_first(truth, _):
    moved = truth.boxes.copy()
    moved[0, ::2] += 0.45 * (moved[0, 2] - moved[0, 0])
    return replace(truth, boxes=moved)


ERRORS = {
    "missing": lambda truth, _: truth.take(np.arange(1, len(truth))),
    "wrong class": lambda truth, _: replace(
        truth, labels=np.append((truth.labels[0] + 1) % 3, truth.labels[1:])
    ),
    "misplaced": moved_first,
    "spurious": lambda truth, size_wh: Instances(
        np.vstack([np.tile(size_wh, 2) * (0.02, 0.02, 0.14, 0.14), truth.boxes]),
        np.append(truth.labels[0], truth.labels),
    ),
}


@pytest.mark.parametrize(
    ("kind", "class_count"),
    [(kind, n) for kind in ERRORS for n in (1, 3, 80) if (kind, n) != ("wrong class", 1)],
)
def test_a_wrong_label_ranks_high_with_its_kind_and_its_fix(kind, class_count):
    clean = scenes(120, ids=range(class_count), objects=(3, 6), spread=0.8, **SMALL)
    images = detect(clean, recall=1, confusion=0)
    n = next(n for n, image in enumerate(images) if image.detections.scores[0] > 0.85)
    first = review(with_labels(images, [n], ERRORS[kind]), class_count).doubts[:3]
    (worst,) = [doubt for doubt in first if doubt.image == n]
    assert worst.kind == kind
    truth = images[n].ground_truth
    if kind != "spurious":
        assert worst.label == truth.labels[0]
        assert iou(np.array(worst.box_xyxy), truth.boxes[0]) > 0.7


def test_only_the_order_of_the_scores_matters():
    images = with_labels(IMAGES, [3, 40, 77], moved_first)
    logits = [
        replace(image, detections=replace(image.detections, scores=np.log(image.detections.scores)))
        for image in images
    ]
    first, second = ([doubt[:-1] for doubt in review(each).doubts] for each in (images, logits))
    assert first == second != []


@pytest.mark.parametrize("kind", ["missing", "wrong class", "misplaced"])
def test_errors_are_doubted_also_where_they_are_common(kind):
    images = detect(scenes(300, ids=(0, 1, 2), **SMALL), recall=0.97, confusion=0.01)
    spoiled = np.flatnonzero(np.random.default_rng(0).random(len(images)) < 0.7).tolist()
    doubts = review(with_labels(images, spoiled, ERRORS[kind])).doubts
    doubted = {d.image for d in doubts if d.suspicion >= DOUBTFUL and d.kind == kind}
    assert len(doubted.intersection(spoiled)) > 0.5 * len(spoiled)
    assert len(doubted.difference(spoiled)) < 0.1 * len(doubted)


def test_crowds_and_difficult_objects_are_neither_doubted_nor_missing():
    def ignore(truth, _):
        return replace(moved_first(truth, _), is_difficult=np.arange(len(truth)) == 0)

    def crowd(truth, size_wh):
        whole = np.append((0, 0), size_wh)[None]
        return Instances(whole, truth.labels[:1], is_crowd=np.ones(1, bool))

    images = with_labels(with_labels(IMAGES, [5], ignore), [6], crowd)
    doubts = review(images).doubts
    assert not [d for d in doubts if d.image == 6 or (d.image == 5 and d.kind == "misplaced")]


def test_an_image_with_no_detections_is_judged_too():
    nothing = IMAGES[0].detections.take(np.zeros(0, int))
    images = [replace(IMAGES[0], detections=nothing), *IMAGES[1:]]
    assert {doubt.kind for doubt in review(images).doubts if doubt.image == 0} == {"spurious"}


@pytest.mark.parametrize(
    ("images", "reason"),
    [
        (detect(SCENES, recall=0.1), "the model is too weak"),
        (detect(SCENES, recall=0, clutter=0), "the model is too weak"),
        (IMAGES[:4], "it takes 30"),
    ],
)
def test_it_says_when_it_cannot_judge(images, reason):
    result = review(images)
    assert (reason in result.reason, result.doubts) == (True, [])


def test_the_labels_of_a_class_that_the_model_lacks_are_not_doubted():
    images = [replace(image, detections=without(1)(image.detections, None)) for image in IMAGES]
    result, labels = review(images), Matching.of(images, "xyxy").objects.labels
    assert result.weak_classes == [1]
    assert all(labels[doubt.object] != 1 for doubt in result.doubts if doubt.object is not None)


PARTS = {
    "px too far right and": boxes(lambda b, _: b + np.array([25, 20, 25, 20])),
    "multiplied by 1.5": boxes(lambda b, _: b * 0.65),
    "an image of about 41": boxes(lambda b, size: b * 416 / size),
    "mirrored left to right": boxes(lambda b, size: abs(b - size * (1, 0, 1, 0))[:, [2, 1, 0, 3]]),
    "are x1, y1, x2, y2, but": boxes(lambda b, _: to_xyxy(b, "xywh")),
    "are cx, cy, w, h, but": boxes(lambda b, _: to_xyxy(from_xyxy(b, "cxcywh"), "xywh")),
    "1.5 times too large": boxes(
        lambda b, _: to_xyxy(from_xyxy(b, "cxcywh") * (1, 1, 1.5, 1.5), "cxcywh")
    ),
    "% of the image too far right": boxes(lambda b, size: b + size * (0.1, 0, 0.1, 0)),
    "have x and y exchanged": boxes(lambda b, _: b[:, [1, 0, 3, 2]]),
    "90 degrees to the right": boxes(
        lambda b, size: abs(b[:, [3, 0, 1, 2]] - size[1] * np.array([1, 0, 1, 0]))
    ),
    "are exchanged": renamed([2, 1, 0]),
    "'c0' is labeled 'c1'": renamed([1, 2, 0]),
    "'c1' has no labels": without(1),
}


@pytest.mark.parametrize("text", PARTS)
def test_a_part_that_is_wrong_in_one_way(text):
    images = with_labels(IMAGES, PART, PARTS[text])
    changed = {n for n in PART if repr(images[n].ground_truth) != repr(IMAGES[n].ground_truth)}
    result = review(images)
    (part,) = result.parts
    found = set(part.images.tolist())
    assert text in part.finding.message
    assert len(found & changed) >= 0.8 * len(changed)
    assert len(found.difference(PART)) <= 2
    assert {doubt.image for doubt in result.doubts[: len(part.doubts)]} == found


def test_two_parts_and_a_wrong_label_inside_one():
    images = with_labels(IMAGES, range(25), PARTS["multiplied by 1.5"])
    images = with_labels(images, range(55, 90), PARTS["are exchanged"])
    n = max(range(25), key=lambda n: IMAGES[n].detections.scores[0])
    result = review(with_labels(images, [n], ERRORS["missing"]))
    assert [part.finding.rule for part in result.parts] == ["box-misplaced", "labels-swapped"]
    assert any(doubt.image == n and doubt.kind == "missing" for doubt in result.doubts)


def test_moved_boxes_in_scattered_images():
    images = detect(scenes(60, ids=(0, 1, 2), objects=(6, 12), **SMALL))
    (part,) = review(with_labels(images, range(0, 60, 4), PARTS["multiplied by 1.5"])).parts
    assert part.images.tolist() == list(range(0, 60, 4))


@pytest.mark.parametrize("text", ["are exchanged", "'c1' has no labels"])
def test_a_few_images_with_many_objects_make_a_part(text):
    images = detect(scenes(50, ids=(0, 1, 2), objects=(25, 30), sides=(0.04, 0.08)), confusion=0)
    rows = [3, *range(20, 25)]
    (part,) = review(with_labels(images, rows, PARTS[text])).parts
    assert (text in part.finding.message, part.images.tolist()) == (True, rows)
    assert review(with_labels(images, rows[2:], PARTS[text])).parts == []


def test_the_models_own_confusion_in_one_image_is_no_part_of_a_swap():
    images = detect(scenes(90, ids=(0, 1), **SMALL), confusion=0)
    (herd,) = detect(scenes(1, ids=(2,), objects=(8, 8), **SMALL), recall=1, clutter=0)
    images[45] = replace(herd, detections=replace(herd.detections, labels=np.full(8, 3)))
    (part,) = review(with_labels(images, PART, renamed([1, 0, 2])), 4).parts
    assert part.finding.evidence["classes"] == {"c0": "c1", "c1": "c0"}


def test_common_wrong_classes_cast_no_doubt_on_the_other_labels():
    random = np.random.default_rng(0)

    def some(truth, _):
        return replace(truth, labels=(truth.labels + (random.random(len(truth)) < 0.35)) % 3)

    clean = scenes(150, ids=(0, 1, 2), shares=(0.86, 0.07, 0.07), objects=(5, 9), **SMALL)
    images = detect(clean, recall=1, confusion=0)
    spoiled = with_labels(images, range(150), some)
    true, given = (Matching.of(each, "xyxy").objects.labels for each in (images, spoiled))
    doubts = [d for d in review(spoiled).doubts if d.suspicion >= DOUBTFUL and d.object]
    assert np.mean([true[d.object] != given[d.object] for d in doubts]) > 0.9


def test_labels_that_are_missing_here_and_there():
    random = np.random.default_rng(0)

    def some(truth, _):
        return truth.take(np.flatnonzero(random.random(len(truth)) > 0.4))

    images = detect(scenes(200, ids=(0,), **SMALL), recall=0.97)
    (part,) = review(with_labels(images, range(200), some), 1).parts
    assert part.finding.evidence["share"] == pytest.approx(0.4, abs=0.1)


@pytest.mark.parametrize(
    "quality",
    [{}, {"jitter": 0.15}, {"confusion": 0.5}, {"clutter": 60}, {"recall": 0.5, "jitter": 0.1}],
)
@pytest.mark.parametrize("class_count", [1, 2, 20])
def test_a_models_own_mistakes_make_no_part(quality, class_count):
    images = detect(scenes(150, ids=range(class_count), seed=class_count), **quality)
    assert review(images, class_count).parts == []


def test_images_in_a_row_that_the_model_finds_hard_or_that_lack_a_class():
    hard = detect(SCENES[30:60], recall=0.3, jitter=0.2, confusion=0.4)
    assert review([*IMAGES[:30], *hard, *IMAGES[60:]]).parts == []
    assert review(detect(with_labels(SCENES, PART, without(1)))).parts == []


def test_one_look_alike_before_a_still_camera():
    def with_statue(image):
        found = image.detections
        columns = np.vstack([found.boxes, (5, 5, 60, 60)]), np.append(found.labels, 1)
        return replace(image, detections=Instances(*columns, np.append(found.scores, 0.95)))

    images = detect(with_labels(SCENES, PART, without(1)), confusion=0)
    assert review([with_statue(i) if n in PART else i for n, i in enumerate(images)]).parts == []
