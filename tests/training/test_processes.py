"""Ranks, signals and resuming, with real processes on loopback."""

import json
import shutil
import signal
import subprocess
import time

import pytest
import torch
from scripts import BIN, ENVIRONMENT, torchrun, write_script

import detsan
from detsan.training.checkpoints import load_detector

QUICK = "--model yolov3 --backbone test_resnet --backbone-weights none --batch-size 2".split()


@pytest.fixture(autouse=True)
def _on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def weights(folder):
    return load_detector(folder / "last.ckpt")[0].state_dict()


@pytest.mark.slow
def test_two_ranks_give_the_ap_of_one_at_any_batch_size(blocks, run, tmp_path):
    source = f"""
        import json, os, detsan, torch.distributed as dist

        destroy = dist.destroy_process_group
        dist.destroy_process_group = lambda: None  # one group serves all three
        for size in (1, 2, 3):
            summary = detsan.evaluate({str(run.folder)!r}, {str(blocks)!r}, batch_size=size).summary
            if os.environ["RANK"] == "1":
                print(json.dumps([summary[key] for key in ("images", "box_ap", "mask_ap")]))
        destroy()  # a gloo group that is left open may abort the process as it exits
    """
    write_script(tmp_path, source)
    printed = subprocess.check_output(torchrun()[1:], cwd=tmp_path, env=ENVIRONMENT, text=True)
    alone = [detsan.evaluate(run.folder, blocks, batch_size=size).summary for size in (1, 2, 3)]
    results = [*map(json.loads, printed.splitlines())]
    results += [[summary[key] for key in ("images", "box_ap", "mask_ap")] for summary in alone]
    expected = [5, run.metrics["box_ap"], run.metrics["mask_ap"]]
    assert expected[2] > 0
    assert results == [pytest.approx(expected, abs=1e-6)] * 6


@pytest.mark.slow
def test_two_ranks_survive_a_nan_an_empty_batch_and_a_truncated_image_on_one(blocks, tmp_path):
    shutil.copytree(blocks, tmp_path / "data")
    source = """
        import os, pathlib, detsan
        from detsan.datasets import read_pixels
        from detsan.training.models.rcnn.detector import RCNN
        from detsan.training.data import samples
        from detsan.training.loop.runner import LoopRunner

        forward, fit, load, calls = RCNN.forward, LoopRunner.fit, samples.load_image, []

        def patched(self, images, targets):
            calls.append(None)
            if len(calls) == 3:
                targets = [{key: t[key][:0] for key in ("boxes", "labels")} for t in targets]
            losses = forward(self, images, targets)
            if len(calls) == 2:
                losses["box"] = (losses["box"] - 1e9).log()
            return losses

        def truncated_once(dataset, row, conversion):
            samples.load_image = load
            pathlib.Path("cut.png").write_bytes(dataset.image_path(row).read_bytes()[:300])
            return read_pixels("cut.png")

        def after_dataset_check(*arguments):
            if os.environ["RANK"] == "1":
                RCNN.forward, samples.load_image = patched, truncated_once
            return fit(*arguments)

        LoopRunner.fit = after_dataset_check
        detsan.train("data", model="faster-rcnn", backbone="test_resnet", backbone_weights="none",
                     epochs=1, batch_size=1, out="run")
    """
    write_script(tmp_path, source)
    done = subprocess.run(
        torchrun()[1:], cwd=tmp_path, env=ENVIRONMENT, capture_output=True, text=True, timeout=240
    )
    assert done.returncode == 0, done.stderr
    report = detsan.Report.read(tmp_path / "run/findings.json")
    met = {finding.rule: finding.rank for finding in report.findings if finding.step is not None}
    assert met == {"non-finite-value": 1, "image-unreadable": 1}
    assert (report.summary["steps_skipped"], report.summary["samples_set_aside"]) == (1, 1)
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path / "run").values())
    assert (tmp_path / "run/results.html").exists()


@pytest.mark.slow
def test_two_ranks_report_a_library_bug_once_also_when_resuming(blocks, tmp_path):
    (tmp_path / "pycocotools-2.0.10.dist-info").mkdir()
    metadata = "Metadata-Version: 2.1\nName: pycocotools\nVersion: 2.0.10\n"
    (tmp_path / "pycocotools-2.0.10.dist-info/METADATA").write_text(metadata)
    environment = ENVIRONMENT | {"PYTHONPATH": str(tmp_path)}
    options = f"--epochs 1 --devices 2 --workers 1 --resume --out {tmp_path / 'run'}".split()
    for _ in range(2):
        command = [BIN / "detsan", "train", blocks, *QUICK, *options]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
        assert done.returncode == 0, done.stderr
        assert done.stderr.count("warning[library-bug]: pycocotools 2.0.10") == 1
        findings = detsan.Report.read(tmp_path / "run/findings.json").findings
        assert [finding.rule for finding in findings].count("library-bug") == 1


def interrupt(command, folder, number, after_step):
    with subprocess.Popen(command, env=ENVIRONMENT, stderr=subprocess.PIPE, text=True) as job:
        step = -1
        while step < after_step and job.poll() is None:
            time.sleep(0.05)
            if (folder / "last.ckpt").exists():
                step = torch.load(folder / "last.ckpt", weights_only=True)["progress"]["step"]
        job.send_signal(number)
        errors = job.stderr.read()  # it ends only when every rank has
    return job.returncode, errors


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_stopped_killed_and_resumed_run_equals_an_uninterrupted_one(blocks, tmp_path, ranks):
    def command(name):
        options = f"--epochs {12 // ranks**2} --devices {ranks} --save-every 1 --resume".split()
        return [BIN / "detsan", "train", blocks, *QUICK, *options, "--out", tmp_path / name]

    status, errors = interrupt(
        command("interrupted"), tmp_path / "interrupted", signal.SIGTERM, after_step=2
    )
    assert status == 128 + signal.SIGTERM, errors
    assert "stopped by SIGTERM" in errors
    if ranks == 1:
        status, errors = interrupt(
            command("interrupted"), tmp_path / "interrupted", signal.SIGKILL, after_step=22
        )
        assert status == -signal.SIGKILL, errors
    for name in ("interrupted", "whole"):
        subprocess.run(command(name), env=ENVIRONMENT, check=True, timeout=240)
    torch.testing.assert_close(
        *(weights(tmp_path / n) for n in ("interrupted", "whole")), rtol=0, atol=0
    )
    for file in ("metrics.csv", "metrics.json"):
        assert (tmp_path / "interrupted" / file).read_text() == (
            tmp_path / "whole" / file
        ).read_text()
