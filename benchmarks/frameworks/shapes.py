"""A generated dataset of coloured rectangles, in the formats of YOLO and of COCO."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

SIDE_PX = 64
CLASSES = ("red", "green", "blue")
FAULTY_IMAGE = "train05.png"  # where a fault of one sample is planted
_SPLITS = {"train": 16, "valid": 8}
_OBJECTS = 3  # per image


def write_shapes(folder: Path) -> None:
    """Write coco/SPLIT, as Roboflow exports it, and detect/, segment/ and pose/ for YOLO."""
    rng = np.random.default_rng(0)
    for split, count in _SPLITS.items():
        scenes = {f"{split}{number:02}.png": _scene(rng) for number in range(count)}
        _write_coco(folder / "coco" / split, scenes)
        for task in ("detect", "segment", "pose"):
            _write_yolo(folder / task, split, task, scenes)


def _scene(rng):
    """An image, and a row of label, x, y, w, h for each object. Each has its own quadrant."""
    pixels = rng.normal((110, 90, 60), 12, (SIDE_PX, SIDE_PX, 3))
    objects, half = [], SIDE_PX // 2
    for quadrant in rng.permutation(4)[:_OBJECTS]:
        label, size = rng.integers(len(CLASSES)), rng.integers(14, 24, 2)
        x, y = half * np.array(divmod(quadrant, 2)) + rng.integers(2, half - size - 1)
        pixels[y : y + size[1], x : x + size[0], label] += 110
        objects.append([int(value) for value in (label, x, y, *size)])
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), objects


def _write_coco(folder, scenes):
    folder.mkdir(parents=True)
    images, annotations = [], []
    for image_id, (name, (image, objects)) in enumerate(scenes.items(), 1):
        image.save(folder / name)
        images.append({"id": image_id, "file_name": name, "width": SIDE_PX, "height": SIDE_PX})
        for label, x, y, w, h in objects:
            ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": label}
            annotations.append(ids | {"bbox": [x, y, w, h], "area": w * h, "iscrowd": 0})
    categories = [{"id": label, "name": name} for label, name in enumerate(CLASSES)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "_annotations.coco.json").write_text(json.dumps(document))


def _write_yolo(folder, split, task, scenes):
    for kind in ("images", "labels"):
        (folder / kind / split).mkdir(parents=True)
    for name, (image, objects) in scenes.items():
        image.save(folder / "images" / split / name)
        rows = (_yolo_row(task, label, *np.divide(box, SIDE_PX)) for label, *box in objects)
        (folder / "labels" / split / name).with_suffix(".txt").write_text("\n".join(rows))
    settings = {"train": "images/train", "val": "images/valid", "names": CLASSES}
    if task == "pose":
        settings |= {"kpt_shape": [2, 3], "flip_idx": [1, 0]}
    (folder / "data.yaml").write_text(json.dumps(settings))


def _yolo_row(task, label, x, y, w, h):
    box = [x + w / 2, y + h / 2, w, h]
    values = {
        "detect": box,
        "segment": [x, y, x + w, y, x + w, y + h, x, y + h],
        "pose": [*box, x + w / 4, y + h / 2, 2, x + 3 * w / 4, y + h / 2, 2],
    }
    return " ".join(map(str, [label, *values[task]]))
