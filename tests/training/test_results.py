import base64
import io
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from browser import opened, visible
from detections_kit import from_records
from PIL import Image

from detsan import DetsanError
from detsan.datasets import read_dataset
from detsan.datasets.check import filter_for_training
from detsan.pages.charts import Series, chart
from detsan.training.data.selection import select
from detsan.training.results import write_results
from detsan.training.results.mistakes import Mistakes
from detsan.training.results.page import draw_sample, training_charts
from detsan.training.run_folder import RunFolder
from detsan.training.splits import new_split
from detsan.training.validation import Validation

MARKUP = "<img src=x onerror=alert(1)>"


def record(label, left, score=None, **more):
    box = {"image_id": 0, "category_id": label, "bbox": [left, 0, 8, 8], "area": 64, "iscrowd": 0}
    return box | ({} if score is None else {"score": score}) | more


def validation_of(ground_truth, detections):
    return Validation({0: from_records(ground_truth, detections)}, masks=False)


def texts(browser, selector):
    return [element.text for element in visible(browser, selector)]


@pytest.mark.slow
def test_a_run_ends_with_its_page(run):
    with opened(run.folder / "results.html") as browser:
        expected = [run.metrics[name] for name in ("box_ap", "box_ap50", "mask_ap", "mask_ap50")]
        assert texts(browser, ".headline b") == [f"{value:.3f}" for value in expected]
        charts = {"Validation AP", "Loss", "Loss: mask", "Mask precision at IoU 0.5"}
        assert charts <= set(texts(browser, "h3"))
        assert len(visible(browser, "#predictions img")) == 5
        assert browser.execute_script("return [...document.images].every(i => i.naturalWidth)")
        picture = visible(browser, "#samples img")[0]
        width = picture.size["width"]
        picture.click()
        assert picture.size["width"] > 2 * width


def test_class_names_are_escaped_and_a_missing_image_is_marked(blocks, settings, tmp_path):
    root = shutil.copytree(blocks, tmp_path / "data")
    for file in root.glob("*/annotations.json"):
        file.write_text(file.read_text().replace('"red"', f'"{MARKUP}"'))
    dataset = read_dataset(root)
    subset = filter_for_training(dataset)
    selection = select(dataset, subset, new_split(dataset, subset), masks=False)
    good, bad = selection.split.validation[:2].tolist()
    dataset.image_path(good).unlink()
    detections = {good: [record(0, 0, 0.8, image_id=good)], bad: [record(1, 0, 0.9, image_id=bad)]}
    images = {row: from_records([record(0, 0)], detections[row]) for row in detections}
    validation = Validation(images, masks=False)
    with opened(write_results(RunFolder(tmp_path), selection, settings, validation)) as browser:
        assert texts(browser, "#classes tbody th") == [MARKUP]
        assert texts(browser, "#confusion tbody tr:first-child td") == ["1", "1", ""]
        assert texts(browser, "#worst figcaption") == ["val/val1.png\n1 with the wrong class"]
        assert texts(browser, "#predictions .blank") == ["cannot be read"]

    (tmp_path / "taken/results.html").mkdir(parents=True)
    with pytest.raises(DetsanError, match="cannot write"):
        write_results(RunFolder(tmp_path / "taken"), selection, settings, validation)


def test_matching_prefers_the_same_class_and_ignores_what_ap_ignores():
    ground_truth = [record(0, 0), record(0, 10), record(1, 20), record(1, 30, iscrowd=1)]
    detections = [
        record(1, 0, 0.9),  # outscores the right class, and is still left unmatched
        record(0, 0, 0.8),
        record(1, 10, 0.8),
        record(1, 20, 0.1),
        record(1, 30, 0.8),
        record(0, 30, 0.8),  # the crowd is of another class
        record(0, 50, 0.8, in_ignore_region=True),
    ]
    mistakes = Mistakes(validation_of(ground_truth, detections), [0.5, 0.5])
    totals = [[cell.total for cell in row] for row in mistakes.confusion("ab").rows]
    assert totals == [[1, 1, 0], [0, 0, 1], [1, 1, None]]
    assert mistakes.describe(0) == "1 correct, 1 missed, 2 falsely detected, 1 with the wrong class"
    shown, is_wrong = mistakes.shown(0, "detections")
    assert (shown.boxes[:, 0].tolist(), is_wrong.tolist()) == ([0, 0, 10, 30], [1, 0, 1, 1])
    assert Mistakes(validation_of([], []), []).describe(0) == "no objects, and no detections"


def test_with_many_classes_the_matrix_shows_the_most_confused():
    ground_truth = [record(label, 10 * label) for label in range(50)]
    detections = [record(48 if label == 49 else label, 10 * label, 1.0) for label in range(50)]
    mistakes = Mistakes(validation_of(ground_truth, detections), [0.5] * 50)
    matrix = mistakes.confusion([f"c{n}" for n in range(50)])
    assert (matrix.names[-3:], matrix.classes_merged) == (["c48", "c49", "others"], 30)
    assert [cell.total for cell in matrix.rows[19][-4:]] == [1, 0, 0, 0]


@pytest.mark.parametrize(
    ("scores_by_left", "best"), [({0: 0.4, 50: 0.35, 10: 0.3, 60: 0.2}, 0.3), ({}, 0.5)]
)
def test_the_threshold_gives_the_best_f1(scores_by_left, best):
    detections = [record(0, left, score) for left, score in scores_by_left.items()]
    validation = validation_of([record(0, 0), record(0, 10)], detections)
    assert validation.matches.best_threshold() == best


def test_curves_skip_blanks_nans_repeated_steps_and_a_truncated_row(tmp_path):
    file = tmp_path / "metrics.csv"
    file.write_text("step,train/loss,val/box_ap\n0,5,\n5,nan,\n10,1,\n10,2.5,0.5\n11")
    ap, loss = training_charts(file)
    assert ap.lines[0].points == [(100, 0)]
    assert loss.lines[0].points == [(0, 0), (100, 50)]


def test_a_long_and_steep_curve_is_downsampled_and_logarithmic():
    steps = np.arange(100_000.0)
    steep = chart("Loss", "step", [Series("a", steps, np.geomspace(900, 2, len(steps)))], log=True)
    assert len(steep.lines[0].points) == 200
    assert [tick.label for tick in steep.y_ticks] == ["1", "10", "100", "1,000"]


def test_a_sample_shows_its_ignore_region_as_stripes():
    region = torch.zeros(20, 20, dtype=torch.bool)
    region[:, :10] = True
    target = {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0), "ignore": region}
    samples = SimpleNamespace(load=lambda row, epoch: (torch.zeros(3, 20, 20), target))
    jpeg = base64.b64decode(draw_sample(samples, 0, []).partition(",")[2])
    left, right = np.hsplit(np.array(Image.open(io.BytesIO(jpeg))), 2)
    assert (left.mean(), right.mean()) == pytest.approx((64, 0), abs=2)
