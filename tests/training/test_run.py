import csv
import json
import resource
import shutil

import pytest
import torch
from PIL import Image

import detsan
from detsan.errors import SanitizerError
from detsan.training.checkpoints import load_detector, save_checkpoint

QUICK = {"model": "faster-rcnn", "backbone": "resnet10t", "backbone_weights": "none", "epochs": 1}


@pytest.mark.slow
def test_metrics_are_those_of_the_best_validation(run):
    metrics = json.loads((run.folder / "metrics.json").read_text())
    with open(run.folder / "metrics.csv") as history:
        validations = [row for row in csv.DictReader(history) if row["val/mask_ap"]]
    assert metrics == {"format": 1, **run.metrics}
    assert [row["epoch"] for row in validations] == ["2", "5", "6"]
    best = max(float(row["val/mask_ap"]) for row in validations)
    assert metrics["mask_ap"] == pytest.approx(best)
    assert metrics["mask_ap50"] > 0.2


@pytest.mark.slow
def test_each_loss_term_is_logged_separately(run):
    columns = (run.folder / "metrics.csv").read_text().splitlines()[0].split(",")
    for term in ("objectness", "proposal", "class", "box", "mask"):
        assert {f"train/loss_{term}", f"val/loss_{term}"} <= set(columns)
    assert list((run.folder / "tensorboard").glob("events.*"))


@pytest.mark.slow
def test_the_zero_width_box_is_the_only_fault_and_is_counted(run):
    faults = [finding.rule for finding in run.report.findings if finding.severity != "note"]
    assert faults == ["box-degenerate"]
    assert run.report.summary["objects_left_out"] == 1
    assert detsan.Report.read(run.folder / "findings.json").summary == run.report.summary


@pytest.mark.slow
def test_checkpoints_hold_no_code_and_the_last_holds_the_optimizer(run):
    best, last = (torch.load(run.folder / f"{n}.ckpt", weights_only=True) for n in ("best", "last"))
    assert best["detsan"]["format"] == last["detsan"]["format"] == 1
    assert last["optimizer"]["state"]
    assert last["progress"]["step"] == 7 * 5


@pytest.mark.slow
def test_a_checkpoint_of_a_newer_format_is_refused(run, tmp_path):
    checkpoint = torch.load(run.folder / "best.ckpt", weights_only=True)
    checkpoint["detsan"]["format"] += 1
    torch.save(checkpoint, tmp_path / "later.ckpt")
    with pytest.raises(detsan.DetsanError, match="newer detsan"):
        load_detector(tmp_path / "later.ckpt")


def test_a_checkpoint_with_corrupt_settings_is_refused(tmp_path):
    torch.save({"detsan": {"format": 1, "settings": {}}}, tmp_path / "best.ckpt")
    with pytest.raises(detsan.DetsanError, match="corrupt"):
        load_detector(tmp_path / "best.ckpt")


@pytest.mark.slow
def test_a_full_disk_leaves_the_earlier_checkpoint(run, tmp_path):
    (detector, settings), path = load_detector(run.folder / "best.ckpt"), tmp_path / "last.ckpt"
    save_checkpoint(path, detector, settings, note="earlier")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size // 2, limits[1]))
    try:
        with pytest.raises(detsan.DetsanError, match="File too large"):
            save_checkpoint(path, detector, settings, note="later")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert torch.load(path, weights_only=True)["note"] == "earlier"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.slow
def test_a_run_is_never_overwritten(blocks, run):
    before = (run.folder / "best.ckpt").read_bytes()
    with pytest.raises(detsan.DetsanError, match="already holds a run"):
        detsan.train(blocks, out=run.folder, **QUICK)
    assert (run.folder / "best.ckpt").read_bytes() == before


def test_a_users_page_is_never_overwritten(blocks, tmp_path):
    (tmp_path / "results.html").write_text("mine")
    with pytest.raises(detsan.DetsanError, match=r"results\.html"):
        detsan.train(blocks, out=tmp_path, **QUICK)


def test_strict_refuses_a_fault_and_writes_nothing(blocks, tmp_path):
    with pytest.raises(SanitizerError, match="box-degenerate"):
        detsan.train(blocks, out=tmp_path / "run", strict=True, **QUICK)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "detr"}, "model must be .* not 'detr'"),
        ({"preset": "huge"}, "--preset cannot be 'huge'"),
        ({"epochs": 0}, "--epochs cannot be 0"),
        ({"seed": -1}, "--seed cannot be -1"),
        ({"model": None}, "choose a model"),
        ({"time_limit": "soon"}, "like 90m"),
        ({"backbone": "resnet11t"}, "timm has no model"),
        ({"backbone_weights": "absent.pt"}, "no weights file"),
    ],
)
def test_a_bad_option_is_refused_before_anything_is_written(blocks, tmp_path, options, message):
    with pytest.raises(detsan.DetsanError, match=message):
        detsan.train(blocks, out=tmp_path / "run", **QUICK | options)
    assert not (tmp_path / "run").exists()


def test_training_needs_objects_and_mask_rcnn_needs_masks(tmp_path):
    data = tmp_path / "data"
    (data / "images").mkdir(parents=True)
    Image.new("RGB", (32, 32)).save(data / "images" / "a.png")
    shutil.copy(data / "images" / "a.png", data / "images" / "b.png")
    (data / "labels").mkdir()
    (data / "data.yaml").write_text("train: images\nnames: [cat]\n")
    (data / "labels" / "a.txt").write_text("")
    with pytest.raises(detsan.DetsanError, match="no valid object"):
        detsan.train(data, out=tmp_path / "run", **QUICK)
    (data / "labels" / "a.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    with pytest.raises(detsan.DetsanError, match="has only boxes"):
        detsan.train(data, out=tmp_path / "run", **QUICK | {"model": "mask-rcnn"})
