import struct

import cv2
import numpy as np
import pytest
import torch

from detsan import DetsanError
from detsan.datasets.text import read_text
from detsan.training.exporting import write_darknet_files
from detsan.training.models.darknet.cfg import LAYOUTS, DarknetFileError, parse, yolov3_tiny
from detsan.training.models.darknet.network import load_weights, save_weights
from detsan.training.models.yolo.detector import DarknetConfig, YOLOConfig

ANCHORS = [
    (10, 13),
    (16, 30),
    (33, 23),
    (30, 61),
    (62, 45),
    (59, 119),
    (116, 90),
    (156, 198),
    (373, 326),
]
TINY = yolov3_tiny(2, ANCHORS[:6])


def build(text, classes=2, weights=None):
    return YOLOConfig(DarknetConfig("net.cfg", text)).build(classes, weights)


@pytest.mark.parametrize(("name", "values"), [("yolov3", 62_001_757), ("yolov3-tiny", 8_858_734)])
def test_the_published_networks_have_as_many_values_as_their_weights_files(name, values):
    layout, anchors = LAYOUTS[name]
    with torch.device("meta"):
        state = build(layout(80, ANCHORS[:anchors], 416), 80).state_dict()
    assert sum(tensor.numel() for tensor in state.values() if tensor.dim()) == values


@pytest.mark.parametrize("name", LAYOUTS)
def test_opencv_reads_our_files_and_gives_our_outputs(name, tmp_path):
    torch.manual_seed(0)
    layout, anchors = LAYOUTS[name]
    model = build(layout(2, ANCHORS[:anchors], 416))
    images = list(torch.rand(4, 3, 96, 160))
    with torch.no_grad():
        for norm in model.modules():
            if isinstance(norm, torch.nn.BatchNorm2d):
                norm.momentum = 1.0
                norm.weight.uniform_(0.5, 1.0)
                norm.bias.uniform_(-0.5, 0.5)
        model.predict_slots(images)  # gives the normalization real statistics
        raw, grid = model.eval().predict_slots(images[:1])
    write_darknet_files(model, ["cat", "dog"], tmp_path / "net")

    reader = cv2.dnn.readNetFromDarknet(str(tmp_path / "net.cfg"), str(tmp_path / "net.weights"))
    reader.setInput(images[0][None].numpy())
    theirs = np.concatenate(reader.forward(reader.getUnconnectedOutLayersNames()))
    near, far = (grid.decode(raw[0]) / torch.tensor([160, 96] * 2)).split(2, 1)
    objectness, classes = raw[0, :, 4:].sigmoid().split([1, 2], 1)
    ours = torch.cat([(near + far) / 2, far - near, objectness, objectness * classes], 1).numpy()
    assert ours[:, :2].std(0).min() > 0.1
    assert np.abs(ours - theirs).max() < 1e-3


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("darknet") / "tiny.weights"
    network = build(TINY).network
    save_weights(network, path)
    return network, path.read_bytes()


def same_layers(first, second):
    pairs = zip(first.layers, second.layers, strict=True)
    return [
        n
        for n, (a, b) in enumerate(pairs)
        if a.state_dict() and torch.equal(a[0].weight, b[0].weight)
    ]


FIRST_TWO = 20 + 4 * (16 * 4 + 16 * 27 + 32 * 4 + 32 * 144)  # bytes, to the end of layer 2


@pytest.mark.parametrize(
    ("name", "change", "loaded"),
    [
        ("tiny.weights", lambda data: data, [0, 2, 4, 6, 8, 10, 12, 13, 14, 15, 18, 21, 22]),
        ("backbone.weights", lambda data: data[:FIRST_TWO], [0, 2]),
        ("tiny.conv.5", lambda data: data, [0, 2, 4]),
        ("old.weights", lambda data: struct.pack("<4i", 0, 1, 0, 9) + data[20:FIRST_TWO], [0, 2]),
    ],
)
def test_whole_and_partial_weights(saved, tmp_path, name, change, loaded):
    network, data = saved
    (tmp_path / name).write_bytes(change(data))
    assert same_layers(build(TINY, weights=tmp_path / name).network, network) == loaded


