import copy
import io
import math
import random

import kit
import pytest
import torch
from scripts import indices, only, watch
from torchvision import tv_tensors
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor
from torchvision.models.detection.keypoint_rcnn import KeypointRCNNHeads, KeypointRCNNPredictor
from torchvision.ops import MultiScaleRoIAlign

from detsan.detection.adapters.torchvision import contract_of
from detsan.detection.targets.batch import check_batch
from detsan.sanitizer.recording.readback import TorchArrays

SIZE = {"min_size": kit.HEIGHT, "max_size": kit.WIDTH}


def retinanet():
    anchors = AnchorGenerator(((24, 32),), ((1.0,),))
    return detection.RetinaNet(kit.backbone(), 3, anchor_generator=anchors, **SIZE)


def fcos():
    backbone = torch.nn.Sequential(kit.backbone(), torch.nn.Conv2d(16, 32, 1))
    backbone.out_channels = 32
    return detection.FCOS(backbone, 3, anchor_generator=AnchorGenerator(((8,),), ((1.0,),)), **SIZE)


def ssd():
    backbone = kit.backbone()
    backbone.out_channels = [16]
    return detection.ssd.SSD(backbone, DefaultBoxGenerator([[2]], scales=[0.2, 0.3]), (96, 96), 3)


def keypoint_rcnn():
    return detection.KeypointRCNN(
        **kit._box_parts(3),
        keypoint_roi_pool=MultiScaleRoIAlign(["0"], 4, 2),
        keypoint_head=KeypointRCNNHeads(16, (8,)),
        keypoint_predictor=KeypointRCNNPredictor(8, 1),
    )


FAMILIES = [kit.faster_rcnn, kit.mask_rcnn, keypoint_rcnn, retinanet, fcos, ssd]


class WithKeypoints(kit.Spoiled):
    def __getitem__(self, index):
        image, target = super().__getitem__(index)
        centres = (target["boxes"][:, :2] + target["boxes"][:, 2:]) / 2
        target["keypoints"] = torch.nn.functional.pad(centres, (0, 1), value=1.0)[:, None]
        return image, target


def fit(model, change, raises=(), **options):
    batches = kit.loader(WithKeypoints(change))
    return watch(lambda: kit.fit(model, batches, lr=1e-4), raises, **options)


def put(key, index, value):
    def change(image, target):
        target[key][index] = value

    return change


def swap(key, make):
    return lambda image, target: (image, target | {key: make(target[key])})


def empty(image, target):
    return image, {key: value[:0] for key, value in target.items()}


@pytest.mark.usefixtures("_both_modes")
@pytest.mark.parametrize("build", FAMILIES)
def test_a_valid_run_is_the_same_bit_for_bit(build, capsys):
    def run():
        model = build()
        kit.fit(model, kit.loader(WithKeypoints(empty)), epochs=2, lr=1e-3)
        with torch.inference_mode():
            found = model.eval()([kit.Blocks()[0][0]])[0]
        results.append([*model.state_dict().values(), *found.values(), torch.get_rng_state()])
        printed.append(capsys.readouterr())

    results, printed = [], []
    run()
    assert not watch(run)
    assert all(torch.equal(plain, watched) for plain, watched in zip(*results, strict=True))
    assert printed[0] == printed[1]


@pytest.mark.parametrize("build", FAMILIES)
def test_the_class_count_comes_from_the_model(build):
    finding = only(fit(build(), put("labels", 1, 3)), "label-out-of-range", "error")
    assert indices(finding) == [5]


@pytest.mark.parametrize("build", FAMILIES)
def test_label_zero_is_background_only_where_the_head_has_one(build):
    expected = [] if build in (retinanet, fcos) else ["label-is-background"]
    assert [finding.rule for finding in fit(build(), put("labels", 1, 0))] == expected


@pytest.mark.parametrize("build", FAMILIES)
@pytest.mark.parametrize("shape", [(0, 1), (1, 1)])
def test_background_labels_in_a_table_are_an_error_only_if_the_model_fails_on_them(build, shape):
    model, (image, target) = build(), WithKeypoints(None)[0]
    background = {key: value[:0] for key, value in target.items()}
    background["labels"] = torch.zeros(shape, dtype=torch.int64)
    findings = watch(lambda: model([image, image], [target, background]))
    try:
        model([image, image], [target, background])
    except (RuntimeError, IndexError):
        only(findings, "target-malformed", "error")
    else:
        assert findings == []


def test_the_labels_of_objects_must_not_be_a_column():
    column = swap("labels", lambda labels: labels[:, None])
    assert indices(only(fit(kit.faster_rcnn(), column), "target-malformed", "error")) == [5]


def test_a_swapped_head_changes_the_class_count():
    model = kit.faster_rcnn()
    model.roi_heads.box_predictor = FastRCNNPredictor(32, 9)
    assert not fit(model, put("labels", 1, 8))


FAULTS = {
    "box-not-finite error": put("boxes", (1, 2), float("inf")),
    "box-degenerate error": put("boxes", (1, 3), 0),
    "box-outside-image warning": put("boxes", (2, 2), 300),
    "box-units warning": swap("boxes", lambda boxes: boxes / 128),
    "label-out-of-range error": put("labels", 0, -1),
    "target-malformed error": swap("labels", torch.Tensor.float),
    "target-count-mismatch error": swap("labels", lambda labels: labels[:2]),
    "target-count-mismatch warning": swap("masks", lambda masks: masks[[0, 1, 2, 2]]),
    "mask-not-binary warning": swap("masks", lambda masks: masks * 255),
    "mask-empty warning": put("masks", 1, 0),
    "mask-size-mismatch warning": swap("masks", lambda masks: masks[:, ::2, ::2]),
    "mask-box-mismatch warning": swap("masks", lambda masks: masks.flip(0)),
    "image-range warning": lambda image, target: (image * 255, target),
}


