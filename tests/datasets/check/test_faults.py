"""What training does with the rows that break a rule, and how repeats are merged."""

from dataclasses import replace

import numpy as np
import pytest
from dataset_files import ROW, annotation, voc_object, write_coco, write_voc, write_yolo

from detsan.datasets import read_dataset
from detsan.datasets.check import filter_for_training, objects
from detsan.datasets.check.faults import condense
from detsan.detection.targets import Defect, check_objects
from detsan.findings import Rule


def add_rule_for_thin_boxes(monkeypatch, **options):
    def check_with_new_rule(boxes, classes):
        rows = np.flatnonzero(boxes.boxes[:, 2] > 10 * boxes.boxes[:, 3])
        return [*check_objects(boxes, classes), Defect("box-thin", rows, lambda _: "a box is thin")]

    rule = Rule("box-thin", "warning", "A box is thin.", "No anchor fits.", "Check it.", **options)
    monkeypatch.setattr("detsan.findings.rules._added", lambda: {rule.name: rule})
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


def yolo_with_two_causes(root):
    write_yolo(root, {"train/a": "0 0,5 0,5 0,2 0,2\n" * 12 + "0 0.5 0.5"})


def voc_with_two_causes(root):
    write_voc(root, "a", *[voc_object(("1,5", 1, 9, 9))] * 12, voc_object((1, 1, 9)))


def coco_with_two_causes(root):
    write_coco(root, [annotation(), *[annotation(bbox="box")] * 12, annotation(image_id=...)])


@pytest.mark.parametrize(
    ("write", "causes"),
    [
        (yolo_with_two_causes, ["decimal-comma", "value-count"]),
        (voc_with_two_causes, ["decimal-comma", "missing-ymax"]),
        (coco_with_two_causes, ["invalid-bbox", "missing-image_id"]),
    ],
)
@pytest.mark.parametrize("reword", [lambda n: "the same text", lambda n: "a" * n])
def test_repeats_are_merged_by_cause_whatever_their_messages(tmp_path, write, causes, reword):
    write(tmp_path)
    findings = read_dataset(tmp_path).findings
    merged = condense(replace(f, message=reword(n)) for n, f in enumerate(findings))
    assert [f.evidence["cause"] for f in merged] == causes
    assert [f.count for f in merged] == [12, 1]
