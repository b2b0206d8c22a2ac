import json

import numpy as np
import pytest
from dataset_files import (
    HEIGHT,
    ROW,
    WIDTH,
    annotation,
    id_map,
    photo,
    split_files,
    voc_object,
    write,
    write_coco,
    write_masks,
    write_voc,
    write_yolo,
)
from pycocotools.coco import COCO

import detsan
from detsan.datasets import load_masks, read_dataset
from detsan.datasets.check import filter_for_training
from detsan.errors import DetsanError


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def actions(repair):
    return [change.action for change in repair.changes if "the dataset as" not in change.action]


@pytest.mark.parametrize("to", ["coco", "yolo"])
def test_a_table_is_repaired_and_changes_name_its_rows(source, out, to):
    for file in ("x/a.jpg", "y/a.jpg", "x/b.jpg"):
        photo(source / file)
    write(source / "train.csv", "x/a.jpg,8,6,70,18,no\nx/a.jpg,9,9,9,20,no\ny/a.jpg,,,,,\n")
    write(source / "val.csv", "x/b.jpg,8,6,24,18,no\n")
    preview, repair = (detsan.fix(source, out=out, to=to, diff=diff) for diff in (True, False))
    assert preview == repair
    assert {c.action: str(c.location) for c in repair.changes} == {
        "rename an image": "y/a.jpg",
        "drop an object": "train.csv:2",
        "clip an object to its image": "train.csv:1",
        f"write the dataset as {to.upper()}": ".",
    }
    copy = read_dataset(out)
    assert (copy.format, copy.class_names, repair.findings) == (to, ("no",), ())
    assert split_files(copy) == {
        "train": ["images/train/a.jpg", "images/train/a_2.jpg"],
        "val": ["images/val/b.jpg"],
    }
    boxes = filter_for_training(copy).boxes_xyxy
    assert np.allclose(boxes, [[8, 6, 64, 18], [8, 6, 24, 18]], atol=1e-3)
    assert not any(path.is_symlink() for path in out.rglob("*"))
    assert len(json.loads((out / "detsan-changes.json").read_text())["changes"]) == 4


def test_a_format_with_no_editor_needs_a_target(source, out):
    write(source / "train.csv", "a.jpg,8,6,24,18,cat\n")
    with pytest.raises(DetsanError, match="--to coco"):
        detsan.fix(source, out=out)
    with pytest.raises(DetsanError, match="its size is not known"):
        detsan.fix(source, out=out, to="yolo")
    assert not out.exists()


def test_an_unreadable_record_stays_an_error(source, out):
    photo(source / "a.jpg")
    write(source / "train.csv", "a.jpg,8,6,24,18,cat\na.jpg,8,six,24,18,cat\n")
    (error,) = detsan.fix(source, out=out, to="coco").errors
    assert str(error.location) == f"{source / 'train.csv'}:2"


def test_yolo_becomes_coco_that_pycocotools_reads(source, out):
    write_yolo(source, {"train/a": "1 0,5 0,5 0,25 0,25", "train/b": ROW})
    repair = detsan.fix(source, out=out, to="coco")
    assert actions(repair) == ["correct decimal commas", "renumber the classes"]
    coco = COCO(out / "annotations/instances_train.json")
    entry = coco.anns[1]
    assert (entry["bbox"], entry["area"]) == ([24, 18, 16, 12], 192)
    assert coco.cats[entry["category_id"]] == {"id": 2, "name": "dog"}


def test_a_mask_with_parts_and_holes_keeps_every_pixel_in_yolo(source, out):
    ids = id_map((1, 0, 0), (1, 30, 21), (2, 56, 40))
    ids[3:5, 2:6] = 0
    write_masks(source, a=ids)
    repair = detsan.fix(source, out=out, to="yolo", masks="instances")
    assert actions(repair) == [
        "join a mask's outlines with thin lines",
        "write a mask as a polygon",
    ]
    masks = load_masks(read_dataset(out), [0, 1], (HEIGHT, WIDTH))
    assert (masks == [ids == 1, ids == 2]).all()


def test_what_yolo_cannot_hold_is_listed(source, out):
    crowd = annotation(iscrowd=1, bbox=[1, 1, 9, 9], segmentation=[[1, 1, 10, 1, 10, 10]])
    write_coco(source, [annotation(), crowd])
    repair = detsan.fix(source, out=out, to="yolo")
    (change,) = (c for c in repair.changes if c.action == "leave out a crowd")
    assert str(change.location) == "annotations/instances_train.json, annotation 2"
    assert len(read_dataset(out).objects) == 1


def test_images_that_are_not_background_are_left_out(source, out):
    write_voc(source, "a", voc_object(extra="<difficult>1</difficult>"))
    write_voc(source, "resized", voc_object(), width=2 * WIDTH)
    photo(source / "JPEGImages/unlabeled.jpg")
    repair = detsan.fix(source, out=out, to="yolo")
    assert actions(repair) == ["drop the flag difficult", *["leave out an image"] * 2]
    assert list(read_dataset(out).images.file) == ["images/train/a.jpg"]
