"""Records that are nearly right: rounded twins, short keypoints and a config's stale path."""

import numpy as np
import pytest
from dataset_files import (
    ROW,
    annotation,
    errors_and_warnings,
    rules,
    voc_object,
    write,
    write_coco,
    write_voc,
    write_yolo,
)

from detsan.datasets import read_dataset


@pytest.mark.parametrize(("shift", "found"), [(0.03, ["box-duplicate"]), (1, [])])
def test_twins_that_differ_by_rounding(tmp_path, shift, found):
    write_voc(tmp_path, "a", voc_object(), voc_object(np.add((10, 10, 30, 30), shift)))
    assert rules(errors_and_warnings(tmp_path)) == found


def test_a_coco_annotation_needs_all_its_keypoints(tmp_path):
    file = write_coco(tmp_path, [annotation(keypoints=[1, 1, 2] * n) for n in (2, 1, 0)])
    write(file, file.read_text().replace('"cat"', '"cat", "keypoints": ["head", "tail"]'))
    (finding,) = read_dataset(tmp_path).compatibility
    assert (finding.rule, finding.location.record) == ("target-count-mismatch", "annotation 2")


def test_pose_rows_are_not_read_as_polygons(tmp_path):
    write_yolo(tmp_path, {"train/a": f"{ROW} 0.4 0.4 2 0 0 0"})
    (finding,) = errors_and_warnings(tmp_path)
    assert "kpt_shape: [2, 3]" in finding.message


def test_a_stale_path_is_found_by_its_ending(tmp_path):
    write_yolo(tmp_path / "datasets/yard", {"train/a": ROW}, config=None)
    config = "path: ../datasets/yard\ntrain: images/train\nval: images/train\nnames: [cat]"
    write(tmp_path / "data.yaml", config)
    assert rules(errors_and_warnings(tmp_path)) == ["split-leak"]
