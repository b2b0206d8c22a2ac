"""Bad samples, bad steps and signals, in one process."""

import json
import math
import signal
import sys
from contextlib import nullcontext

import pytest
import torch

import detsan
from detsan.training import results
from detsan.training.checkpoints import load_detector
from detsan.training.data import samples
from detsan.training.models.yolo.detector import YOLO

QUICK = {"model": "yolov3", "backbone": "test_resnet", "backbone_weights": "none", "batch_size": 2}


@pytest.fixture(autouse=True)
def _no_page(monkeypatch):
    monkeypatch.setattr(results, "write_results", lambda *_: "no page")


def progress(folder):
    return torch.load(folder / "last.ckpt", weights_only=True)["progress"]


def weights(folder):
    return load_detector(folder / "last.ckpt")[0].state_dict()


def scale_losses(monkeypatch, factor_at):
    """Multiply the losses by `factor_at(n)` in training pass n, counting the rehearsal's two."""
    forward, calls = YOLO.forward, []

    def patched(self, images, targets):
        calls.extend([None] * self.training)
        factor = factor_at(len(calls)) if self.training else 1
        return {name: term * factor for name, term in forward(self, images, targets).items()}

    monkeypatch.setattr(YOLO, "forward", patched)


def test_bad_samples_are_skipped_until_there_are_too_many(blocks, tmp_path, monkeypatch):
    def corrupt(image, target, *_):
        return image, target | {"labels": target["labels"] + 5}

    monkeypatch.setattr(samples, "augment", corrupt)
    report = detsan.Report()
    with pytest.raises(detsan.SanitizerError, match="too-many-faults"):
        detsan.train(blocks, out=tmp_path, epochs=2, max_faults=12, report=report, **QUICK)
    set_aside = next(finding for finding in report.findings if finding.rule == "label-out-of-range")
    assert (set_aside.severity, len(set_aside.samples)) == ("warning", 9)
    assert set_aside.samples[0].file.endswith(".png")


def test_a_bad_validation_sample_is_reported_with_its_epoch(blocks, tmp_path, monkeypatch):
    load, loads = samples.Samples.load, []

    def patched(self, row, epoch=None, *more):
        loads.extend([None] * (epoch is None))
        if len(loads) == 3:  # the rehearsal validates two
            raise OSError("the disk is gone")
        return load(self, row, epoch, *more)

    monkeypatch.setattr(samples.Samples, "load", patched)
    fault = detsan.train(blocks, out=tmp_path, epochs=1, **QUICK).report.findings[-1]
    assert (fault.phase, fault.epoch, fault.step) == ("validation", 0, 5)


def test_divergence_stops_the_run_and_keeps_the_last_good_weights(blocks, tmp_path, monkeypatch):
    scale_losses(monkeypatch, lambda call: 1e4 if call > 9 else 1)
    with pytest.raises(detsan.SanitizerError, match="loss-diverged"):
        detsan.train(blocks, out=tmp_path, epochs=4, save_every=1, **QUICK)
    assert progress(tmp_path)["step"] == 7


@pytest.mark.slow
def test_a_retry_restarts_with_a_lower_learning_rate(blocks, tmp_path, monkeypatch):
    scale_losses(monkeypatch, lambda call: 1e4 if 9 < call <= 15 else 1)
    run = detsan.train(blocks, out=tmp_path, epochs=3, retries=1, **QUICK)
    assert (progress(tmp_path)["step"], progress(tmp_path)["rate_share"]) == (15, 1 / 3)
    assert "restarted from step 5" in run.report.findings[-1].notes[0]


@pytest.mark.slow
def test_the_number_of_retries_is_limited(blocks, tmp_path, monkeypatch):
    scale_losses(monkeypatch, lambda call: 1e4 if call > 7 else 1)
    report = detsan.Report()
    with pytest.raises(detsan.SanitizerError):
        detsan.train(blocks, out=tmp_path, epochs=3, retries=2, report=report, **QUICK)
    divergences = [f.severity for f in report.findings if "in a row" in f.message]
    assert divergences == ["warning", "warning", "error"]