@pytest.mark.usefixtures("_both_modes")
@pytest.mark.parametrize("expected", FAULTS)
def test_each_fault_names_its_sample(expected):
    finding = only(fit(kit.mask_rcnn(), FAULTS[expected]), *expected.split())
    assert indices(finding) == [5]
    assert (finding.phase, finding.epoch, finding.location.function) == ("train", 0, "fit")


NEAR_MISSES = {
    "boolean masks": swap("masks", torch.Tensor.bool),
    "float masks": swap("masks", torch.Tensor.float),
    "a box on the edge": put("boxes", (2, 2), kit.WIDTH),
    "noise past white": lambda image, target: (image * 1.2 - 0.1, target),
    "tv_tensors": lambda image, target: (
        tv_tensors.Image(image),
        target | {"masks": tv_tensors.Mask(target["masks"]), "name": "a", "image_id": 3},
    ),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses(name):
    assert not fit(kit.mask_rcnn(), NEAR_MISSES[name])


def test_masks_are_not_checked_without_a_mask_head():
    assert not fit(kit.faster_rcnn(), swap("masks", lambda masks: masks[:1] * 7))


def test_pixels_up_to_255_are_valid_if_the_model_normalises_for_them():
    model = kit.faster_rcnn()
    model.transform.image_mean, model.transform.image_std = [124, 116, 104], [58] * 3
    image, target = kit.Blocks()[0]
    assert not watch(lambda: model([image * 255], [target]))
    only(watch(lambda: model([image], [target])), "image-range", "warning")


def test_the_format_is_named_before_the_boxes_that_the_model_refuses():
    def as_sizes(boxes):
        return torch.cat([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], 1)

    image, target = swap("boxes", as_sizes)(*kit.Blocks()[0])
    findings = watch(lambda: kit.mask_rcnn()([image], [target]))
    assert [(f.rule, f.severity) for f in findings] == [
        ("box-format", "warning"),
        ("box-degenerate", "error"),
    ]


def test_an_object_that_fits_no_anchor_is_a_note():
    finding = only(
        fit(kit.faster_rcnn(), put("boxes", 0, torch.tensor([4, 4, 7, 7]))), "box-unmatched", "note"
    )
    assert indices(finding) == [5]
    assert "no NaN" in finding.why


def test_a_subclass_with_its_own_forward_is_checked():
    class Own(detection.FasterRCNN):
        def forward(self, images, targets):
            images, targets = self.transform(images, targets)
            return self.rpn(images, {"0": self.backbone(images.tensors)}, targets)[1]

    assert indices(
        only(fit(Own(**kit._box_parts(3)), put("labels", 0, 3)), "label-out-of-range")
    ) == [5]


def test_a_subclass_may_convert_targets_before_the_model_sees_them():
    class FromZero(detection.FasterRCNN):
        def forward(self, images, targets):
            return super().forward(images, [t | {"labels": t["labels"] % 2 + 1} for t in targets])

    assert not fit(FromZero(**kit._box_parts(3)), put("labels", 0, 0))


def test_a_dummy_input_is_at_most_a_note():
    model = kit.faster_rcnn().eval()
    only(watch(lambda: model([torch.randn(3, 96, 128)])), "image-range", "note")


def test_a_watched_detector_can_be_scripted_copied_and_pickled():
    model, images, results = retinanet().eval(), [kit.Blocks()[0][0]], []

    def export():
        torch.save(copy.deepcopy(model), io.BytesIO())
        results.append(torch.jit.script(model)(images)[1][0]["scores"])

    assert not watch(export)
    assert torch.equal(results[0], model(images)[0]["scores"])


def test_the_quick_look_of_steady_steps_finds_what_the_rules_find():
    contract = contract_of(kit.mask_rcnn(), training=True)
    rng, valid = random.Random(0), 0
    for index in range(300):
        image, target = kit.Blocks()[index % 16]
        boxes, row = target["boxes"], rng.randrange(3)
        change = rng.choice(["shift", "shift", "flatten", "label", "copy", "value", "clear"])
        if change == "shift":
            boxes[row, rng.randrange(4)] += rng.choice([-200, -9, -1, 0, 0.5, 9, 200, math.nan])
        elif change == "flatten":
            boxes[row, 2] = boxes[row, 0]
        elif change == "label":
            target["labels"][row] = rng.randrange(-1, 4)
        elif change == "copy":
            target = {key: value[[0, row, 2]] for key, value in target.items()}
        else:
            target["masks"][row] *= 2 if change == "value" else 0
        full, quick = (
            check_batch([image], [target], contract, TorchArrays(False), needs_objects)
            for needs_objects in (True, False)
        )
        assert quick.findings == full.findings
        valid += quick.objects is None
    assert 30 < valid < 150


def test_a_head_that_is_replaced_in_a_steady_step_brings_its_own_classes():
    def run():
        model = kit.faster_rcnn(2)
        image, target = kit.Blocks()[0]
        model([image], [target | {"labels": torch.ones(3, dtype=torch.int64)}])
        weight = torch.zeros((), requires_grad=True)
        for _ in range(32):
            weight.square().backward()
        model.roi_heads.box_predictor = kit.faster_rcnn(3).roi_heads.box_predictor
        model([image], [target])

    assert watch(run, select=["label"]) == []
