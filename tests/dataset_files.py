"""Writes small datasets to disk, for the tests of `datasets` and `lint`."""

import json
import os
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from detsan.datasets import read_dataset
from detsan.datasets.check import inspect

WIDTH, HEIGHT = 64, 48
SQUARE = [10, 10, 30, 10, 30, 30, 10, 30]
ROW = "0 0.5 0.5 0.25 0.25"


def real_data(name):
    path = Path(__file__).parents[2] / "shared" / "data" / name
    if not path.is_dir():
        pytest.skip(f"../shared/data/{name} is not there")
    return path


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(path, **options)
    return path


def photo(path, width=WIDTH, height=HEIGHT, orientation=None):
    exif = Image.Exif()
    if orientation:
        exif[ExifTags.Base.Orientation] = orientation
    seed = zlib.crc32(os.fsencode(Path(*path.parts[-2:])))  # so that no two splits share a picture
    noise = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return save(path, noise, exif=exif)


def id_map(*squares, dtype=np.uint8):
    """Each square is a value, and the x and y of its corner. All are 8 pixels wide."""
    ids = np.zeros((HEIGHT, WIDTH), dtype)
    for value, x, y in squares:
        ids[y : y + 8, x : x + 8] = value
    return ids


def annotation(**fields):
    valid = {"image_id": 1, "category_id": 1, "bbox": [10, 10, 20, 20], "segmentation": [SQUARE]}
    return {key: value for key, value in (valid | fields).items() if value is not ...}


def coco_document(annotations, files=("a.jpg",), categories=None):
    return {
        "images": [
            {"id": n, "file_name": file, "width": WIDTH, "height": HEIGHT}
            for n, file in enumerate(files, 1)
        ],
        "annotations": [{"id": n} | entry for n, entry in enumerate(annotations, 1)],
        "categories": [{"id": n, "name": c} for n, c in (categories or {1: "cat"}).items()],
    }


def write_coco(root, annotations, split="train", files=("a.jpg",), **options):
    for file in files:
        photo(root / split / file)
    document = json.dumps(coco_document(annotations, files, **options), ensure_ascii=False)
    return write(root / "annotations" / f"instances_{split}.json", document)


def write_yolo(root, labels, config="train: images/train\nnames: [cat, dog]\n"):
    """`labels` maps a stem such as "train/a" to its rows, or to None for no label file."""
    for stem, rows in labels.items():
        photo(root / "images" / f"{stem}.jpg")
        if rows is not None:
            write(root / "labels" / f"{stem}.txt", rows)
    if config:
        write(root / "data.yaml", config)


def voc_object(box=(10, 10, 30, 30), name="cat", extra=""):
    tags = zip(("xmin", "ymin", "xmax", "ymax"), box, strict=False)
    corners = "".join(f"<{tag}>{value}</{tag}>" for tag, value in tags)
    return f"<object><name>{name}</name>{extra}<bndbox>{corners}</bndbox></object>"


def voc_text(*objects, file="a.jpg", width=WIDTH, height=HEIGHT):
    """The objects are on lines 2, 3 and so on."""
    size = f"<size><width>{width}</width><height>{height}</height></size>"
    return "\n".join([f"<annotation><filename>{file}</filename>{size}", *objects, "</annotation>"])


def write_voc(root, stem, *objects, **options):
    photo(root / "JPEGImages" / f"{stem}.jpg")
    content = voc_text(*objects, file=f"{stem}.jpg", **options)
    return write(root / "Annotations" / f"{stem}.xml", content)


def write_masks(root, **masks):
    for stem, mask in masks.items():
        photo(root / "images" / f"{stem}.jpg")
        save(root / "masks" / f"{stem}.png", mask)


def split_files(dataset):
    files = dataset.images.file
    return {name: [files[row] for row in rows] for name, rows in dataset.splits.items()}


def errors_and_warnings(path, images="decode"):
    """The errors and warnings of a whole check."""
    findings = inspect(read_dataset(path), images).findings()
    return [finding for finding in findings if finding.severity != "note"]


def rules(findings):
    return [finding.rule for finding in findings]
