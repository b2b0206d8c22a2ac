"""`detsan train` on a CUDA device, real or simulated, in mixed precision."""

import csv
import math

import pytest
import torch

import detsan

pytestmark = pytest.mark.gpu
pytest.importorskip("lightning")

QUICK = {"backbone": "resnet10t", "backbone_weights": "none", "epochs": 1, "workers": 0}
MODELS = {
    "mask-rcnn": {"batch_size": 5},
    "faster-rcnn": {"batch_size": 5},
    "yolov3": {"batch_size": 2, "epochs": 2},  # in fp16, GradScaler skips its first steps
}


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("model", MODELS)
def test_each_model_trains_validates_and_saves(blocks, tmp_path, capsys, model, precision):
    options = QUICK | MODELS[model]
    run = detsan.train(blocks, model=model, precision=precision, out=tmp_path, **options)
    assert f"in {precision} on cuda" in capsys.readouterr().err
    faults = [f.rule for f in run.report.findings if f.severity != "note"]
    assert faults == ["box-degenerate"]  # which the dataset holds
    assert "check-failed" not in [f.rule for f in run.report.findings]
    with open(tmp_path / "metrics.csv") as history:
        assert math.isfinite(float(list(csv.DictReader(history))[-1]["val/loss"]))
    last = torch.load(tmp_path / "last.ckpt", map_location="cpu", weights_only=True)
    assert last["optimizer"]["state"], "no step changed the weights"
    assert bool(last["scaler"]) == (precision == "fp16")
    assert all(weight.isfinite().all() for weight in last["state_dict"].values())


def test_a_run_with_a_forked_worker_learns_and_predicts(blocks, tmp_path):
    options = QUICK | MODELS["yolov3"] | {"workers": 1}
    run = detsan.train(blocks, model="yolov3", out=tmp_path / "run", **options)
    assert run.metrics["box_ap50"] > 0
    found = detsan.predict(run.folder, blocks / "val", out=tmp_path / "found")
    assert len(found["images"]) == 5
