"""Finding targets by their keys and shapes. Adapters need no torch, so these use NumPy."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from detsan.detection.adapters import parse_batch, parse_sample
from detsan.detection.adapters.classes import stated_class_count

IMAGES = np.zeros((3, 3, 64, 64))
BOXES = [[[4, 6, 20, 30], [9, 9, 50, 40]], [], [[30, 2, 60, 18]]]
LABELS = [[1, 0], [], [2]]
boxes = [np.array(own, float).reshape(-1, 4) for own in BOXES]
labels = [np.array(own, int) for own in LABELS]
pairs = list(zip(boxes, labels, strict=True))


def stack(arrays, fill):
    padded = np.full((len(arrays), 4, *arrays[0].shape[1:]), fill, float)
    for slots, own in zip(padded, arrays, strict=True):
        slots[: len(own)] = own
    return padded


class_first = [np.column_stack([c, b]) for b, c in pairs]
class_last = [np.column_stack([b, c]) for b, c in pairs]
table = np.concatenate([np.insert(rows, 0, n, axis=1) for n, rows in enumerate(class_first)])
samples = [SimpleNamespace(gt_instances=SimpleNamespace(bboxes=b, labels=c)) for b, c in pairs]
LAYOUTS = {
    "dicts": (IMAGES, [{"boxes": b, "labels": c} for b, c in pairs]),
    "other keys": (list(IMAGES), [{"gt_bboxes": b, "cls": c[:, None]} for b, c in pairs]),
    "six columns": (["a.jpg", "b.jpg", "c.jpg"], IMAGES, table),
    "six columns, padded": (IMAGES, np.pad(table, ((0, 2), (0, 0)))),
    "tables": (IMAGES, class_last),
    "class first, 0": (IMAGES, stack(class_first, 0)),
    "class first, -1": (IMAGES, stack(class_first, -1)),
    "class last, 0": {"img": IMAGES, "annot": stack(class_last, 0)},
    "class last, -1": (IMAGES, stack(class_last, -1)),
    "class last, NaN": (IMAGES, stack(class_last, np.nan)),
    "padded pair": (IMAGES, stack(boxes, 0), stack(labels, 0)),
    "padded dict": (IMAGES, {"bbox": stack(boxes, -1), "cls": stack(labels, -1)}),
    "two lists": (IMAGES, boxes, labels),
    "labels first": (IMAGES, labels, boxes),
    "dict of lists": (({"images": IMAGES, "boxes": boxes, "labels": labels},), {}),
    "data samples": {"inputs": list(IMAGES), "data_samples": samples},
    "after another table": (IMAGES, np.ones((3, 6)), samples),
}


def read(data, **fields):
    found = parse_batch(data)
    return found and replace(found, **fields).on_host()


@pytest.mark.parametrize("data", LAYOUTS.values(), ids=LAYOUTS)
def test_every_layout_gives_the_same_objects(data):
    batch = read(data)
    assert len(batch.images) == len(IMAGES)
    assert [target["boxes"].tolist() for target in batch.targets] == BOXES
    assert [target["labels"].tolist() for target in batch.targets] == LABELS


@pytest.mark.parametrize(
    "data",
    [
        (IMAGES, np.arange(3)),
        (IMAGES, np.arange(18).reshape(3, 6) % 3),
        (IMAGES, np.eye(3, 6)),
        (IMAGES, np.full((3, 6), 0.3)),
        (IMAGES, np.full((3, 4, 5), 0.3)),
        (IMAGES, stack(class_first, 0)[:2]),
        (IMAGES, [np.pad(rows, ((0, 0), (0, 1)), constant_values=1) for rows in class_last]),
        (IMAGES, [{"boxes": b, "labels": c, "scores": c} for b, c in pairs]),
        (table,),
    ],
    ids=[
        "classes",
        "tokens",
        "attributes",
        "poses",
        "no column of classes",
        "not one per image",
        "weights last",
        "detections",
        "pixels of no image",
    ],
)
def test_what_is_not_taken_for_targets(data):
    assert read(data) is None


def test_earlier_batches_outvote_one_that_looks_like_boxes_by_chance():
    votes = Counter()
    for data in (table[::-1], table[::-1], table):
        assert read((IMAGES, data), votes=votes) is None


def test_earlier_batches_say_which_column_is_the_class():
    votes, lone = Counter(), np.array([[[0, 3, 9, 12, 7]]], float)
    read((IMAGES, stack(class_last, -1)), votes=votes)
    assert read((IMAGES[:1], lone), votes=votes).targets[0]["labels"].tolist() == [7]


@pytest.mark.parametrize(
    "sample",
    [
        (IMAGES[0], {"boxes": boxes[0], "labels": labels[0]}),
        (IMAGES[0], boxes[0], labels[0]),
        ("a.jpg", IMAGES[0], class_first[0]),
        {"image": IMAGES[0], "bboxes": boxes[0], "labels": labels[0]},
    ],
)
def test_a_sample_is_a_batch_of_one(sample):
    (target,) = parse_sample(sample).on_host().targets
    assert (target["boxes"].tolist(), target["labels"].tolist()) == (BOXES[0], LABELS[0])


def test_the_class_count_is_that_of_the_largest_head_and_not_the_backbones():
    counts = {"backbone": 1000, "rpn": 1, "head": 20}
    parts = [(name, SimpleNamespace(num_classes=count)) for name, count in counts.items()]
    assert stated_class_count(SimpleNamespace(named_modules=lambda: parts)) == 20
