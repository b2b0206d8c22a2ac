"""Records that hold boxes, Open Images' tables, and the formats that they must leave alone."""

import csv
import io
import json

import numpy as np
import pytest
from dataset_files import errors_and_warnings, photo, rules, split_files, write

import detsan
from detsan.datasets import read_dataset
from detsan.datasets.check import inspect
from detsan.detection.boxes import from_xyxy
from detsan.errors import DetsanError

CORNERS = [[2, 4, 22, 24], [40, 28, 62, 46]]  # in 64 x 48; the second fits in only one format
SIZED = [[2, 4, 20, 20], [40, 28, 22, 18]]
CENTERED = [[12, 14, 20, 20], [51, 37, 22, 18]]
NAMES = ["cat", "fût"]
SIDES = ["0.03125,0.34375,0.083333,0.5", "0.625,0.96875,0.583333,0.958333"]
OPEN_IMAGES = "ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax,IsGroupOf\n"


def named(keys, boxes, **columns):
    return [
        dict(zip(keys.split(), box, strict=True)) | {key: v[n] for key, v in columns.items()}
        for n, box in enumerate(boxes)
    ]


def table(*rows, separator=","):
    csv.writer(content := io.StringIO(), delimiter=separator).writerows(rows)
    return content.getvalue()


def hugging_face(boxes=SIZED, file="a.jpg", category=NAMES, **more):
    return json.dumps({"file_name": file, "objects": {"bbox": boxes, "category": category}} | more)


def createml(boxes=CENTERED, file="a.jpg", keys=("image", "annotations")):
    places = named("x y width height", boxes)
    objects = [{"label": n, "coordinates": p} for n, p in zip(NAMES, places, strict=True)]
    return {keys[0]: file, keys[1]: objects}


def corners_of(dataset):
    return inspect(dataset, "headers").objects().pixels_xyxy.round(3).tolist()


def dataset_of(root, file, content, images="a"):
    for stem in images:
        photo(root / f"images/{stem}.jpg")
    write(root / file, content if isinstance(content, str) else json.dumps(content))
    return read_dataset(root)


