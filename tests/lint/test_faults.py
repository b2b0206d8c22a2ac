"""What training does with the rows that break a rule, and how repeats are merged."""

import numpy as np
import pytest
from dataset_files import ROW, write_yolo

from detsan.datasets import read_dataset
from detsan.findings import RULES, Rule
from detsan.lint import filter_for_training, objects
from detsan.targets import Defect, check_objects


def add_rule_for_thin_boxes(monkeypatch, **options):
    def check_with_new_rule(boxes, classes):
        rows = np.flatnonzero(boxes.boxes[:, 2] > 10 * boxes.boxes[:, 3])
        return [*check_objects(boxes, classes), Defect("box-thin", rows, lambda _: "a box is thin")]

    rule = Rule("box-thin", "warning", "A box is thin.", "No anchor fits.", "Check it.", **options)
    monkeypatch.setitem(RULES, rule.name, rule)
    monkeypatch.setattr(objects, "check_objects", check_with_new_rule)


@pytest.mark.parametrize(
    ("options", "severity", "is_kept"),
    [({}, "warning", True), ({"drops_data": True}, "error", False)],
)
def test_a_new_rule_drops_data_only_if_it_declares_that(
    tmp_path, monkeypatch, options, severity, is_kept
):
    add_rule_for_thin_boxes(monkeypatch, **options)
    write_yolo(tmp_path, {"train/a": ROW, "train/b": "0 0.5 0.5 0.9 0.05"})
    subset = filter_for_training(read_dataset(tmp_path))
    assert [(f.rule, f.severity) for f in subset.findings] == [("box-thin", severity)]
    assert subset.usable_objects.tolist() == subset.usable_images.tolist() == [True, is_kept]
