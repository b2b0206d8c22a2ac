"""Training, prediction and export replace their own files, and no others."""

import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

import detsan
from detsan.cli import app

RELEASED = Path(__file__).parent / "released_run"
RUN, IMAGES = RELEASED / "run", RELEASED / "data" / "images"


def assert_refused(folder, call, match="did not write"):
    def contents():
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    before = contents()
    with pytest.raises(detsan.DetsanError, match=match):
        call()
    assert contents() == before


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize(
    "name", ["settings.json", "findings.json", "metrics.csv", "best.ckpt", "results.html"]
)
def test_training_keeps_another_programs_files(tmp_path, name, resume):
    (tmp_path / name).write_text('{"format": 1}')
    options = {"model": "yolov3", "out": tmp_path, "resume": resume}
    assert_refused(tmp_path, lambda: detsan.train(RELEASED / "data", **options))


def test_a_report_in_place_of_the_runs_findings_does_not_empty_them(tmp_path):
    run = shutil.copytree(RUN, tmp_path / "run")
    words = ["train", RELEASED / "data", "--out", run, "--report", run / "findings.json"]
    assert_refused(run, lambda: app(list(map(str, words))), "already holds a run")


def test_resuming_without_the_last_checkpoint_keeps_the_best(tmp_path):
    run = shutil.copytree(RUN, tmp_path / "run", ignore=shutil.ignore_patterns("last.ckpt"))
    options = {"model": "yolov3", "out": run, "resume": True}
    assert_refused(run, lambda: detsan.train(RELEASED / "data", **options), "would replace")


@pytest.mark.parametrize(
    "name", ["predictions.json", "objects.csv", "pictures/7.jpg", "yolo/7.txt", "yolo/classes.txt"]
)
def test_prediction_keeps_what_the_user_put_among_its_files(tmp_path, name):
    def predict():
        detsan.predict(RUN, IMAGES / "7.png", out=tmp_path, csv=True, yolo=True)

    predict()
    predict()
    if name.endswith(".jpg"):
        Image.open(IMAGES / "7.png").convert("RGB").save(tmp_path / name)
    else:
        (tmp_path / name).write_text("0 0.500000 0.500000 0.200000 0.200000\n")
    assert_refused(tmp_path, predict)


@pytest.mark.slow
def test_label_maps_are_replaced_unless_they_were_edited(blocks, run, tmp_path):
    def predict():
        detsan.predict(run.folder, blocks / "val" / "val1.png", out=tmp_path, label_maps=True)

    predict()
    predict()
    Image.new("I;16", (32, 24)).save(tmp_path / "label_maps" / "val1.tif")
    assert_refused(tmp_path, predict)


def test_predictions_of_the_first_release_are_replaced(tmp_path):
    detsan.predict(RUN, IMAGES / "7.png", out=tmp_path)
    (tmp_path / ".detsan-predict").unlink()
    detsan.predict(RUN, IMAGES / "7.png", out=tmp_path)


@pytest.mark.parametrize(
    ("format", "name"),
    [("state-dict", "best.pt"), ("state-dict", "best.settings.json"), ("onnx", "best.onnx")]
    + [("darknet", f"best.{suffix}") for suffix in ("cfg", "weights", "names")],
)
def test_an_export_replaces_only_an_earlier_export(tmp_path, format, name):
    def export():
        detsan.export(RUN, format=format, out=tmp_path)

    torch.save({"network.weight": torch.zeros(1)}, tmp_path / name)
    assert_refused(tmp_path, export)
    (tmp_path / name).unlink()
    if format != "onnx":  # which is slow, so test_export.py checks that it is recognized
        export()
        export()


def test_a_darknet_export_of_the_first_release_is_replaced_unless_it_was_edited(tmp_path):
    def export():
        return detsan.export(RUN, format="darknet", out=tmp_path)[0]

    cfg = export()
    cfg.write_text(cfg.read_text().replace("letter_box=1\n", ""))
    export()
    cfg.write_text("# tuned\n" + cfg.read_text())
    assert_refused(tmp_path, export)