@pytest.mark.parametrize(
    ("change", "message", "filters"),
    [
        (lambda data: data[: FIRST_TWO - 40], "ends inside this layer, 10 values short", 32),
        (lambda data: data + bytes(40), "has 10 values left over", 21),
    ],
)
def test_weights_of_the_wrong_length_name_the_layer(saved, tmp_path, change, message, filters):
    (tmp_path / "tiny.weights").write_bytes(change(saved[1]))
    network = build(TINY).network
    with pytest.raises(DarknetFileError, match=message) as caught:
        load_weights(network, tmp_path / "tiny.weights")
    section = TINY.splitlines()[caught.value.findings[0].location.line - 1 :][:3]
    assert section[0] == "[convolutional]"
    assert f"filters={filters}" in section
    assert not same_layers(network, saved[0])


@pytest.mark.parametrize("data", [b"", b"<!DOCTYPE html><html>Not found</html>"])
def test_a_file_that_is_not_darknet_weights_is_refused(tmp_path, data):
    (tmp_path / "tiny.weights").write_bytes(data)
    with pytest.raises(DetsanError, match="not a Darknet weights file"):
        build(TINY, weights=tmp_path / "tiny.weights")


@pytest.mark.parametrize(
    ("old", "new", "message", "count"),
    [
        ("filters=21", "filters=255", r"filters=255, but classes=2 on line \d+ needs 21", 2),
        ("mask=3,4,5", "mask=6,7,8", "anchors 0 to 5", 1),
        ("layers=-1,8", "layers=-1,6", "strides 16 and 8", 1),
        ("layers=13", "layers=99", "layers before this one", 1),
        ("[upsample]", "[reorg]", "not a YOLOv3 layer", 1),
        ("filters=64", "filters=6 4", "not a list of numbers", 1),
        ("jitter=0.3", "scale_x_y=1.05", "not part of YOLOv3", 1),
        ("activation=linear", "activation linear", "neither a", 1),
        ("channels=3", "channels=1", "RGB", 1),
    ],
)
def test_an_invalid_cfg_is_reported_with_its_line(old, new, message, count):
    text = TINY.replace(old, new)
    with pytest.raises(DarknetFileError, match=message) as caught:
        build(text)
    lines = [text.splitlines()[finding.location.line - 1] for finding in caught.value.findings]
    assert lines == [new] * count


def test_a_cfg_with_the_wrong_class_count_is_refused():
    with pytest.raises(DarknetFileError, match="classes=2, but the dataset has 3") as caught:
        build(TINY, classes=3)
    assert "filters=24" in caught.value.findings[0].help


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_cfg_is_read_in_common_encodings_and_with_comments(tmp_path, encoding):
    loose = "# réseau\n" + TINY.replace("=", " = ").replace("pad = 1", "pad = 1  # same\n;x")
    (tmp_path / "net.cfg").write_text(loose, encoding, newline="\r\n")
    assert repr(build(read_text(tmp_path / "net.cfg"))) == repr(build(TINY))


def test_the_short_names_of_sections_are_read_and_exported_in_full(tmp_path):
    model = build(TINY.replace("[convolutional]", "[conv]").replace("[maxpool]", "[max]"))
    assert repr(model) == repr(build(TINY))
    cfg, weights, _ = write_darknet_files(model, ["cat", "dog"], tmp_path / "net")
    assert not cv2.dnn.readNetFromDarknet(str(cfg), str(weights)).empty()


@pytest.mark.parametrize("given", ["", "letter_box=0\n"])
def test_the_exported_cfg_keeps_the_aspect_ratio(tmp_path, given):
    model = build(TINY.replace("[net]\n", f"[net]\n{given}"))
    cfg, *_ = write_darknet_files(model, ["cat", "dog"], tmp_path / "net")
    assert parse(cfg.read_text(), "net.cfg")[0].values["letter_box"] == "1"
