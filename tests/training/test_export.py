import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from msgspec.structs import replace
from PIL import Image

import detsan
from detsan.training.checkpoints import load_detector
from detsan.training.exporting import destinations, onnx_graphs
from detsan.training.exporting.onnx_file import _trace, write_onnx
from detsan.training.models import BackboneChoice
from detsan.training.models.darknet.cfg import yolov3_tiny
from detsan.training.models.rcnn.detector import RCNNConfig
from detsan.training.models.yolo.detector import DarknetConfig, TimmConfig, YOLOConfig
from detsan.training.models.yolo.head import Scale
from detsan.training.settings import ImageSize

ANCHORS = tuple((6.0 * n, 7.0 * n) for n in range(1, 7))
BACKBONE = BackboneChoice("resnet10t", pretrained=False)
SCALES = (Scale(8, ANCHORS[:3]), Scale(16, ANCHORS[3:]))
NARROW = {"pyramid_channels": 8, "box_head_widths": (16, 16), "mask_head_widths": (8,)}
CONFIGS = {
    "full mask-rcnn": RCNNConfig(BACKBONE, True, stride_16_side=48, test_proposals=50, **NARROW),
    "full faster-rcnn": RCNNConfig(BACKBONE, False, test_proposals=50, **NARROW),
    "small yolov3": YOLOConfig(TimmConfig(BACKBONE, SCALES, (8, 8), pairs=1), voting_iou=0.6),
    "darknet": YOLOConfig(DarknetConfig("tiny", yolov3_tiny(2, ANCHORS))),
}


def session_of(file):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(file, options)


def alone(session, image):
    return [output[0] for output in session.run(None, {"image": image[None]})]


def counts_in_a_batch(session, images):
    """Assert that a batch gives each image's own outputs and then padding. Count the objects."""
    outputs, counts = session.run(None, {"image": images}), []
    for n, image in enumerate(images):
        expected = alone(session, image)
        counts.append(count := len(expected[0]))
        for output, own, padding in zip(outputs, expected, (0, -1, 0, 0), strict=False):
            np.testing.assert_allclose(output[n, :count], own, atol=1e-4)
            assert (output[n, count:] == padding).all()
    assert outputs[0].shape == (len(images), max(counts), 4)
    return counts


def untrained(name):
    """Build a detector with BatchNorm statistics from noise, so that its scores vary."""
    torch.manual_seed(0)
    detector = CONFIGS[name].build(2)
    for module in detector.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    nothing = {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0).long()}
    with torch.no_grad():
        detector([torch.rand(3, 64, 64)], [nothing | {"masks": torch.zeros(0, 64, 64).byte()}])
    return detector.eval()


@pytest.mark.slow
def test_the_onnx_metadata_is_enough_to_reproduce_predict(run, blocks, tmp_path):
    (file,) = detsan.export(run.folder, out=tmp_path)
    session = session_of(file)
    metadata = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    assert (file.name, metadata["class_names"]) == ("best.onnx", ["red", "blue"])
    assert len(metadata["min_scores"]) == 2
    assert destinations("onnx", tmp_path / "best")[file].is_ours(file)
    assert (metadata["channels"], metadata["normalization"]["percentiles"]) == (None, [0.1, 99.9])

    photo, limits = Image.open(blocks / "val/val1.png"), metadata["resize"]
    scale = min(limits["shorter"] / min(photo.size), limits["longer"] / max(photo.size))
    resized = photo.resize([round(side * scale) for side in photo.size], Image.BILINEAR)
    image = np.asarray(resized, np.float32).transpose(2, 0, 1) / 255
    boxes, labels, scores, masks = alone(session, image)

    records = detsan.predict(run.folder, blocks / "val/val1.png", out=tmp_path)["annotations"]
    assert scores == pytest.approx([record["score"] for record in records], abs=1e-4)
    assert metadata["category_ids"][labels[0]] == records[0]["category_id"]
    assert boxes[0, :2] / scale == pytest.approx(records[0]["bbox"][:2], abs=0.1)
    assert masks.shape == (len(records), *image.shape[1:])