WITH_CLASSES = {
    "hugging face": ("metadata.jsonl", hugging_face()),
    "corners": ("metadata.jsonl", hugging_face(CORNERS)),
    "centers": ("metadata.jsonl", hugging_face(CENTERED, bbox_format="cxcywh")),
    "relative": ("x.jsonl", hugging_face((np.array(CENTERED) / [64, 48, 64, 48]).tolist())),
    "one record": ("x.json", createml()),
    "createml": ("_annotations.createml.json", [createml()]),
    "apple": ("x.json", [createml(keys=("imagefilename", "annotation"))]),
    "columns": ("x.json", [{"name": "a.jpg", "boxes": CORNERS, "labels": NAMES}]),
    "mapping": ("x.json", {"a.jpg": named("left top width height", SIZED, name=NAMES)}),
    "wrapped": (
        "x.json",
        {"data": [{"path": "a.jpg", "pets": named("cx cy w h", CENTERED, tag=NAMES)}]},
    ),
    "sides as lists": (
        "x.jsonl",
        {
            "image": "a.jpg",
            "objects": {
                "label": NAMES,
                **dict(zip(("x1", "y1", "x2", "y2"), np.transpose(CORNERS).tolist(), strict=True)),
            },
        },
    ),
    "bdd": (
        "x.json",
        [
            {
                "name": "a.jpg",
                "labels": named(
                    "box2d", [[b] for b in named("x1 y1 x2 y2", CORNERS)], category=NAMES
                ),
            }
        ],
    ),
    "flat": ("x.json", named("bbox", [[b] for b in SIZED], label=NAMES, file=["a.jpg"] * 2)),
    "two cells": ("x.csv", table(["image_id", "boxes", "labels"], ["a", CORNERS, NAMES])),
    "dict cell": (
        "x.csv",
        table(
            ["file_name", "objects"], ["a.jpg", {"bbox": SIZED, "category": NAMES}], separator=";"
        ),
    ),
    "row per box": (
        "x.csv",
        table(
            ["image_id", "width", "height", "bbox", "pet_class"],
            *(["a", 64, 48, b, n] for b, n in zip(SIZED, NAMES, strict=True)),
        ),
    ),
    "a label for the image": ("x.jsonl", hugging_face(label="indoors")),
    "objects as text": (
        "x.jsonl",
        {"file_name": "a.jpg", "objects": str({"bbox": SIZED, "category": NAMES})},
    ),
    "names beside": (
        "x.jsonl",
        {"mask": "m.png", "photo": "a.jpg", "boxes": SIZED, "names": NAMES},
    ),
    "typed shapes": (
        "x.jsonl",
        {"image": "a.jpg", "all": named("x y w h", SIZED, type=["rect"] * 2, pet_class=NAMES)},
    ),
    "classes as objects": (
        "x.jsonl",
        hugging_face(category=[{"id": 7, "name": name} for name in NAMES]),
    ),
    "flattened": (
        "x.csv",
        table(["file_name", "objects.bbox", "objects.category"], ["a.jpg", SIZED, NAMES]),
    ),
    "joined classes": ("x.csv", table(["image", "boxes", "labels"], ["a", SIZED, "cat fût"])),
    "numpy's classes": (
        "x.csv",
        table(["image", "boxes", "labels"], ["a", SIZED, np.array(NAMES)]),
    ),
    "label studio's csv": (
        "x.csv",
        table(
            ["image", "label"],
            [
                "a.jpg",
                named(
                    "x y width height",
                    (np.array(SIZED) / [0.64, 0.48, 0.64, 0.48]).tolist(),
                    rectanglelabels=[[name] for name in NAMES],
                ),
            ],
        ),
    ),
    "the sizes of both": (
        "x.csv",
        table(
            ["image", "width", "height", "x", "y", "box_width", "box_height", "label"],
            *(["a", 64, 48, *b, n] for b, n in zip(SIZED, NAMES, strict=True)),
        ),
    ),
    "the box's size again": (
        "x.csv",
        table(
            ["image", "bbox", "width", "height", "label"],
            *(["a", b, *b[2:], n] for b, n in zip(SIZED, NAMES, strict=True)),
        ),
    ),
    "sized columns": (
        "x.csv",
        table(
            ["image", "x", "y", "width", "height", "label"],
            *(["a.jpg", *b, n] for b, n in zip(SIZED, NAMES, strict=True)),
        ),
    ),
}


@pytest.mark.parametrize("kind", WITH_CLASSES)
def test_boxes_and_classes(tmp_path, kind):
    dataset = dataset_of(tmp_path, *WITH_CLASSES[kind])
    assert (dataset.format, list(dataset.images.file)) == ("records", ["images/a.jpg"])
    assert corners_of(dataset) == CORNERS
    assert [dataset.class_names[label] for label in dataset.objects.label] == NAMES
    assert not errors_and_warnings(tmp_path)
    assert corners_of(read_dataset(tmp_path / WITH_CLASSES[kind][0])) == CORNERS


@pytest.mark.parametrize(
    ("cell", "nothing"),
    [
        (named("x y width height", SIZED), "[]"),
        (json.dumps(named("xmin ymin xmax ymax", CORNERS)), ""),
        ([tuple(box) for box in SIZED], "nan"),
        (np.array(CORNERS, float), "[]"),
        (repr(np.array(CORNERS, np.float32)), "[]"),
        ("2 4 22 24;40 28 62 46", "no_box"),
    ],
)
def test_a_cell_with_no_classes(tmp_path, cell, nothing):
    content = table(["image_name", "boxes"], ["b", nothing], ["a", cell])
    dataset = dataset_of(tmp_path, "x.csv", content, "ab")
    assert (corners_of(dataset), dataset.class_names) == (CORNERS, ("object",))
    assert dataset.images.damaged.tolist() == [False, False]


