"""Valid files round-trip, and no file raises anything but DetsanError."""

import json
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from xml.sax.saxutils import escape

import numpy as np
import pytest
from dataset_files import ROW, annotation, coco_document, voc_object, voc_text, write
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from pycocotools import mask as coco_mask

from detsan.datasets import read_dataset
from detsan.datasets.check import inspect
from detsan.datasets.check.segmentations import Polygons
from detsan.datasets.formats.masks.id_maps import Regions
from detsan.datasets.segmentation import Rle, extents_of
from detsan.detection.targets.masks import extents_from_projections
from detsan.errors import DetsanError

seeded = settings(max_examples=60, derandomize=True, database=None, deadline=None)

finite = st.floats(allow_nan=False, allow_infinity=False)
boxes = st.lists(st.lists(finite, min_size=4, max_size=4), min_size=1, max_size=4)
names = st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1, max_size=6)
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
endings = st.sampled_from(["\n", "\r\n", "\r"])
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=7)
        | st.dictionaries(st.sampled_from(["size", "counts", "id"]), inner)
    ),
    max_leaves=8,
)

VALID = {
    "instances_train.json": json.dumps(coco_document([annotation(), annotation()])),
    "a.xml": voc_text(voc_object()),
    "labels/a.txt": f"{ROW}\n1 0.1 0.1 0.4 0.1 0.4 0.5",
    "data.yaml": "path: .\ntrain: train.txt\nnames: {0: cat, 1: dog}",
    "train.txt": "images/a.jpg",
}


@contextmanager
def folder_of(files):
    with TemporaryDirectory() as name:
        for file, content in files.items():
            write(Path(name, file), content)
        yield Path(name)


def check_or_refuse(file, content):
    """Put one file in a dataset of its format, and apply every rule."""
    others = ("labels/a.txt", "data.yaml", "train.txt")
    files = {name: VALID[name] for name in others} if file in others else {}
    with folder_of(files | {file: content}) as root, suppress(DetsanError):
        for finding in inspect(read_dataset(root)).findings():
            json.dumps(finding.to_dict(), allow_nan=False)


@seeded
@given(boxes, names, encodings, st.sampled_from([None, 1]))
def test_coco_round_trip(boxes, name, encoding, indent):
    records = [annotation(bbox=box, segmentation=[box * 2]) for box in boxes]
    document = coco_document(records, categories={1: name})
    content = json.dumps(document, indent=indent, ensure_ascii=False).encode(encoding)
    with folder_of({"x.json": content}) as root:
        dataset = read_dataset(root)
    assert (dataset.objects.boxes.tolist(), dataset.class_names) == (boxes, (name,))
    assert list(map(json.loads, dataset.objects.segmentation)) == [[box * 2] for box in boxes]


@seeded
@given(boxes, names, encodings, endings)
def test_yolo_round_trip(boxes, name, encoding, ending):
    rows = ending.join(" ".join(map(repr, [0, *box])) for box in boxes)
    with folder_of({"a.txt": rows.encode(encoding), "classes.txt": name.encode("utf-8")}) as root:
        dataset = read_dataset(root)
    assert (dataset.objects.boxes.tolist(), dataset.class_names) == (boxes, (name,))
    assert dataset.objects.line.tolist() == list(range(1, len(boxes) + 1))


@seeded
@given(boxes, names, encodings, endings)
def test_voc_round_trip(boxes, name, encoding, ending):
    content = voc_text(*(voc_object(box, escape(name)) for box in boxes)).replace("\n", ending)
    with folder_of({"a.xml": content.encode(encoding)}) as root:
        dataset = read_dataset(root)
    assert (dataset.objects.boxes.tolist(), dataset.class_names) == (boxes, (name,))


@seeded
@given(st.lists(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=40)), max_size=4))
def test_run_lengths_agree_with_pycocotools(masks):
    texts = [coco_mask.encode(np.asfortranarray(mask))["counts"].decode() for mask in masks]
    packed = [Rle(mask.shape, text) for mask, text in zip(masks, texts, strict=True)]
    for mask, rle in zip(masks, packed, strict=True):
        if mask.any():
            assert rle.runs().tolist() == next(Regions.of(mask).run_lengths()).tolist()
    listed = [Rle(rle.size, rle.runs().tolist()) for rle in packed]
    expected = [extents_from_projections(m.any(1)[None], m.any(0)[None])[0].tolist() for m in masks]
    assert extents_of(packed + listed).tolist() == expected * 2


@settings(seeded, max_examples=200)
@given(st.data())
def test_any_value_in_any_coco_field(data):
    document = coco_document([annotation(area=1, iscrowd=0), annotation()])
    record = data.draw(st.sampled_from([document, *(s[0] for s in document.values())]))
    record[data.draw(st.sampled_from(list(record)))] = data.draw(json_values)
    check_or_refuse("instances_train.json", json.dumps(document))


@pytest.mark.parametrize("file", VALID)
@seeded
@given(st.integers(0, 400), st.integers(0, 6), st.binary(max_size=6) | st.text().map(str.encode))
def test_any_bytes_in_any_file(file, start, length, patch):
    valid = VALID[file].encode()
    start %= len(valid)
    check_or_refuse(file, valid[:start] + patch + valid[start + length :])


@seeded
@given(st.lists(st.lists(st.lists(st.floats(), max_size=20), max_size=2), max_size=3))
def test_polygons_keep_every_number_exactly(shapes):
    numbers = [number for shape in shapes for polygon in shape for number in polygon]
    np.testing.assert_array_equal(Polygons.of(shapes).numbers, numbers)
