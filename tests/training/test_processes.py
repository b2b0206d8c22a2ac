"""Ranks, signals and resuming, with real processes on loopback.

Each process takes seconds to import torch, so the cases that need no signal share one job.
"""

import json
import signal
import subprocess
import time
from contextlib import suppress
from functools import partial

import pytest
import torch
from scripts import BIN, ENVIRONMENT, torchrun, write_script

import detsan
from detsan.training.checkpoints import load_detector

pytestmark = pytest.mark.slow

QUICK = {"model": "yolov3", "backbone": "test_resnet", "backbone_weights": "none", "batch_size": 2}
QUICK |= {"save_every": 1}
ON_TWO_RANKS = QUICK | {"epochs": 3, "workers": 1}
LIBRARY_BUG = "warning[library-bug]: pycocotools 2.0.10"

JOB = """
    import contextlib, json, os, pathlib, shutil, sys, detsan, torch.distributed as dist
    from detsan.datasets import read_pixels
    from detsan.training.data import samples
    from detsan.training.loop.runner import LoopRunner
    from detsan.training.models.rcnn.detector import RCNN

    rank, (blocks, run, options) = os.environ["RANK"], json.loads(sys.argv[1])
    destroy, dist.destroy_process_group = dist.destroy_process_group, lambda: None  # one serves all

    def train(name, **options):
        with open(f"{name}.log{rank}", "w") as log, contextlib.redirect_stderr(log):
            detsan.train(blocks, out=name, **options)

    for size in (1, 2, 3):
        summary = detsan.evaluate(run, blocks, batch_size=size).summary
        if rank == "1":
            print(json.dumps([summary[key] for key in ("images", "box_ap", "mask_ap")]))

    train("whole", **options)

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
        if rank == "1":
            RCNN.forward, samples.load_image = patched, truncated_once
        return fit(*arguments)

    LoopRunner.fit = after_dataset_check
    train("faults", model="faster-rcnn", backbone="test_resnet", backbone_weights="none",
          epochs=1, batch_size=1, ignore=["library-bug"])
    LoopRunner.fit = fit

    if rank == "0":
        shutil.copytree("whole", "finished")
    dist.barrier()
    destroy()  # a finished run is resumed without a group
    train("finished", resume=True, **options)
"""


def with_a_library_bug(folder):
    """Return an environment in which a faulty version of pycocotools seems to be installed."""
    (folder / "pycocotools-2.0.10.dist-info").mkdir()
    metadata = "Metadata-Version: 2.1\nName: pycocotools\nVersion: 2.0.10\n"
    (folder / "pycocotools-2.0.10.dist-info/METADATA").write_text(metadata)
    return ENVIRONMENT | {"PYTHONPATH": str(folder)}


@pytest.fixture(scope="module")
def job(blocks, run, once):
    """The folder in which two ranks of torchrun have run `JOB`."""

    def start(folder):
        write_script(folder, JOB)
        command = [*torchrun()[1:], json.dumps([str(blocks), str(run.folder), ON_TWO_RANKS])]
        options = {"capture_output": True, "text": True, "timeout": 240}
        done = subprocess.run(command, cwd=folder, env=with_a_library_bug(folder), **options)
        assert done.returncode == 0, done.stderr
        (folder / "printed").write_text(done.stdout)
        return folder

    return once("job", start)


def weights(folder):
    return load_detector(folder / "last.ckpt")[0].state_dict()


def assert_one_library_bug(folder, errors):
    assert errors.count(LIBRARY_BUG) == 1
    findings = detsan.Report.read(folder / "findings.json").findings
    assert [finding.rule for finding in findings].count("library-bug") == 1


def test_two_ranks_give_the_ap_of_one_at_any_batch_size(blocks, run, job):
    alone = [detsan.evaluate(run.folder, blocks, batch_size=size).summary for size in (1, 2, 3)]
    results = [*map(json.loads, (job / "printed").read_text().splitlines())]
    results += [[summary[key] for key in ("images", "box_ap", "mask_ap")] for summary in alone]
    expected = [5, run.metrics["box_ap"], run.metrics["mask_ap"]]
    assert expected[2] > 0
    assert results == [pytest.approx(expected, abs=1e-6)] * 6


def test_two_ranks_survive_a_nan_an_empty_batch_and_a_truncated_image_on_one(job):
    report = detsan.Report.read(job / "faults/findings.json")
    met = {finding.rule: finding.rank for finding in report.findings if finding.step is not None}
    assert met == {"non-finite-value": 1, "image-unreadable": 1}
    assert (report.summary["steps_skipped"], report.summary["samples_set_aside"]) == (1, 1)
    assert all(tensor.isfinite().all() for tensor in weights(job / "faults").values())
    assert (job / "faults/results.html").exists()


@pytest.mark.parametrize("name", ["whole", "finished"])
def test_two_ranks_report_a_library_bug_once_also_when_resuming(job, name):
    assert_one_library_bug(job / name, "".join(f.read_text() for f in job.glob(f"{name}.log?")))


def command(blocks, folder, options):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    return [BIN / "detsan", "train", blocks, *flags, "--resume", "--out", folder]


def interrupt(command, folder, number, after_saves, environment=ENVIRONMENT):
    """Send a signal to a run. Return its status, its stderr, and the step that it has saved."""
    last, saves = folder / "last.ckpt", set()
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        while len(saves) < after_saves and process.poll() is None:
            time.sleep(0.01)
            with suppress(FileNotFoundError):
                saves.add(last.stat().st_mtime_ns)
        process.send_signal(number)
        errors = process.stderr.read()  # it ends only when every rank has
    assert last.exists(), errors
    return process.returncode, errors, torch.load(last, weights_only=True)["progress"]["step"]


def assert_same_run(one, other):
    torch.testing.assert_close(weights(one), weights(other), rtol=0, atol=0)
    for file in ("metrics.csv", "metrics.json"):
        assert (one / file).read_text() == (other / file).read_text()


def test_a_stopped_and_resumed_run_of_two_ranks_equals_an_uninterrupted_one(blocks, job, tmp_path):
    folder, environment = tmp_path / "run", with_a_library_bug(tmp_path)
    words = command(blocks, folder, ON_TWO_RANKS | {"devices": 2})
    status, errors, step = interrupt(words, folder, signal.SIGTERM, 3, environment)
    assert status == 128 + signal.SIGTERM, errors
    assert "stopped by SIGTERM" in errors
    assert step >= 2
    assert_one_library_bug(folder, errors)
    done = subprocess.run(words, env=environment, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    assert_one_library_bug(folder, done.stderr)
    assert_same_run(folder, job / "whole")


def test_a_stopped_killed_and_resumed_run_equals_an_uninterrupted_one(blocks, tmp_path, request):
    folder, options = tmp_path / "interrupted", QUICK | {"epochs": 6}
    words = command(blocks, folder, options)
    status, errors, stopped_at = interrupt(words, folder, signal.SIGTERM, after_saves=3)
    assert status == 128 + signal.SIGTERM, errors
    assert "stopped by SIGTERM" in errors
    status, errors, killed_at = interrupt(words, folder, signal.SIGKILL, after_saves=13)
    assert status == -signal.SIGKILL, errors
    assert 2 <= stopped_at < killed_at < 30
    assert killed_at > 10, "a validation must come before it"

    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # as in those processes
    detsan.train(blocks, out=folder, resume=True, **options)
    detsan.train(blocks, out=tmp_path / "whole", **options | {"save_every": None})
    assert_same_run(folder, tmp_path / "whole")