@pytest.mark.parametrize(
    ("name", "words"), [("xyxy", "x1, y1"), ("xywh", "x, y"), ("cxcywh", "cx, cy")]
)
def test_the_format_of_many_small_boxes_is_inferred_and_named(tmp_path, name, words):
    near = np.random.default_rng(0).integers(0, [52, 36], (300, 2))
    corners = np.hstack([near, near + 12])
    content = hugging_face(from_xyxy(corners, name).tolist(), category=[0] * 300)
    dataset = dataset_of(tmp_path, "x.jsonl", content)
    assert corners_of(dataset) == corners.tolist()
    (note,) = dataset.findings
    assert (note.severity, note.certainty) == ("note", "likely")
    assert f"boxes are {words}" in note.message


def test_one_bad_box_does_not_change_the_format(tmp_path):
    boxes = [[20 + n, 20, 8, 8] for n in range(20)] + [[50, 20, 24, 8]]
    dataset = dataset_of(tmp_path, "x.jsonl", hugging_face(boxes, category=[0] * 21))
    assert "cx, cy, w, h would fit too" in dataset.findings[0].message
    (finding,) = errors_and_warnings(tmp_path)
    assert finding.message.startswith("box [50, 20, 24, 8] reaches 10 px")
    assert finding.location.line == 1


def test_createml_with_corners_for_centers_is_a_warning(tmp_path):
    dataset = dataset_of(tmp_path, "x.json", [createml(SIZED, f"{s}.jpg") for s in "abcd"], "abcd")
    assert corners_of(dataset) == CORNERS * 4
    assert rules(errors_and_warnings(tmp_path)) == ["box-format"]


def test_a_file_per_image(tmp_path):
    for stem in ("test_1", "b"):
        write(tmp_path / f"labels/{stem}.json", json.dumps([createml(file="old.jpg")]))
        photo(tmp_path / f"images/{stem}.jpg")
    assert split_files(read_dataset(tmp_path)) == {"unsplit": ["images/test_1.jpg", "images/b.jpg"]}


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("classes.txt", "cat\ndog\nfût\n"),
        ("README.md", "---\n class_label:\n  names:\n   '0': cat\n   '1': dog\n   '2': fût\n---\n"),
    ],
)
def test_class_numbers_are_kept_and_named(tmp_path, file, content):
    dataset = dataset_of(tmp_path, "x.jsonl", hugging_face(category=[2, 0]))
    assert (dataset.category_ids, dataset.class_names) == ((0, 2), ("0", "2"))
    dataset = dataset_of(tmp_path, file, content)
    assert [dataset.class_names[label] for label in dataset.objects.label] == ["fût", "cat"]


@pytest.mark.parametrize(
    ("lines", "names", "is_noted"),
    [
        ("cat dog", ["dog", "cat"], False),
        ("background cat dog", ["dog", "cat"], False),
        ("cat dog hen", ["hen", "dog"], True),
    ],
)
def test_class_numbers_without_a_zero(tmp_path, lines, names, is_noted):
    dataset_of(tmp_path, "x.jsonl", hugging_face(category=[2, 1]))
    dataset = dataset_of(tmp_path, "classes.txt", "\n".join(lines.split()))
    assert [dataset.class_names[label] for label in dataset.objects.label] == names
    assert any("count from 1, it is 'cat'" in f.message for f in dataset.findings) == is_noted


@pytest.mark.parametrize(
    ("line", "message", "objects"),
    [
        (hugging_face(file="b.jpg")[:-9], "is not valid JSON", 2),
        (hugging_face(file="b.jpg", category=["cat"]), "1 value of 'category' for 2 objects", 2),
        (hugging_face([SIZED[0], [1, 2, 3]], "b.jpg"), "a box has 3 values", 3),
        (hugging_face(file="b.jpg", category=["cat", None]), "has no class", 3),
        (hugging_face(file=None), "names no image", 2),
        ('{"file_name": "b.jpg"}', "has no 'objects'", 2),
    ],
)
def test_a_broken_record_is_reported_with_its_line(tmp_path, line, message, objects):
    dataset = dataset_of(tmp_path, "x.jsonl", f"{line}\n{hugging_face()}\n", "ab")
    (finding,) = errors_and_warnings(tmp_path)
    assert (finding.rule, finding.location.line) == ("annotation-syntax", 1)
    assert message in finding.message
    assert len(dataset.objects) == objects


