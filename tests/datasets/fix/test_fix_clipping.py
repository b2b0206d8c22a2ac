"""`check`, training and `fix` agree on the boxes that cross the image edge."""

import pytest
from dataset_files import ROW, annotation, voc_object, write_coco, write_voc, write_yolo

import detsan
from detsan.datasets import read_dataset
from detsan.datasets.check import filter_for_training


def test_only_the_finding_says_what_training_does(source, repaired):
    write_voc(source, "a", voc_object((50, 10, 74, 30)))
    (finding,) = detsan.check(source).findings
    (change,) = repaired(source).repair.changes
    assert finding.message == f"{change.reason}; detsan clips it"


@pytest.mark.parametrize(
    ("bbox", "is_kept"),
    [
        ([50, 10, 24, 20], True),
        ([-5, -5, 20, 20], True),
        ([50, 10, 14.5, 20], True),
        ([60.7, 10, 13.2, 20], True),
        ([60.8, 10, 13.2, 20], False),
        ([64, 10, 1, 20], False),
        ([100, 10, 20, 20], False),
    ],
    ids=["right", "corner", "rounding", "a-quarter", "under-a-quarter", "just-outside", "outside"],
)
def test_fix_writes_the_boxes_that_training_uses(source, repaired, bbox, is_kept):
    write_coco(source, [annotation(bbox=box, segmentation=[]) for box in ([1, 1, 9, 9], bbox)])
    subset = filter_for_training(read_dataset(source))
    assert subset.usable_objects.tolist() == [True, is_kept]
    written = read_dataset(repaired(source).root).objects.boxes
    written[:, 2:] += written[:, :2]
    assert written == pytest.approx(subset.boxes_xyxy[subset.usable_objects])


def test_a_box_centered_on_a_corner_has_a_quarter_visible(source, repaired):
    write_yolo(source, {"train/a": f"{ROW}\n0 1 1 0.2 0.2"})
    assert repaired(source).actions == ["clip an object to its image"]
