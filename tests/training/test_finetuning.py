import re
from argparse import Namespace

import pytest
import torch
from msgspec.structs import replace
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from detsan import DetsanError
from detsan.training.checkpoints import load_detector, write_state_dict
from detsan.training.finetuning import for_classes, read_earlier_run, start_from
from detsan.training.models import BackboneChoice
from detsan.training.models.darknet.cfg import yolov3_tiny
from detsan.training.models.rcnn.detector import RCNNConfig
from detsan.training.models.yolo.detector import DarknetConfig, TimmConfig, YOLOConfig
from detsan.training.models.yolo.head import Scale

SCORES = "network.roi_heads.box_predictor.cls_score.weight"
DELTAS = "network.roi_heads.box_predictor.bbox_pred.weight"
ANCHORS = [(4.0 * n, 5.0 * n) for n in range(1, 7)]
YOLOS = {
    "timm": TimmConfig(BackboneChoice("resnet10t", False), (Scale(8, tuple(ANCHORS[:3])),), (16,)),
    "darknet": DarknetConfig("tiny", yolov3_tiny(2, ANCHORS)),
}


def weights_of(detector):
    return {key: tensor.clone() for key, tensor in detector.state_dict().items()}


@pytest.mark.slow
def test_classes_keep_their_rows_by_name(run):
    earlier = load_detector(run.folder / "best.ckpt")[0].state_dict()  # of red and blue
    detector = read_earlier_run(run.folder).settings.detector.build(3)
    fresh = weights_of(detector)
    message = start_from(detector, run.folder, ["Blue", "green", "red"])
    assert message.endswith("2 of 3 classes by name, and the others start from random weights")
    now = detector.state_dict()
    assert now[SCORES][[0, 3, 1]].equal(earlier[SCORES])
    assert now[SCORES][2].equal(fresh[SCORES][2])
    assert now[DELTAS][4:8].equal(earlier[DELTAS][8:12])
    others = [key for key in now if "predictor" not in key and now[key].dim()]
    assert all(now[key].equal(earlier[key]) for key in others)


@pytest.mark.parametrize("network", YOLOS)
def test_yolo_keeps_boxes_objectness_and_known_classes(network, settings, tmp_path):
    config = YOLOConfig(YOLOS[network])
    earlier = config.build(2).eval()
    file, _ = write_state_dict(earlier, replace(settings, detector=config), tmp_path / "a.pt")
    detector = for_classes(read_earlier_run(file).settings.detector, 3).build(3).eval()
    start_from(detector, file, ["green", "pink", "red"])
    images = [torch.rand(3, 32, 32)]
    before, after = (each.predict_slots(images)[0] for each in (earlier, detector))
    torch.testing.assert_close(after[..., [0, 1, 2, 3, 4, 7]], before[..., :6])


def test_a_state_dict_without_its_settings_has_no_names(settings, tmp_path):
    file, settings_file = write_state_dict(settings.detector.build(2), settings, tmp_path / "a.pt")
    settings_file.write_text("[]")
    with pytest.raises(DetsanError, match=r"a\.settings\.json is corrupt"):
        read_earlier_run(file)
    settings_file.unlink()
    assert read_earlier_run(file) is None
    assert start_from(settings.detector.build(2), file, "ab").endswith("matched by position")
    boxes_only = replace(settings.detector, masks=False).build(1)
    assert start_from(boxes_only, file, "a").endswith("random weights; the mask head is not used")


def as_before_0_13(key):
    key = re.sub(r"(_blocks\.\d)\.0", r"\1", key).replace("conv.0.0", "conv")
    return re.sub(r"mask_head\.(\d)\.0", lambda m: f"mask_head.mask_fcn{int(m[1]) + 1}", key)


@pytest.mark.slow
def test_torchvisions_weights_give_torchvisions_outputs(tmp_path):
    theirs = MaskRCNN(resnet_fpn_backbone(backbone_name="resnet18", weights=None), 91).eval()
    state, file = theirs.state_dict(), tmp_path / "model.pth"
    old = {f"module.{as_before_0_13(key)}": tensor for key, tensor in state.items()}
    image, regions = torch.rand(1, 3, 64, 64), torch.rand(2, 256, 7, 7)

    def outputs(network, rows):
        heads, features = network.roi_heads, list(network.backbone(image).values())
        scores, _ = heads.box_predictor(heads.box_head(regions))
        masks = heads.mask_predictor(heads.mask_head(regions))
        return network.rpn.head(features), scores[:, rows], masks[:, rows]

    for saved in (state, {"model": old, "args": Namespace(lr=0.02), "epoch": 25}):
        torch.save(saved, file)
        ours = RCNNConfig(BackboneChoice("resnet18"), masks=True).build(2).eval()
        assert start_from(ours, file, ["dog", "person"]).endswith("all classes match by name")
        expected = outputs(theirs, [0, 18, 1])
        torch.testing.assert_close(outputs(ours.network, [0, 1, 2]), expected, atol=1e-3, rtol=1e-3)
    assert read_earlier_run(file) is None


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda state: state | {SCORES: torch.zeros(3, 7)}, r"has shape \(3, 7\), where"),
        (lambda state: state | {DELTAS: state[DELTAS] / 0}, "bbox_pred.weight is not finite"),
        (lambda state: state | {"network.more": torch.ones(1)}, "it has network.more, which this"),
        (lambda state: {SCORES: state[SCORES]}, "it has no network.backbone"),
        (lambda state: {"conv1.weight": torch.ones(1)}, "use --backbone-weights"),
        (lambda state: [1, 2], "holds neither"),
        (lambda state: torch.nn.Linear(1, 1), "not a PyTorch file of tensors and plain values"),
    ],
)
def test_weights_that_do_not_fit_change_nothing(corrupt, message, settings, tmp_path):
    detector = settings.detector.build(2)
    before = weights_of(detector)
    torch.save(corrupt({key: tensor + 1 for key, tensor in before.items()}), tmp_path / "a.pt")
    with pytest.raises(DetsanError, match=message):
        start_from(detector, tmp_path / "a.pt", ["red", "blue"])
    torch.testing.assert_close(weights_of(detector), before, atol=0, rtol=0)