@pytest.mark.parametrize("name", CONFIGS)
def test_every_architecture_takes_any_size_and_batch(name, settings, tmp_path):
    detector, settings = untrained(name), replace(settings, image_size=ImageSize(70, 70))
    session = session_of(write_onnx(detector, settings, tmp_path / "a.onnx", None))
    for size_hw in ((5, 130), (97, 33)):
        image = torch.rand(3, *size_hw)
        boxes, _, scores, *_ = alone(session, image.numpy())
        with torch.no_grad():
            (expected,) = detector.detect([image])
        assert scores == pytest.approx(expected.scores.numpy(), abs=1e-4)
        assert boxes.sum(0) == pytest.approx(expected.boxes_xyxy.sum(0).numpy(), abs=0.1)
    assert all(counts_in_a_batch(session, torch.rand(4, 3, 40, 56).numpy()))


@pytest.mark.slow
@pytest.mark.parametrize("model", ["mask-rcnn", "yolov3"])
def test_a_batch_may_hold_an_image_without_detections(model, run, blocks, monkeypatch):
    photos = [Image.open(blocks / f"val/val{n}.png").resize((64, 64)) for n in (1, 0, 2, 3)]
    images = np.stack(photos).transpose(0, 3, 1, 2) / np.float32(255)
    is_yolo = model == "yolov3"
    detector = untrained("small yolov3") if is_yolo else load_detector(run.folder / "best.ckpt")[0]
    with torch.no_grad():
        found = detector.eval().detect(list(torch.from_numpy(images)))
    best = sorted(max(each.scores.tolist(), default=0.05) for each in found)
    threshold = (best[0] + best[1]) / 2
    if is_yolo:
        monkeypatch.setattr(onnx_graphs, "MIN_SCORE", threshold)
    else:
        detector.network.roi_heads.score_thresh = threshold
    exported = _trace(detector)
    onnx.checker.check_model(exported)
    counts = counts_in_a_batch(session_of(exported.SerializeToString()), images)
    assert counts == [int((each.scores > threshold).sum()) for each in found]
    assert min(counts) == 0 < max(counts)


def test_no_detections_give_empty_outputs_and_cannot_check_an_export(settings, tmp_path):
    detector = settings.detector.build(2).eval()
    detector.network.roi_heads.score_thresh = 1.0
    with pytest.raises(detsan.DetsanError, match="finds nothing in any available image"):
        write_onnx(detector, settings, tmp_path / "a.onnx", None)
    session = session_of(_trace(detector).SerializeToString())
    outputs = session.run(None, {"image": np.zeros((2, 3, 9, 20), np.float32)})
    assert [output.shape for output in outputs] == [(2, 0, 4), (2, 0), (2, 0), (2, 0, 9, 20)]


@pytest.mark.slow
def test_an_onnx_model_with_different_detections_is_not_saved(run, tmp_path, monkeypatch):
    pasted = onnx_graphs._pasted
    monkeypatch.setattr(onnx_graphs, "_pasted", lambda *given: 1 - pasted(*given))
    with pytest.raises(detsan.DetsanError, match="agrees with PyTorch on only 0 of"):
        detsan.export(run.folder, out=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_state_dict_holds_only_tensors(run, tmp_path):
    weights, settings_file = detsan.export(run.folder, format="state-dict", out=tmp_path)
    detector, _ = load_detector(run.folder / "best.ckpt")
    state = torch.load(weights, weights_only=True)
    torch.testing.assert_close(state, dict(detector.state_dict()), atol=0, rtol=0)
    assert json.loads(settings_file.read_text())["detsan"]["settings"]["model"] == "mask-rcnn"


@pytest.mark.slow
def test_invalid_export_options_give_clear_errors(run, tmp_path, monkeypatch):
    (tmp_path / "file").write_text("")
    for options, message in (
        ({"format": "tflite"}, "must be onnx, state-dict or darknet"),
        ({"format": "state-dict", "out": tmp_path / "file"}, "Not a directory"),
        ({"format": "state-dict", "image": "a.png"}, "cannot be used with --format state-dict"),
        ({"image": tmp_path / "absent.png"}, "absent.png"),
    ):
        with pytest.raises(detsan.DetsanError, match=message):
            detsan.export(run.folder, **options)
    monkeypatch.setattr("detsan.api.extras.find_spec", lambda name: name != "onnx" or None)
    with pytest.raises(detsan.DetsanError, match="needs onnx: install the export extra"):
        detsan.export(run.folder)
