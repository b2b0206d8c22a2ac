import numpy as np
import pytest
from dataset_files import (
    HEIGHT,
    ROW,
    WIDTH,
    id_map,
    photo,
    rules,
    save,
    voc_object,
    write,
    write_masks,
    write_voc,
    write_yolo,
)

from detsan.datasets import read_dataset
from detsan.datasets.check import filter_for_training


@pytest.mark.parametrize(
    ("corrupt", "rule"),
    [
        (lambda image: image.unlink(), "image-missing"),
        (lambda image: write(image, b""), "image-unreadable"),
        (lambda image: write(image, image.read_bytes()[:-500]), "image-unreadable"),
        (lambda image: photo(image, 16, 12), "image-size-mismatch"),
        (lambda image: (image.parents[1] / "Annotations/b.xml").unlink(), "annotation-missing"),
    ],
)
def test_an_invalid_image_is_named_once_and_left_out(tmp_path, corrupt, rule):
    for stem in "ab":
        write_voc(tmp_path, stem, voc_object())
    corrupt(tmp_path / "JPEGImages/b.jpg")
    subset = filter_for_training(read_dataset(tmp_path))
    assert [(f.rule, f.samples[0].file) for f in subset.faults] == [(rule, "JPEGImages/b.jpg")]
    assert subset.usable_images.tolist() == [True, False]
    assert subset.usable_objects.sum() == 1


def test_near_misses_are_valid(tmp_path):
    write_voc(tmp_path, "background")
    write_voc(tmp_path, "unsized", voc_object(), width=0, height=0)
    write_voc(tmp_path, "padded", voc_object())
    padded = photo(tmp_path / "JPEGImages/padded.jpg", orientation=1)
    write(padded, padded.read_bytes() + b"\0")
    subset = filter_for_training(read_dataset(tmp_path))
    assert not subset.findings
    assert subset.usable_images.all()
    assert subset.image_size_hw.tolist() == [[HEIGHT, WIDTH]] * 3


def test_a_photo_with_exif_orientation_is_reported_and_kept(tmp_path):
    write_yolo(tmp_path, {"train/a": ROW})
    photo(tmp_path / "images/train/a.jpg", orientation=6)
    subset = filter_for_training(read_dataset(tmp_path))
    assert rules(subset.faults) == ["image-orientation"]
    assert subset.usable_objects.all()
    assert subset.boxes_xyxy.tolist() == [[18, 24, 30, 40]]


def test_no_yolo_label_file_means_background_unless_a_whole_split_has_none(tmp_path):
    labels = {"train/a": ROW, "train/b": None, "val/c": None, "test/d": None}
    write_yolo(tmp_path, labels, "train: images/train\nval: images/val\ntest: images/test\nnc: 1")
    subset = filter_for_training(read_dataset(tmp_path))
    assert [finding.samples[0].file for finding in subset.faults] == ["images/val/c.jpg"]
    assert subset.usable_images.tolist() == [True, True, False, False]


def test_a_mask_of_another_size(tmp_path):
    write_masks(tmp_path, a=id_map((1, 0, 0))[::2, ::2], b=id_map((1, 0, 0)))
    subset = filter_for_training(read_dataset(tmp_path), masks=False)
    assert rules(subset.findings) == ["mask-size-mismatch"]
    assert subset.usable_images.tolist() == [False, True]


def test_pixels_that_are_not_finite(tmp_path):
    for stem, value in {"a": np.nan, "b": 1000}.items():
        save(tmp_path / f"images/{stem}.tif", id_map((value, 0, 0), dtype=np.float32))
        save(tmp_path / f"masks/{stem}.png", id_map((1, 0, 0)))
    subset = filter_for_training(read_dataset(tmp_path))
    assert rules(subset.findings) == ["image-range"]
    assert subset.usable_images.tolist() == [False, True]
