"""Limits on detections, and images that are scored without predictions."""

from dataclasses import replace

import numpy as np
import pytest
from detections_kit import detect, evaluation, scenes

from detsan.detection.scoring import Instances, Limit, check_coverage
from detsan.detection.scoring.limits import check_saved_limits

GOOD = detect(scenes(40, objects=(3, 8)))


def keeping(images, count_of):
    """Each image with only its first `count_of(position)` detections."""
    result = []
    for n, image in enumerate(images):
        found, kept = image.detections, slice(count_of(n))
        found = Instances(found.boxes[kept], found.labels[kept], found.scores[kept])
        result.append(replace(image, detections=found))
    return result


def test_a_limit_gives_the_highest_recall():
    finding = Limit(100, "the model returns").check([300, 100, 200])
    assert finding.message == (
        "the model returns at most 100 detections, but an image has up to 300 objects"
    )
    assert finding.evidence["highest_recall"] == 0.5


@pytest.mark.parametrize("counts", [[], [100] * 9, [5] * 999 + [900], [90] * 99 + [110] * 9])
def test_a_few_crowded_images_are_no_fault(counts):
    assert Limit(100, "the model returns").check(counts) is None


def test_saved_predictions_show_the_models_limit():
    finding = check_saved_limits(keeping(GOOD, lambda _: 3), ap50=0.5)
    assert (finding.severity, finding.evidence["limit"]) == ("warning", 3)


def test_an_untrained_model_that_repeats_itself_has_no_limit():
    assert check_saved_limits(keeping(GOOD, lambda _: 3), ap50=0.01) is None


@pytest.mark.parametrize("recall", [0.1, 0.3, 0.6])
def test_a_model_that_finds_little_has_no_limit(recall):
    images = detect(scenes(60, objects=(10, 20)), recall=recall, clutter=0)
    assert check_saved_limits(images, ap50=recall) is None


def test_cocos_own_limit_is_a_note():
    finding = check_saved_limits(detect(scenes(3, objects=(150, 200), ids=(1,))), ap50=0.9)
    assert (finding.severity, finding.evidence["limit"]) == ("note", 100)


@pytest.mark.parametrize(
    ("is_kept", "words", "certainty"),
    [
        (lambda n: n % 4 == 1, "one of 4 ranks", "proven"),
        (lambda n: n < 20, "Only images 1 to 20", "proven"),
        (lambda n: n * n % 7 < 2, "images with objects have no predictions", "likely"),
    ],
)
def test_one_shard(is_kept, words, certainty):
    finding = check_coverage(evaluation(keeping(GOOD, lambda n: 99 * is_kept(n))))
    assert words in finding.message
    assert finding.certainty == certainty
    assert finding.evidence["ap50"] < 0.5 < 0.75 < finding.evidence["ap50_after"]


@pytest.mark.parametrize("objects", [(0, 1), (1, 1), (1, 5), (4, 9)])
@pytest.mark.parametrize("recall", [0, 0.05, 0.3, 0.7])
def test_images_in_which_a_model_finds_nothing(objects, recall):
    for seed in range(10):
        images = detect(scenes(8 + 8 * seed, objects, seed=seed), recall, clutter=0, seed=seed)
        assert check_coverage(evaluation(images)) is None


def test_a_list_of_the_predicted_images_decides():
    images = evaluation(keeping(GOOD, lambda n: 99 * (n < 20)))
    assert check_coverage(images, was_predicted=np.ones(40, bool)) is None
    assert check_coverage(images, was_predicted=np.arange(40) < 30).evidence["missing"] == 10
