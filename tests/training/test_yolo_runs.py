"""YOLOv3 through the same commands as the R-CNNs."""

import shutil

import cv2
import pytest
import torch
from dataset_files import ROW, photo, write

import detsan
from detsan.training.checkpoints import load_detector, save_checkpoint
from detsan.training.models.darknet.cfg import yolov3_tiny
from detsan.training.options import Options
from detsan.training.presets import Choices, resolve

ANCHORS = [(8, 9), (10, 14), (12, 12), (14, 20), (20, 20), (24, 28)]
CFG = yolov3_tiny(2, ANCHORS, side=64)


@pytest.mark.slow
def test_the_small_preset_learns_and_predicts(blocks, tmp_path):
    options = {"backbone": "resnet10t", "backbone_weights": "none", "epochs": 25}
    run = detsan.train(blocks, model="yolov3", out=tmp_path / "run", **options)
    assert run.metrics["box_ap50"] > 0.5
    assert "mask_ap" not in run.metrics
    found = detsan.predict(run.folder, blocks / "val", out=tmp_path / "found")
    assert {record["category_id"] for record in found["annotations"]} == {3, 17}
    with pytest.raises(detsan.DetsanError, match="only a Darknet network"):
        detsan.export(run.folder, format="darknet")


def test_the_full_preset_is_the_published_recipe(selection):
    settings = resolve(Choices.of(Options("yolov3", "full", batch_size=64)), selection)
    schedule, text = settings.schedule, settings.detector.network.text
    assert (schedule.optimizer, schedule.learning_rate, schedule.weight_decay) == (
        "sgd",
        1e-3,
        5e-4,
    )
    assert (schedule.epochs, schedule.drops) == (273, (0.8, 0.9))
    assert settings.augmentation.longer_sides == tuple(range(320, 609, 32))
    assert (text.count("[convolutional]"), text.count("[yolo]")) == (75, 3)


@pytest.fixture
def darknet(tmp_path):
    """A project as Darknet's users keep one."""
    for split, stems in (("train", "abcd"), ("valid", "ef")):
        for number, stem in enumerate(stems):
            photo(tmp_path / "obj" / f"{stem}.jpg", width=64 + ord(stem) % 8)
            write(tmp_path / "obj" / f"{stem}.txt", f"{number % 2}{ROW[1:]}")
        write(tmp_path / f"{split}.txt", "".join(f"obj/{stem}.jpg\n" for stem in stems))
    write(tmp_path / "obj.names", "cat\ndog\n")
    write(tmp_path / "tiny.cfg", CFG)
    return write(
        tmp_path / "obj.data", "classes=2\ntrain=train.txt\nvalid=valid.txt\nnames=obj.names"
    )


@pytest.mark.slow
def test_training_from_and_exporting_to_darknet_files(darknet, tmp_path, capsys):
    options = {"model": "yolov3", "epochs": 1}
    run = detsan.train(darknet, cfg=tmp_path / "tiny.cfg", out=tmp_path / "run", **options)
    assert "starting from random weights" in capsys.readouterr().err
    cfg, weights, names = detsan.export(run.folder, format="darknet")
    assert names.read_text() == "cat\ndog\n"
    assert len(cv2.dnn.readNetFromDarknet(str(cfg), str(weights)).getUnconnectedOutLayers()) == 2

    backbone = shutil.copy(weights, tmp_path / "tiny.conv.15")
    detsan.train(darknet, cfg=cfg, backbone_weights=backbone, out=tmp_path / "again", **options)
    assert "loaded 15 of 23 layers from tiny.conv.15" in capsys.readouterr().err


def test_an_invalid_cfg_is_a_finding_and_writes_no_run(darknet, tmp_path):
    cfg, report = (
        write(tmp_path / "tiny.cfg", CFG.replace("filters=21", "filters=255")),
        detsan.Report(),
    )
    with pytest.raises(detsan.SanitizerError):
        detsan.train(darknet, model="yolov3", cfg=cfg, out=tmp_path / "run", report=report)
    assert [(f.rule, f.location.file) for f in report.errors] == [("model-config", str(cfg))] * 2
    assert not (tmp_path / "run").exists()


def test_a_cfg_is_only_for_yolo(darknet, tmp_path):
    with pytest.raises(detsan.DetsanError, match="needs --model yolov3"):
        detsan.train(darknet, model="faster-rcnn", cfg="yolov3", out=tmp_path / "run")


def test_only_a_run_from_darknets_weights_has_darknets_eps(selection, tmp_path):
    def loaded_eps():
        detector, _ = load_detector(path)
        return {m.eps for m in detector.modules() if isinstance(m, torch.nn.BatchNorm2d)}

    def settings_from(weights):
        options = Options("yolov3", cfg="yolov3-tiny", backbone_weights=str(weights))
        return resolve(Choices.of(options), selection)

    assert settings_from("none").detector.network.norm_eps == 1e-6
    settings = settings_from(write(tmp_path / "tiny.conv.15", b""))
    path = tmp_path / "best.ckpt"
    save_checkpoint(path, settings.detector.build(2), settings)
    assert loaded_eps() == {1e-5}
    checkpoint = torch.load(path, weights_only=True)
    del checkpoint["detsan"]["settings"]["detector"]["network"][
        "norm_eps"
    ]  # as in older checkpoints
    torch.save(checkpoint, path)
    assert loaded_eps() == {1e-6}
