import json

import pytest
from dataset_files import (
    annotation,
    coco_document,
    errors_and_warnings,
    photo,
    rules,
    write,
    write_coco,
)

from detsan.datasets import read_dataset
from detsan.datasets.check import filter_for_training


def whole(x, **fields):
    valid = {"bbox": [x, 10, 5, 5], "segmentation": [], "area": 25, "iscrowd": 0}
    return annotation(**valid | fields)


@pytest.mark.parametrize(
    ("fields", "rule", "words"),
    [
        ({"area": ...}, "annotation-missing", "has no area"),
        ({"area": "25", "iscrowd": ...}, "annotation-missing", "has no area and no iscrowd"),
        ({"id": None}, "annotation-missing", "has no id"),
        ({"id": 1}, "id-duplicate", "id 1 is already used by an object in train/a.jpg"),
        ({"id": 0}, "id-unsafe", "has id 0"),
        ({"id": "b7"}, "id-unsafe", "annotation ids are strings, such as 'b7'"),
        ({"image_id": "1"}, "id-unsafe", "image ids are strings"),
    ],
)
def test_what_breaks_pycocotools_does_not_affect_training(tmp_path, fields, rule, words):
    write_coco(tmp_path, [whole(10), whole(20, **fields), whole(30)])
    (finding,) = errors_and_warnings(tmp_path)
    assert (finding.rule, finding.count) == (rule, 1)
    assert words in finding.message
    subset = filter_for_training(read_dataset(tmp_path))
    assert not subset.findings
    assert subset.usable_objects.sum() == 3


def test_ids_may_repeat_across_files(tmp_path):
    for split in ("train", "val"):
        write_coco(tmp_path, [whole(10), whole(20)], split)
    assert not errors_and_warnings(tmp_path)


def test_a_field_that_every_record_lacks_is_one_finding(tmp_path):
    write_coco(tmp_path, [whole(x, area=...) for x in (10, 20, 30)])
    assert [(f.rule, f.count) for f in errors_and_warnings(tmp_path)] == [("annotation-missing", 3)]


@pytest.mark.parametrize(("unsized", "found"), [(0, ["annotation-missing"]), (1, [])])
def test_only_an_image_with_objects_needs_a_size(tmp_path, unsized, found):
    document = coco_document([whole(10)], ["a.jpg", "b.jpg"])
    document["images"][unsized].update(width=None, height=None)
    assert (
        rules(errors_and_warnings(write(tmp_path / "x.json", json.dumps(document)), "none"))
        == found
    )


def test_lvis_has_no_crowds(tmp_path):
    document = coco_document([whole(10, iscrowd=...)])
    document["images"][0]["coco_url"] = "http://host/val/" + document["images"][0].pop("file_name")
    photo(tmp_path / "val/a.jpg")
    assert not errors_and_warnings(write(tmp_path / "lvis_v1_val.json", json.dumps(document)))
