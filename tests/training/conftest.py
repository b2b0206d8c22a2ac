import json
import os
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from PIL import Image

import detsan
from detsan.datasets import read_dataset
from detsan.datasets.check import filter_for_training
from detsan.training.data.selection import select
from detsan.training.options import Options
from detsan.training.presets import Choices, resolve
from detsan.training.splits import new_split

COLORS = {3: (255, 60, 60), 17: (60, 60, 255)}


def write_split(root, split, count, rng):
    """Images of two sizes, with a red and a blue block. The first image has none."""
    (root / split).mkdir(parents=True)
    images, annotations = [], []
    for number in range(count):
        height, width = (24, 32) if number % 2 else (32, 30)
        pixels = rng.integers(0, 40, (height, width, 3), np.uint8)
        for left, category in zip((1, 16), rng.permutation(list(COLORS)), strict=True):
            if number:
                x, y, w, h = (int(v) for v in rng.integers((left, 0, 8, 9), (left + 3, 9, 12, 15)))
                pixels[y : y + h, x : x + w] = COLORS[category]
                outline = [x, y, x + w, y, x + w, y + h, x, y + h]
                annotations.append(
                    {
                        "image_id": number + 1,
                        "category_id": int(category),
                        "bbox": [x, y, w, h],
                        "area": w * h,
                        "segmentation": [outline],
                        "iscrowd": 0,
                    }
                )
        Image.fromarray(pixels).save(root / split / f"{split}{number}.png")
        file = f"{split}{number}.png"
        images.append({"id": number + 1, "file_name": file, "height": height, "width": width})
    if split == "train":
        annotations.append(annotations[0] | {"bbox": [5, 5, 0, 4]})
    annotations.append(annotations[2] | {"iscrowd": 1, "bbox": [0, 0, 30, 32]})
    document = {
        "images": images,
        "categories": [{"id": 3, "name": "red"}, {"id": 17, "name": "blue"}],
        "annotations": [{"id": n + 1, **record} for n, record in enumerate(annotations)],
    }
    (root / split / "annotations.json").write_text(json.dumps(document))


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """Return `make(folder)`, which runs only once for all of xdist's workers."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    def shared(name, make):
        result = root / f"{name}.pickle"
        with FileLock(root / f"{name}.lock"):
            if not result.exists():
                result.write_bytes(pickle.dumps(make(Path(tempfile.mkdtemp("", name, root)))))
        return pickle.loads(result.read_bytes())

    return shared


@pytest.fixture(scope="session")
def blocks(once):
    """COCO data with gaps in its category ids, a crowd in each split and one zero-width box."""

    def write(root):
        rng = np.random.default_rng(0)
        write_split(root, "train", 10, rng)
        write_split(root, "val", 5, rng)
        return root

    return once("blocks", write)


@pytest.fixture(scope="session")
def selection(blocks):
    dataset = read_dataset(blocks)
    subset = filter_for_training(dataset)
    return select(dataset, subset, new_split(dataset, subset), masks=True)


@pytest.fixture(scope="session")
def settings(selection):
    return resolve(Choices.of(Options("mask-rcnn", "small", "resnet10t", "none")), selection)


@pytest.fixture(scope="session")
def run(blocks, once):
    """Just enough training to find some of the blocks."""
    options = {"backbone": "resnet10t", "backbone_weights": "none", "epochs": 7}
    return once("run", lambda out: detsan.train(blocks, model="mask-rcnn", out=out, **options))