def test_a_nan_in_the_forward_pass_does_not_corrupt_batchnorm(blocks, tmp_path, monkeypatch):
    predict, calls = YOLO.predict_slots, []

    def patched(self, images):
        calls.extend([None] * self.training)
        return predict(self, [image * math.nan for image in images] if len(calls) == 4 else images)

    monkeypatch.setattr(YOLO, "predict_slots", patched)
    run = detsan.train(blocks, out=tmp_path, epochs=1, **QUICK)
    assert run.report.summary["steps_skipped"] == 1
    assert run.report.summary["not_seen"] == []
    assert {(f.epoch, f.step) for f in run.report.findings if f.phase == "train"} == {(0, 1)}
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path).values())


@pytest.mark.slow
def test_a_run_stopped_by_its_time_limit_resumes_exactly(blocks, tmp_path):
    precision = "fp16"  # which also has a scaler to restore
    options = {**QUICK, "epochs": 2, "accumulate": 2, "precision": precision}
    detsan.train(blocks, out=tmp_path / "whole", **options)
    detsan.train(blocks, out=tmp_path / "cut", time_limit="0s", **options)
    assert (progress(tmp_path / "cut")["batch"], (tmp_path / "cut/metrics.json").exists()) == (
        2,
        True,
    )
    run = detsan.train(blocks, out=tmp_path / "cut", resume=True, time_limit="1h")
    torch.testing.assert_close(weights(run.folder), weights(tmp_path / "whole"), rtol=0, atol=0)
    assert (progress(run.folder)["step"], run.report.summary["steps_skipped"]) == (6, 0)
    assert json.loads((run.folder / "settings.json").read_text())["precision"] == precision


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_in_the_rehearsal_is_not_a_normal_exit(blocks, tmp_path, monkeypatch, number):
    scale_losses(monkeypatch, lambda call: signal.raise_signal(number) or 1)
    with pytest.raises(KeyboardInterrupt if number == signal.SIGINT else SystemExit) as ending:
        detsan.train(blocks, out=tmp_path, epochs=1, **QUICK)
    assert number == signal.SIGINT or ending.value.code == 128 + number


def test_a_run_that_stops_early_restores_the_signal_handlers(blocks, tmp_path):
    handler = signal.getsignal(signal.SIGTERM)
    detsan.train(blocks, out=tmp_path, time_limit="0s", **QUICK)
    assert signal.getsignal(signal.SIGTERM) is handler


def test_an_epochs_line_is_not_written_into_the_progress_bar(blocks, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    detsan.train(blocks, out=tmp_path, epochs=1, **QUICK)
    line = next(line for line in capsys.readouterr().err.split("\n") if "AP50" in line)
    assert "validating" in line
    assert "validating" not in line.rpartition("\r")[2]


def test_patience_ends_a_run_that_does_not_improve(blocks, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "detsan.training.loop.module.Validation.scores", lambda *_: {"box_ap": 0.5, "box_ap50": 0.5}
    )
    detsan.train(blocks, out=tmp_path, epochs=30, patience=2, **QUICK)
    assert progress(tmp_path)["epoch"] == 3


@pytest.mark.slow
def test_fine_tuning_takes_the_model_of_the_earlier_run(blocks, run, tmp_path, capsys):
    options = {"epochs": 1, "learning_rate": 1e-9, "backbone": "resnet34"}
    tuned = detsan.train(blocks, weights=run.folder, out=tmp_path, **options)
    assert "have no effect" in capsys.readouterr().err
    assert tuned.metrics["mask_ap50"] == pytest.approx(run.metrics["mask_ap50"], abs=0.15)


@pytest.mark.parametrize("setting", ["plain", "ignored", "inside sanitize"])
def test_a_step_with_a_bad_index_is_skipped_whatever_is_shown(
    blocks, tmp_path, monkeypatch, setting
):
    def look_up(call):
        return torch.ones(2)[torch.tensor([2 if call == 5 else 1])].sum()

    scale_losses(monkeypatch, look_up)
    options = {"ignore": ["index"]} if setting == "ignored" else {}
    is_inside = setting == "inside sanitize"
    with detsan.sanitize(check_annotations=False) if is_inside else nullcontext() as outer:
        report = detsan.train(blocks, out=tmp_path, epochs=2, **QUICK, **options).report
    assert report.summary["steps_skipped"] == 1
    assert [f.rule for f in report.errors if f.step is not None] == ["index-out-of-bounds"] * (
        setting != "ignored"
    )
    if outer:
        assert [(f.rule, f.severity) for f in outer.findings] == [
            ("index-out-of-bounds", "warning")
        ]
