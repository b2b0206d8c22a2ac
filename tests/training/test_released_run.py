"""A run folder that release 0791a03 wrote, with what that release then predicted.

It is a four-layer Darknet network on 16-bit images with a held-out split, stopped by SIGTERM at
step 55 of 60. Never regenerate these files with a later version.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import detsan
from detsan.datasets import PixelConversion
from detsan.training.checkpoints import HEADER_KEY, read_header

FILES = Path(__file__).with_name("released_run")


def assert_predicts(run, expected_file, out):
    found = detsan.predict(run, FILES / "data" / "images", out=out, min_score=0.3)
    expected = json.loads((FILES / expected_file).read_text())
    assert (found["images"], found["categories"]) == (expected["images"], expected["categories"])
    now, before = (
        np.array([[r["image_id"], 10 * r["score"], *r["bbox"]] for r in each["annotations"]])
        for each in (found, expected)
    )
    assert now == pytest.approx(before, abs=0.011)  # boxes are rounded to 0.01


def test_it_predicts_what_it_did(tmp_path):
    assert_predicts(FILES / "run", "predicted.json", tmp_path)


def test_a_predictor_reads_a_deep_array_as_the_run_read_its_files(capsys):
    file, predictor = (
        FILES / "data" / "images" / "0.png",
        detsan.Predictor(FILES / "run", min_score=0),
    )
    found = predictor(np.stack([np.array(Image.open(file))] * 5))
    assert np.array_equal(found.boxes, predictor(file).boxes)
    assert found.masks is None
    assert "only channels 0, 1 and 2 of 5 are read" in capsys.readouterr().err


def test_it_resumes_to_the_same_weights(tmp_path):
    run = shutil.copytree(FILES / "run", tmp_path / "run")
    assert detsan.train(FILES / "data", out=run, resume=True).metrics["epoch"] == 19
    assert_predicts(run / "last.ckpt", "predicted_after_resuming.json", tmp_path / "found")


@pytest.mark.parametrize(("stored", "version"), [({}, 1), ({"version": 2}, 2)])
def test_a_run_that_stores_no_version_of_its_pixels_has_the_first(stored, version):
    settings = json.loads((FILES / "run" / "settings.json").read_text())
    settings["pixels"] = {"normalization": "percentile", "channels": None, **stored}
    found = read_header({HEADER_KEY: {"format": 1, "settings": settings}}, FILES)
    assert found.pixels == PixelConversion(version=version)
