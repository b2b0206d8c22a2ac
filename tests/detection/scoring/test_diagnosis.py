"""The causes of a low AP, and the weak models that must not be taken for them."""

from dataclasses import replace

import numpy as np
import pytest
from detections_kit import detect, evaluation, letterboxed, scenes, with_detections

from detsan.detection.scoring import Instances, diagnose

GOOD = detect(scenes())
WEAK = detect(scenes(100), recall=0.4, jitter=0.12, confusion=0.2, clutter=20)


def causes(images, *args, **kwargs):
    return {
        finding.rule: finding for finding in diagnose(evaluation(images, *args, **kwargs)).causes
    }


@pytest.mark.parametrize("images", [GOOD, WEAK], ids=["good", "weak"])
@pytest.mark.parametrize(
    ("expected", "given"),
    [("xywh", "xyxy"), ("xywh", "cxcywh"), ("xyxy", "xywh"), ("xyxy", "cxcywh")],
)
def test_another_box_format(images, expected, given):
    ((rule, finding),) = causes(images, expected, detections_as=given).items()
    assert rule == "prediction-format"
    assert f'box_convert(boxes, "{given}", "{expected}")' in finding.help
    assert finding.evidence["ap50_after"] == diagnose(evaluation(images)).ap50


def test_the_proof_gives_both_figures():
    finding = causes(GOOD, detections_as="xyxy")["prediction-format"]
    before, after = finding.evidence["ap50"], finding.evidence["ap50_after"]
    assert before < 0.2 < 0.7 < after
    assert finding.notes == (
        f"AP50 is {before:.2f} as given, and {after:.2f} after converting the boxes (30 images).",
    )


@pytest.mark.parametrize(
    ("detections_as", "subject"),
    [("xyxy", "the ground-truth boxes"), ("xywh", "the predicted and the ground-truth boxes")],
)
def test_the_ground_truth_has_another_format(detections_as, subject):
    found = causes(GOOD, "xyxy", objects_as="xywh", detections_as=detections_as)
    assert found["prediction-format"].message.startswith(
        f"{subject} given to the metric are x, y, w"
    )


FRAMES = {
    "in 0..1": lambda b, wh: b / np.tile(wh, 2),
    "have y before x": lambda b, wh: b[:, [1, 0, 3, 2]],
    "y before x, and are in 0..1": lambda b, wh: (b / np.tile(wh, 2))[:, [1, 0, 3, 2]],
    "width and height swapped": lambda b, wh: b * np.tile(wh[::-1] / wh, 2),
    "resized to 416 x 416": lambda b, wh: b / np.tile(wh, 2) * 416,
    "resized to fit 1024 x 1024": lambda b, wh: b / wh.max() * 1024,
    "a shorter side of 800": lambda b, wh: b / wh.min() * 800,
    "640 x 640 letterbox": letterboxed,
    "padded to a multiple of 32": lambda b, wh: letterboxed(b, wh, 160, stride=32),
    "still include the padding": lambda b, wh: letterboxed(b, wh) * wh.max() / 640,
    "relative to the padded square": lambda b, wh: letterboxed(b, wh) / 640,
    "another scale": lambda b, wh: b * 0.37,
    "resized to 70": lambda b, wh: b / np.tile(wh, 2) * np.tile([705, 210], 2),
}


@pytest.mark.parametrize("words", FRAMES)
def test_another_frame(words):
    ((rule, finding),) = causes(with_detections(GOOD, FRAMES[words])).items()
    assert rule == "prediction-scale"
    assert words in finding.message
    assert finding.evidence["ap50_after"] > 0.75


def test_an_unusual_letterbox_is_known_from_the_models_input():
    def into_input(corners, size_wh):
        ratio = min((350, 200) / size_wh)
        return corners * ratio + np.tile((350, 200) - size_wh * ratio, 2) / 2

    found = causes(with_detections(GOOD, into_input), input_sizes_hw=[(200, 350)])
    assert "350 x 200 letterbox" in found["prediction-scale"].message


def test_a_scale_is_found_without_the_images_sizes():
    halved = with_detections(GOOD, lambda corners, _: corners / 2)
    found = causes([replace(image, size_hw=None) for image in halved], "xyxy")
    assert "after multiplying them by 2" in found["prediction-scale"].notes[0]