def test_a_broken_split_is_reported_and_an_unlabeled_test_split_is_not(tmp_path):
    contents = {
        "train": json.dumps([createml()]),
        "valid": '[{"image',
        "test": '[{"image": "a.jpg"}]',
    }
    for split, content in contents.items():
        photo(tmp_path / split / "a.jpg")
        write(tmp_path / split / "x.json", content)
    assert split_files(read_dataset(tmp_path)) == {"train": ["train/a.jpg"]}
    (finding,) = errors_and_warnings(tmp_path)
    assert finding.location.file.endswith("valid/x.json")


def test_a_record_that_is_longer_than_what_is_sniffed(tmp_path):
    content = [{"file_name": "a.jpg", "boxes": SIZED * 4000, "labels": NAMES * 4000}]
    assert len(dataset_of(tmp_path, "x.json", content).objects) == 8000


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("x.json", [{"image_id": 1, "category_id": 1, "bbox": SIZED[0]}]),
        ("x.json", [{"image_id": "a", "file_name": "a.jpg", "bbox": SIZED[0], "score": 1}]),
        ("x.jsonl", {"file_name": "a.jpg", "boxes": SIZED, "scores": [0.9, 0.8]}),
        ("x.jsonl", {"file_name": "a.jpg", "text": "a box", "crop": SIZED[0]}),
        ("objects.csv", "image,object,class,score,x1,y1,x2,y2,area\na.jpg,1,cat,0.9,1,2,3,4,4\n"),
        ("review.csv", "image,suspicion,kind,x1,y1,x2,y2\na.jpg,0.9,missing,1,2,3,4\n"),
        ("x.csv", "image_id,PredictionString\na,1.0 0 0 50 50\n"),
    ],
)
def test_predictions_and_other_files_are_not_labels(tmp_path, file, content):
    with pytest.raises(DetsanError):
        dataset_of(tmp_path, file, content)
    with pytest.raises(DetsanError):
        read_dataset(tmp_path, "records")


@pytest.fixture
def open_images(tmp_path):
    rows = f"a,x,/m/01,1,{SIDES[0]},0\na,x,/m/02,1,{SIDES[1]},1\n"
    write(tmp_path / "class-descriptions-boxable.csv", "/m/00,500\n/m/01,cat\n/m/02,fût\n")
    write(tmp_path / "train-annotations-bbox.csv", OPEN_IMAGES + rows)
    photo(tmp_path / "train/a.jpg")
    return tmp_path


def test_open_images(open_images):
    dataset = read_dataset(open_images)
    assert (corners_of(dataset), list(dataset.class_names)) == (CORNERS, NAMES)
    assert dataset.objects.crowd.tolist() == [False, True]
    assert not inspect(dataset).findings()


@pytest.mark.parametrize(("absent", "rule"), [(1, "image-missing"), (3, "annotation-unread")])
def test_a_part_of_open_images(open_images, absent, rule):
    with (open_images / "train-annotations-bbox.csv").open("a") as file:
        file.writelines(f"{n}f,x,/m/01,1,0,0.5,0,0.5,0\n" for n in range(absent))
    assert rules(inspect(read_dataset(open_images)).findings()) == [rule]


@pytest.mark.parametrize("to", ["coco", "yolo"])
@pytest.mark.parametrize("kind", ["hugging face", "relative", "createml", "open images"])
def test_conversion(tmp_path, kind, to):
    rows = f"a,x,cat,1,{SIDES[0]},0\na,x,fût,1,{SIDES[1]},0\n"
    dataset_of(tmp_path / "in", *WITH_CLASSES.get(kind, ("x.csv", OPEN_IMAGES + rows)))
    assert not detsan.fix(tmp_path / "in", out=tmp_path / "out", to=to).errors
    written = read_dataset(tmp_path / "out")
    assert (written.format, list(written.class_names)) == (to, NAMES)
    np.testing.assert_allclose(corners_of(written), CORNERS, atol=0.01)


