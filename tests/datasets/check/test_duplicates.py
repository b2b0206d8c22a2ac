import shutil

import numpy as np
import pytest
from dataset_files import ROW, errors_and_warnings, rules, save, write, write_yolo
from PIL import Image, ImageOps

from detsan.datasets import read_dataset, split_for_training
from detsan.datasets.check import filter_for_training

HASHES = [f"{n:032x}" for n in range(3)]


def scene(seed):
    patches = np.random.default_rng(seed).integers(0, 160, (6, 8, 3), np.uint8)
    return Image.fromarray(patches).resize((160, 120))


def add(root, stem, picture, rows=ROW, **options):
    write(root / f"labels/{stem}.txt", rows)
    return save(root / f"images/{stem}.jpg", picture, **{"quality": 92} | options)


@pytest.mark.parametrize(
    ("rows", "ending"),
    [
        ("0 0.501 0.5 0.25 0.25", ""),
        ("", "it has 0 objects, and the other has 1"),
        ("1 0.5 0.5 0.25 0.25", "they give 1 object different classes"),
        ("0 0.2 0.5 0.25 0.25", "they place 1 object differently"),
    ],
)
def test_a_copy_says_whether_the_labels_disagree(tmp_path, rows, ending):
    write_yolo(tmp_path, {"train/a": ROW, "train/b": rows, "train/c": ROW})
    shutil.copyfile(tmp_path / "images/train/a.jpg", tmp_path / "images/train/b.jpg")
    (finding,) = errors_and_warnings(tmp_path)
    assert (finding.rule, finding.certainty) == ("image-duplicate", "proven")
    assert [sample.file[-5:] for sample in finding.samples] == ["b.jpg", "a.jpg"]
    assert finding.message.partition("labels disagree: ")[2] == ending


def test_a_resized_copy_is_reported_and_augmented_ones_are_not(tmp_path):
    add(tmp_path, "train/a", scene(0))
    add(tmp_path, "train/a_small", scene(0).resize((120, 90)))
    add(tmp_path, "train/b", scene(1))
    add(tmp_path, "train/b_flipped", ImageOps.mirror(scene(1)))
    add(tmp_path, f"train/c_jpg.rf.{HASHES[0]}", scene(2))
    add(tmp_path, f"train/c_jpg.rf.{HASHES[1]}", scene(2), quality=80)
    (finding,) = errors_and_warnings(tmp_path)
    assert (
        finding.message == "images/train/a_small.jpg shows the same picture as images/train/a.jpg"
    )
    assert filter_for_training(read_dataset(tmp_path)).duplicate_groups.tolist() == [
        0,
        0,
        2,
        2,
        4,
        4,
    ]


def test_a_roboflow_sibling_in_val_is_a_leak(tmp_path):
    stems = [
        f"train/a_jpg.rf.{HASHES[0]}",
        f"val/a_jpg.rf.{HASHES[1]}",
        f"val/b_jpg.rf.{HASHES[2]}",
    ]
    write_yolo(tmp_path, dict.fromkeys(stems, ROW), None)
    findings = errors_and_warnings(tmp_path, "none")
    assert rules(findings) == ["split-leak"]
    assert [sample.index for sample in findings[0].samples] == [1, 0]


def test_twins_are_held_out_together(tmp_path):
    for n in range(10):
        add(tmp_path, f"train/{n}_jpg.rf.{HASHES[0]}", scene(n))
        add(tmp_path, f"train/{n}_jpg.rf.{HASHES[1]}", scene(n).rotate(180))
        add(tmp_path, f"train/{n}_twin", scene(n).rotate(180))
    dataset = read_dataset(tmp_path)
    groups = filter_for_training(dataset).duplicate_groups
    for seed in range(5):
        split = split_for_training(dataset, None, seed, groups)
        assert (len(split.train), len(split.validation)) == (24, 6)
        assert not set(split.train // 3) & set(split.validation // 3)
    # Runs that were started without groups resume with this split.
    assert split_for_training(dataset).validation.tolist() == [2, 4, 10, 11, 21, 26]


def test_copies_of_a_single_picture_can_still_be_trained_on(tmp_path):
    for stem in "abc":
        add(tmp_path, f"train/{stem}", scene(0))
    dataset = read_dataset(tmp_path)
    split = split_for_training(dataset, groups=filter_for_training(dataset).duplicate_groups)
    assert len(split.validation) == 1
    assert "all show one picture" in split.note
