import shutil

import numpy as np
import pytest
from dataset_files import ROW, errors_and_warnings, rules, save, write_yolo
from PIL import ExifTags, Image, ImageDraw, ImageOps

from detsan.datasets import read_dataset
from detsan.datasets.check import filter_for_training

SPLITS = "train: images/train\nval: images/val\nnc: 1\n"
SIDEWAYS = Image.Exif()
SIDEWAYS[ExifTags.Base.Orientation] = 6


def scene(x=100):
    """A fixed backdrop, with one small object at `x`."""
    patches = np.random.default_rng(0).integers(0, 160, (6, 8, 3), np.uint8)
    picture = Image.fromarray(patches).resize((320, 240))
    ImageDraw.Draw(picture).rectangle((x, 100, x + 10, 110), fill="white")
    return picture


@pytest.fixture
def files(tmp_path):
    """The paths of a training image and a validation image, in a dataset with one other image."""
    write_yolo(tmp_path, dict.fromkeys(["train/a", "train/other", "val/b"], ROW), SPLITS)
    return save(tmp_path / "images/train/a.jpg", scene(), quality=92), tmp_path / "images/val/b.jpg"


@pytest.mark.parametrize("depth", ["decode", "headers"])
def test_a_copy_names_both_files(tmp_path, files, depth):
    shutil.copyfile(*files)
    (finding,) = errors_and_warnings(tmp_path, depth)
    assert (finding.rule, finding.certainty) == ("split-leak", "proven")
    assert [s.file for s in finding.samples] == ["images/val/b.jpg", "images/train/a.jpg"]
    assert not errors_and_warnings(tmp_path, "none")


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (lambda picture: picture, {"quality": 40}),
        (lambda picture: picture, {"format": "PNG"}),
        (lambda picture: picture.resize((160, 120)), {}),
        (lambda picture: picture.resize((416, 416)), {}),
        (lambda picture: picture.transpose(Image.Transpose.ROTATE_90), {"exif": SIDEWAYS}),
        (ImageOps.mirror, {}),
    ],
    ids=["coarser", "png", "halved", "stretched", "sideways", "mirrored"],
)
def test_a_re_encoded_copy_is_a_leak(tmp_path, files, change, options):
    save(files[1], change(scene()), **options)
    subset = filter_for_training(read_dataset(tmp_path))
    assert [f.certainty for f in subset.findings if f.rule == "split-leak"] == ["likely"]
    assert subset.usable_images.all()


@pytest.mark.parametrize("size", [(320, 240), (240, 180)])
@pytest.mark.parametrize("view", [Image.Image.copy, ImageOps.mirror])
def test_the_next_frame_is_another_picture(tmp_path, files, size, view):
    save(files[1], view(scene(x=104)).resize(size), quality=92)
    assert not errors_and_warnings(tmp_path)


@pytest.mark.parametrize("depth", ["decode", "headers"])
def test_blank_images_and_copies_within_a_split_are_not_leaks(tmp_path, files, depth):
    for file in files:
        save(file, Image.new("RGB", (64, 48), "gray"))
    shutil.copyfile(tmp_path / "images/train/other.jpg", tmp_path / "images/train/again.jpg")
    assert rules(errors_and_warnings(tmp_path, depth)) == ["image-duplicate"]


def test_a_copy_of_a_nearly_blank_image(tmp_path, files):
    night = Image.new("L", (1024, 1024))
    ImageDraw.Draw(night).rectangle((500, 500, 504, 504), fill=120)
    shutil.copyfile(save(files[0], night), files[1])
    assert rules(errors_and_warnings(tmp_path)) == ["split-leak"]


def test_one_folder_for_two_splits_is_one_finding(tmp_path):
    labels = dict.fromkeys(["train/a", "train/b"], ROW)
    write_yolo(tmp_path, labels, "train: images/train\nval: images/train\nnc: 1")
    assert rules(errors_and_warnings(tmp_path, "none")) == ["split-leak"]
    assert not filter_for_training(read_dataset(tmp_path)).findings


def test_val_may_be_reused_as_test(tmp_path):
    write_yolo(tmp_path, dict.fromkeys(["train/a", "val/a"], ROW), f"{SPLITS}test: images/val")
    assert not errors_and_warnings(tmp_path)
