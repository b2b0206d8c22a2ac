"""The trainer's workers and its optimizer's kernels, which depend on the machine."""

import multiprocessing
import os
from types import SimpleNamespace

import pytest
import torch
from lightning import Trainer

import detsan
from detsan.training import devices
from detsan.training.data import batching
from detsan.training.loop.module import StepModule

QUICK = {"model": "yolov3", "backbone": "test_resnet", "backbone_weights": "none", "workers": 1}


@pytest.mark.parametrize("step", ["training_step", "validation_step"])
def test_no_worker_outlives_a_run_whose_device_has_failed(blocks, tmp_path, monkeypatch, step):
    def fail(*args):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    for name in (step, "cpu"):
        monkeypatch.setattr(StepModule, name, fail)
    before, report = set(multiprocessing.active_children()), detsan.Report()
    with pytest.raises(RuntimeError, match="CUDA error") as raised:
        detsan.train(blocks, out=tmp_path, report=report, **QUICK)
    assert raised.traceback  # which holds the loaders, as a notebook's would
    assert set(multiprocessing.active_children()) <= before
    assert report.errors[-1].rule == "device-error"


@pytest.mark.slow
def test_workers_that_cannot_be_forked_start_once_and_change_nothing(blocks, tmp_path, monkeypatch):
    def train(name):
        detsan.train(blocks, out=tmp_path / name, epochs=2, patience=2, **QUICK)
        return torch.load(tmp_path / name / "last.ckpt", weights_only=True)["state_dict"]

    def start(worker):
        (tmp_path / f"{os.getpid()}.worker").touch()

    forked, fork = train("forked"), multiprocessing.get_context("fork")
    for module in (devices, batching):
        monkeypatch.setattr(module, "start_method", lambda: "spawn")
    monkeypatch.setattr(torch.multiprocessing, "get_context", lambda _: fork)  # which is quicker
    monkeypatch.setattr(devices, "ignore_stop_signals", start)
    torch.testing.assert_close(train("spawned"), forked, rtol=0, atol=0)
    assert len(list(tmp_path.glob("*.worker"))) == 2  # for training, and for validation


@pytest.mark.parametrize(
    ("is_fp16", "version", "fused"),
    [(True, "2.9", None), (False, "2.4", None), (False, "2.5", True)],
)
def test_all_weights_of_a_gpu_are_stepped_together(settings, monkeypatch, is_fp16, version, fused):
    module = StepModule(settings.detector.build(2), settings.schedule, None, True)
    module.trainer = Trainer(accelerator="cpu", logger=False)
    module.trainer.precision_plugin.scaler = SimpleNamespace() if is_fp16 else None
    monkeypatch.setattr(StepModule, "device", torch.device("cuda"))
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    saved = module.configure_optimizers().state_dict()
    assert {(g["fused"], g["foreach"]) for g in saved["param_groups"]} == {(fused, None)}
    groups = [group | {"fused": fused is None and not is_fp16} for group in saved["param_groups"]]
    module.optimizer_state = saved | {"param_groups": groups}
    assert {group["fused"] for group in module.configure_optimizers().param_groups} == {fused}
