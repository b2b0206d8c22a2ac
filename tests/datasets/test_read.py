import random
import subprocess
import sys
from contextlib import suppress

import pytest
from dataset_files import (
    ROW,
    annotation,
    id_map,
    photo,
    real_data,
    voc_object,
    write,
    write_coco,
    write_masks,
    write_voc,
    write_yolo,
)

from detsan.datasets import load_image, load_masks, read_dataset
from detsan.datasets.check import filter_for_training
from detsan.datasets.text import match_class_names
from detsan.errors import DetsanError

WRITERS = {
    "coco": lambda root: write_coco(
        root, [annotation(), annotation(segmentation={"size": [48, 64], "counts": "0PP3"})]
    ),
    "yolo": lambda root: write_yolo(root, {"train/a": f"{ROW}\n1 0.1 0.1 0.4 0.1 0.4 0.5"}),
    "voc": lambda root: write_voc(root, "a", voc_object()),
    "masks": lambda root: write_masks(root, a=id_map((1, 3, 3))),
}


@pytest.mark.parametrize("format", WRITERS)
def test_formats_are_detected_in_nested_folders(tmp_path, format):
    WRITERS[format](tmp_path / "export" / "v2")
    assert read_dataset(tmp_path).format == format


def test_two_formats_need_a_choice(tmp_path):
    WRITERS["coco"](tmp_path)
    WRITERS["voc"](tmp_path)
    with pytest.raises(DetsanError, match=r"--format coco\|voc"):
        read_dataset(tmp_path)
    assert read_dataset(tmp_path, format="voc").format == "voc"


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("gone", {}, "there is no file or folder"),
        (".", {}, "is not a dataset that detsan reads: it has 1 image"),
        (".", {"format": "voc"}, "found no images with Pascal VOC XML"),
        (".", {"format": "cooc"}, "Did you mean coco"),
        ("a.jpg", {}, "Give the dataset's folder"),
        ("data.zip", {}, "Unpack it"),
        ("other.yaml", {}, "does not describe a dataset"),
    ],
)
def test_bad_input_gets_one_message(tmp_path, path, options, message):
    photo(tmp_path / "a.jpg")
    write(tmp_path / "data.zip", "PK")
    write(tmp_path / "other.yaml", "epochs: 3")
    with pytest.raises(DetsanError, match=message):
        read_dataset(tmp_path / path, **options)


@pytest.mark.parametrize("format", WRITERS)
def test_what_is_kept_from_a_corrupt_file_can_be_loaded(tmp_path, format):
    WRITERS[format](tmp_path)
    files = {f: f.read_bytes() for f in sorted(tmp_path.rglob("*.*")) if f.suffix != ".jpg"}
    words = [
        b"",
        b"-",
        b"0",
        b"9" * 30,
        b"1e99",
        b"NaN",
        b"null",
        b"[]",
        b'"',
        b"\0",
        b"\xff",
        b"\n",
    ]
    rng, loaded = random.Random(0), 0
    for _ in range(150):
        file = rng.choice(list(files))
        start = rng.randrange(len(files[file]))
        write(
            file, files[file][:start] + rng.choice(words) + files[file][start + rng.randrange(3) :]
        )
        dataset = None
        with suppress(DetsanError):
            dataset = read_dataset(tmp_path)
        if dataset and (subset := filter_for_training(dataset)).usable_images[0]:
            rows = subset.usable_objects.nonzero()[0]
            boxes = subset.boxes_xyxy[rows]
            assert (boxes[:, 2:] > boxes[:, :2]).all()
            loaded += len(load_masks(dataset, rows, load_image(dataset, 0).shape[:2]))
        write(file, files[file])
    assert loaded


def test_reading_and_filtering_never_import_torch():
    code = "import sys, detsan.datasets.check; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("name", "images", "objects"),
    [
        ("coco_dataset/coco", 2, 3),
        ("coco_dataset/coco_roboflow", 2, 3),
        ("coco_dataset/mmdet_coco", 2, 3),
        ("roboflow_dataset/coco", 3, 4),
        ("roboflow_dataset/voc", 3, 4),
        ("roboflow_dataset/yolo", 3, 4),
        ("voc_dataset/voc_dataset1", 2, 2),
        ("yolo_dataset/annotations", 1, 2),
        ("yolo_dataset/labels", 2, 4),
        ("yolo_dataset/strict", 1, 2),
    ],
)
def test_other_tools_layouts(name, images, objects):
    dataset = read_dataset(real_data(f"format_samples/{name}"))
    assert (len(dataset.images), len(dataset.objects)) == (images, objects)
    assert all(dataset.image_path(image).is_file() for image in range(images))


def test_class_names_match_exactly_before_loosely():
    known = ["Red_Cell", "red cell", "K", "K"]
    assert match_class_names(["Red_Cell", "RED CELL", "platelet"], known) == [0, 1, None]
    assert match_class_names(known, known) == [0, 1, 2, 3]


def test_two_classes_never_match_one_name():
    assert match_class_names(["a", "A", "B"], ["a", "b"]) == [0, None, 1]
    assert match_class_names(["1-2", "1 2"], ["12"]) == [0, None]