def test_a_sample_submission_is_not_read_and_an_unknown_column_is_named(tmp_path):
    write(tmp_path / "sample_submission.csv", table(["image_id", "bbox"], ["a", [0, 0, 9, 9]]))
    content = table(["image_id", "bbox", "animal"], *(["a", box, "cat"] for box in SIZED))
    dataset = dataset_of(tmp_path, "train.csv", content)
    assert corners_of(dataset) == CORNERS
    assert "animal is not read as the class" in dataset.findings[0].message


@pytest.mark.parametrize("unit", [1, [64, 48, 64, 48]])
@pytest.mark.parametrize("name", ["xyxy", "xywh", "cxcywh"])
def test_the_sizes_of_large_objects_are_not_read_as_corners(tmp_path, name, unit):
    corners = np.random.default_rng(0).integers([1, 1, 54, 40], [10, 8, 63, 47], (20, 4))
    content = hugging_face((from_xyxy(corners, name) / unit).tolist(), category=[0] * 20)
    assert corners_of(dataset_of(tmp_path, "x.jsonl", content)) == corners.tolist()


def test_every_list_of_records_is_read_and_its_key_is_its_split(tmp_path):
    content = {"test": [{"image": "c.jpg"}], "train": [createml()], "val": [createml(file="b.jpg")]}
    content = json.dumps(content).replace("annotations", "objects")
    dataset = dataset_of(tmp_path, "x.json", content, "ab")
    assert split_files(dataset) == {"train": ["images/a.jpg"], "val": ["images/b.jpg"]}


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (
            [hugging_face(split="train"), hugging_face(file="b.jpg", split="holdout")],
            "the split 'holdout' is not known",
        ),
        ([hugging_face(more=named("x y w h", SIZED))], "the boxes in 'more' are not read"),
        ([hugging_face().replace("category", "pet")], "pet is not read as the class"),
    ],
)
def test_what_is_left_out_is_a_warning(tmp_path, lines, message):
    dataset_of(tmp_path, "x.jsonl", "\n".join(lines), "ab")
    (finding,) = (f for f in errors_and_warnings(tmp_path) if f.rule == "annotation-unread")
    assert message in finding.message


def test_an_empty_list_inside_an_object_is_background(tmp_path):
    found = named("bbox", [[box] for box in SIZED], label=NAMES)
    content = [{"image": f"{s}.jpg", "truth": {"found": found * (s == "a")}} for s in "ab"]
    dataset = dataset_of(tmp_path, "x.json", content, "ab")
    assert (corners_of(dataset), errors_and_warnings(tmp_path)) == (CORNERS, [])


def test_a_label_that_repeats_the_boxes_is_no_class(tmp_path):
    content = table(["id", "boxes", "label"], ["a", SIZED, "spot 1 2 4 22 24 spot 1 40 28 62 46"])
    assert dataset_of(tmp_path, "x.csv", content).class_names == ("object",)


def test_a_competitions_table_of_corners(tmp_path):
    header = "image_id,class_name,x_min,y_min,x_max,y_max\n"
    write(tmp_path / "SampleSubmission.csv", header + "c1,cat,0,0,9,9\n")
    content = header + "a,cat,2,4,22,24\nb,No finding,,,,\nd,NEG,0,0,0,0\n"
    dataset = dataset_of(tmp_path, "train.csv", content, "abd")
    assert (corners_of(dataset), len(dataset.images)) == (CORNERS[:1], 3)
    assert not errors_and_warnings(tmp_path)


def test_a_tiles_bounds_are_no_object(tmp_path):
    lines = hugging_face([], "b.jpg", [], bounds=[0, 0, 9, 9]), hugging_face(bounds=[9, 0, 18, 9])
    assert corners_of(dataset_of(tmp_path, "x.jsonl", "\n".join(lines), "ab")) == CORNERS
