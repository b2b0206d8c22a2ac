"""`detsan train` on a CUDA device, real or simulated, in mixed precision."""

import csv
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from gpu_kit import run_python
from PIL import Image

import detsan

pytestmark = pytest.mark.gpu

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


def test_a_run_with_forked_workers_trains_and_predicts(blocks, tmp_path):
    source = f"""
        import detsan

        options = {QUICK | {"workers": 1, "batch_size": 5}}
        run = detsan.train("{blocks}", model="yolov3", out="run", **options)
        found = detsan.predict(run.folder, "{blocks}/val", out="found")
        print(len(found["images"]))
    """
    done = run_python(tmp_path, source, "-X", "faulthandler")
    assert (done.returncode, done.stdout) == (0, "5\n"), done.stderr


def test_a_device_side_assert_ends_the_command_and_its_workers(blocks, tmp_path):
    flags = "--model yolov3 --backbone resnet10t --backbone-weights none --epochs 1 --workers 1"
    source = f"""
        import multiprocessing, sys, torch
        from detsan.cli import main
        from detsan.training.loop.module import StepModule

        def step(module, *args, train=StepModule.training_step):
            if module.global_step == 1 and fakecuda.is_active():
                fakecuda.device_assert()
            elif module.global_step == 1:
                torch._assert_async(torch.zeros((), device="cuda"))  # which detsan does not guard
            return train(module, *args)

        StepModule.training_step = step
        sys.argv = ["detsan", "train", "{blocks}", "--out", "run", *{flags.split()}]
        try:
            main()
        finally:
            print(multiprocessing.active_children(), flush=True)
    """
    done = run_python(tmp_path, source)
    assert (done.returncode, done.stdout) == (1, "[]\n"), done.stderr
    assert done.stderr.count("error[device-error]") == 1
    assert "bug in detsan" not in done.stderr
    assert detsan.Report.read(tmp_path / "run/findings.json").errors[-1].rule == "device-error"


def test_a_predictor_runs_on_the_device_asked_for_and_takes_tensors_from_any():
    run, count = Path(__file__).with_name("released_run"), torch.cuda.device_count()
    file, last = run / "data/images/0.png", torch.device("cuda", count - 1)
    image = torch.from_numpy(np.array(Image.open(file), np.int32)).to(last)
    on_cpu = detsan.Predictor(run / "run", min_score=0.3, device="cpu")
    expected = on_cpu(file).boxes
    assert (on_cpu.device.type, len(expected) > 0) == ("cpu", True)
    assert np.array_equal(on_cpu(image).boxes, expected)
    for device, index in ((None, 0), (str(last), last.index), (last, last.index)):
        predictor = detsan.Predictor(run / "run", min_score=0.3, device=device)
        assert predictor.device == torch.device("cuda", index)
        with torch.autocast("cuda"):
            found = predictor([image, image.to("cuda:0"), file])
        assert [each.boxes for each in found] == [pytest.approx(expected, abs=0.1)] * 3
        assert found[0].draw().mode == "RGB"
    assert torch.cuda.current_device() == 0
    with pytest.raises(detsan.DetsanError, match=f"cannot use cuda:{count}: this process sees"):
        detsan.Predictor(run / "run", device=count)
