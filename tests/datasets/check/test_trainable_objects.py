import math

import pytest
from dataset_files import (
    HEIGHT,
    ROW,
    SQUARE,
    WIDTH,
    annotation,
    real_data,
    rules,
    voc_object,
    write_coco,
    write_voc,
    write_yolo,
)

from detsan.datasets import read_dataset
from detsan.datasets.check import filter_for_training

OTHER = annotation(bbox=[40, 5, 10, 10], segmentation=[[40, 5, 50, 5, 50, 15]])
PIXELS = HEIGHT * WIDTH


def rle(counts, size=(HEIGHT, WIDTH)):
    return {"size": size, "counts": counts}


@pytest.mark.parametrize(
    ("fields", "rule"),
    [
        ({"bbox": [10, 10, 0, 20]}, "box-degenerate"),
        ({"bbox": [10, math.inf, 20, 20]}, "box-not-finite"),
        ({"bbox": [100, 10, 20, 20]}, "box-outside-image"),
        ({"category_id": 5}, "label-out-of-range"),
        ({"category_id": ...}, "label-out-of-range"),
        ({"category_id": 0}, "label-is-background"),
        (OTHER, "box-duplicate"),
    ],
)
def test_an_invalid_object_is_named_and_left_out(tmp_path, fields, rule):
    categories = {0: "__background__", 1: "cat"}
    file = write_coco(tmp_path, [OTHER, annotation(**fields)], categories=categories)
    subset = filter_for_training(read_dataset(tmp_path))
    (finding,) = subset.findings
    assert (finding.rule, str(finding.location)) == (rule, f"{file}, annotation 2")
    assert finding.samples[0].file == "train/a.jpg"
    assert subset.usable_objects.tolist() == [True, False]


@pytest.mark.parametrize(
    ("segmentation", "rule"),
    [
        ([[10, 10, 30, 30]], "polygon-degenerate"),
        ([SQUARE[:-1]], "polygon-degenerate"),
        ([[10, 10, 20, 20, 30, 30]], "polygon-degenerate"),
        ([[40, 30, 60, 30, 60, 45]], "mask-box-mismatch"),
        (rle([PIXELS]), "mask-empty"),
        (rle([10, 90], size=(10, 10)), "mask-size-mismatch"),
        (rle([10, PIXELS]), "annotation-syntax"),
        (rle("not RLE!"), "annotation-syntax"),
        ([], "annotation-missing"),
    ],
)
def test_an_invalid_mask_matters_only_when_training_on_masks(tmp_path, segmentation, rule):
    write_coco(tmp_path, [OTHER, annotation(segmentation=segmentation)])
    dataset = read_dataset(tmp_path)
    subset, of_boxes = filter_for_training(dataset), filter_for_training(dataset, masks=False)
    assert rules(subset.findings) == [rule]
    assert subset.usable_objects.tolist() == [True, False]
    assert not of_boxes.findings
    assert of_boxes.usable_objects.all()


@pytest.mark.parametrize(
    "fields",
    [
        {"segmentation": [[10, 10, 30, 30, 30, 10, 10, 30]]},
        {"segmentation": [SQUARE, [10, 10, 11, 11, 12, 12]]},
        {"segmentation": [], "iscrowd": 1},
        {"category_id": 0},
        {"bbox": [10, 10, 54.5, 20]},
    ],
    ids=["figure-of-eight", "flat-part", "crowd", "class-zero", "rounding"],
)
def test_near_misses_are_valid(tmp_path, fields):
    write_coco(tmp_path, [OTHER, annotation(**fields)], categories={0: "dog", 1: "cat"})
    subset = filter_for_training(read_dataset(tmp_path))
    assert not subset.faults
    assert subset.usable_objects.all()


def test_an_object_is_kept_if_only_one_of_its_polygons_is_invalid(tmp_path):
    write_coco(tmp_path, [annotation(segmentation=[[1, 2], SQUARE])])
    subset = filter_for_training(read_dataset(tmp_path))
    assert rules(subset.faults) == ["polygon-degenerate"]
    assert subset.usable_objects.all()


def test_a_box_across_the_image_edge_is_clipped_and_reported(tmp_path):
    write_voc(tmp_path, "a", voc_object((50, 10, 74, 30)), voc_object((64, 10, 65, 30)))
    subset = filter_for_training(read_dataset(tmp_path))
    assert rules(subset.faults) == ["box-outside-image"] * 2
    assert subset.usable_objects.tolist() == [True, False]
    assert subset.boxes_xyxy[0].tolist() == [50, 10, 64, 30]


def test_an_image_that_loses_every_object_is_left_out(tmp_path):
    write_yolo(tmp_path, {"train/a": "7 0.5 0.5 0.2 0.2", "train/b": "", "train/c": "0 x"})
    subset = filter_for_training(read_dataset(tmp_path))
    assert subset.usable_images.tolist() == [False, True, False]
    assert "an object has class 7, but the classes are 0 to 1" in str(subset.findings)


def test_a_box_among_polygons(tmp_path):
    write_yolo(tmp_path, {"train/a": f"0 0.1 0.1 0.4 0.1 0.4 0.5\n{ROW}"})
    for masks in (True, False):
        subset = filter_for_training(read_dataset(tmp_path), masks=masks)
        (finding,) = subset.findings
        assert (finding.rule, finding.location.line) == ("annotation-mixed", 2 if masks else 1)
        assert subset.usable_objects.tolist() == [True, not masks]


@pytest.mark.parametrize(
    ("row", "rule"), [("0 32 24 10 10", "box-units"), ("0 0,5 0,5 0,2 0,2", "annotation-syntax")]
)
def test_one_cause_is_one_finding_that_names_every_image(tmp_path, row, rule):
    write_yolo(tmp_path, {f"train/{n}": row for n in range(12)})
    (finding,) = filter_for_training(read_dataset(tmp_path)).findings
    assert (finding.rule, finding.count) == (rule, 12)
    assert len(finding.samples) == len(finding.evidence["places"]) == 12


@pytest.mark.parametrize(
    ("name", "images", "objects", "faulty"),
    [
        ("blood_cells", 364, 4888, ["BloodImage_00338.xml", "BloodImage_00343.xml"]),
        ("nuclei", 250, 7109, []),
        ("coco_100", 100, 852, []),
        ("coco_yolo_48", 48, 351, ["000000000656.txt", "000000000659.txt"]),
    ],
)
def test_real_datasets(name, images, objects, faulty):
    dataset = read_dataset(real_data(name))
    subset = filter_for_training(dataset)
    assert (len(dataset.images), len(dataset.objects)) == (images, objects)
    assert [finding.location.file.rpartition("/")[2] for finding in subset.faults] == faulty
    assert subset.usable_images.all()
