import numpy as np
import pytest
from dataset_files import ROW, write_yolo

from detsan.datasets import read_dataset, split_for_training
from detsan.datasets.splits import split_named
from detsan.errors import DetsanError


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("instances_val2017", "val"),
        ("Validation", "val"),
        ("TrainImages", "train"),
        ("trainval", "trainval"),
        ("latest", None),
        ("valves", None),
    ],
)
def test_split_names(name, split):
    assert split_named([name]) == split


def test_own_splits_are_kept(tmp_path):
    write_yolo(tmp_path, dict.fromkeys(["test/a", "train/b", "train/c", "val/d"], ROW), None)
    split = split_for_training(read_dataset(tmp_path), np.array([True, True, False, True]))
    assert (split.train.tolist(), split.validation.tolist(), split.note) == ([1], [3], "")


@pytest.mark.parametrize("val", ["", "val: images/train"])
def test_a_seeded_20_percent_is_held_out(tmp_path, val):
    labels = {f"train/{n:02}": ROW if n < 5 else "" for n in range(20)}
    write_yolo(tmp_path, labels, f"train: images/train\nnc: 1\n{val}")
    dataset = read_dataset(tmp_path)
    split, again, other = (split_for_training(dataset, seed=seed) for seed in (3, 3, 4))
    assert sorted([*split.train, *split.validation]) == list(range(20))
    assert np.count_nonzero(split.validation < 5) == 1
    assert split.validation.tolist() == again.validation.tolist() != other.validation.tolist()
    assert "4 of 20 images are held out with seed 3" in split.note


def test_one_image_cannot_be_split(tmp_path):
    write_yolo(tmp_path, {"train/a": ROW})
    with pytest.raises(DetsanError, match="1 usable image"):
        split_for_training(read_dataset(tmp_path))