@pytest.mark.parametrize(
    ("ids", "change", "words"),
    [
        ((1, 2, 3), lambda labels: labels - 1, "are 1 too low"),
        ((0, 1, 2), lambda labels: labels + 1, "are 1 too high"),
        ((1,), lambda labels: labels - 1, "are 1 too low"),
        ((1, 5, 9), lambda labels: labels // 4, "from 0, but the dataset's ids have gaps"),
        ((1, 5, 9), lambda labels: labels // 4 + 1, "from 1, but the dataset's ids have gaps"),
        ((1, 2, 3), lambda labels: labels % 3 + 1, "1 for 3, 2 for 1, 3 for 2"),
        (range(1, 9), lambda labels: np.where(labels < 3, 3 - labels, labels), "1 for 2, 2 for 1"),
    ],
)
def test_other_class_ids(ids, change, words):
    ((rule, finding),) = causes(with_detections(detect(scenes(ids=ids)), labels=change)).items()
    assert rule == "prediction-labels"
    assert words in finding.message


def test_a_slight_bias_of_the_model_is_no_second_cause():
    exact = detect(scenes(sides=(0.05, 0.1)), jitter=0)
    biased = with_detections(exact, lambda corners, _: corners * 1.007)
    assert list(causes(biased, detections_as="xyxy")) == ["prediction-format"]


def test_three_causes_at_once():
    spoiled = with_detections(GOOD, letterboxed, lambda labels: labels - 1)
    found = causes(spoiled, detections_as="xyxy")
    assert list(found) == ["prediction-format", "prediction-scale", "prediction-labels"]
    proof = "after converting the boxes, undoing the letterbox and adding 1 to the ids"
    assert all(proof in finding.notes[0] for finding in found.values())


def test_a_format_is_proven_without_classes_if_the_model_has_not_learned_them():
    images = detect(scenes(ids=range(40)), confusion=1)
    ((rule, finding),) = causes(images, detections_as="xyxy").items()
    assert rule == "prediction-format"
    assert finding.notes[0].startswith("Without classes, AP50 is")


def same_box_everywhere(images, relative):
    return [
        replace(image, detections=Instances(np.array([relative]) * np.tile(image.size_hw[::-1], 2),
                                        np.array([1]), np.array([0.5])))
        for image in images
    ]  # fmt: skip


PORTRAITS = scenes(objects=(1, 1), ids=(1,), sides=(0.7, 0.9))
NEAR_MISSES = {
    "good": GOOD,
    "weak": WEAK,
    "untrained": detect(scenes(), recall=0, clutter=100),
    "sloppy boxes": detect(scenes(), jitter=0.3),
    "random classes": detect(scenes(), confusion=1),
    "one class for all": with_detections(
        detect(scenes(ids=(1, 2), shares=(0.1, 0.9))), labels=np.ones_like
    ),
    "two classes merged": with_detections(GOOD, labels=lambda labels: labels.clip(2)),
    "ids with gaps": detect(scenes(ids=(3, 17, 90))),
    "a small box in the middle of every portrait": same_box_everywhere(
        PORTRAITS, [0.25, 0.25, 0.5, 0.5]
    ),
    "boxes that are not finite": with_detections(GOOD, lambda corners, _: corners * np.nan),
    "no detections": scenes(),
    "one image": detect(scenes(1, objects=(9, 9)), recall=0, clutter=50),
}


@pytest.mark.parametrize("box_format", ["xyxy", "xywh"])
@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses(name, box_format):
    assert not causes(NEAR_MISSES[name], box_format)


def test_an_untrained_model_without_the_images_sizes():
    images = NEAR_MISSES["a small box in the middle of every portrait"]
    assert not causes([replace(image, size_hw=None) for image in images])


def test_both_sides_in_0_to_1_are_fine():
    def relative(side, size_hw):
        return replace(side, boxes=side.boxes / np.tile(size_hw[::-1], 2))

    images = [
        replace(i, ground_truth=relative(i.ground_truth, i.size_hw),
                detections=relative(i.detections, i.size_hw))
        for i in WEAK
    ]  # fmt: skip
    assert not causes(images, "xyxy")


def test_too_few_objects_say_nothing():
    diagnosis = diagnose(evaluation(detect(scenes(2, objects=(2, 2))), detections_as="xyxy"))
    assert (diagnosis.ap50, diagnosis.causes, diagnosis.note) == (None, [], None)


def scores_reversed(images):
    return [
        replace(i, detections=replace(i.detections, scores=1 - i.detections.scores)) for i in images
    ]


@pytest.mark.parametrize(
    ("images", "loss"),
    [
        (scenes(), "no detections"),
        (detect(scenes(ids=range(40)), confusion=1), "wrong classes"),
        (scores_reversed(detect(scenes(), clutter=150)), "low scores"),
        (detect(scenes(), recall=0, clutter=10), "wrong places"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_ap_near_zero_says_where_it_is_lost(images, loss):
    note = diagnose(evaluation(images)).note
    assert (note.rule, note.severity, note.evidence["loss"]) == ("ap-near-zero", "note", loss)


def test_a_weak_model_gets_no_note():
    assert diagnose(evaluation(WEAK)).note is None
