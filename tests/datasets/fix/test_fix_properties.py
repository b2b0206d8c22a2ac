"""Generated datasets. The `repaired` fixture asserts that a second repair changes nothing."""

import json
import math

import numpy as np
from dataset_files import HEIGHT, WIDTH, annotation, voc_object, write_coco, write_voc, write_yolo
from hypothesis import given, settings
from hypothesis import strategies as st

from detsan.datasets import read_dataset
from detsan.datasets.formats.coco.file_editor import JsonText
from detsan.datasets.formats.editing.edits import Fix
from detsan.datasets.formats.editing.working_copy import WorkingCopy
from detsan.findings import Location

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=30)

FORMATS = st.sampled_from(["coco", "yolo", "voc"])
ANCHOR = (4, 4, 24, 20)  # in an image of its own, so that some dataset is always left
SIDES = st.integers(3, 20)
VALID = st.builds(lambda x, y, w, h: (x, y, x + w, y + h), SIDES, SIDES, SIDES, SIDES)
NUMBERS = st.integers(-30, 90) | st.floats(-30, 90) | st.sampled_from([math.nan, 0, WIDTH, 1e30])
WILD = VALID | st.just(ANCHOR) | st.tuples(NUMBERS, NUMBERS, NUMBERS, NUMBERS)
VALUES = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False) | st.text('[]{},:"\\é a', max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text("ab"), inner, max_size=2),
    max_leaves=4,
)


def write_boxes(root, format, images):
    """Each image is a list of xyxy boxes in pixels."""
    images = [[ANCHOR], *images]
    if format == "voc":
        for number, boxes in enumerate(images):
            write_voc(root, f"i{number}", *map(voc_object, boxes))
    elif format == "yolo":
        write_yolo(root, {f"train/i{n}": "".join(map(yolo_row, b)) for n, b in enumerate(images)})
    else:
        entries = [
            annotation(image_id=n, bbox=[x, y, r - x, b - y], segmentation=[], area=9, iscrowd=0)
            for n, boxes in enumerate(images, 1)
            for x, y, r, b in boxes
        ]
        write_coco(root, entries, files=[f"i{number}.jpg" for number in range(len(images))])
    return root


def yolo_row(box):
    x, y, right, bottom = np.divide(box, [WIDTH, HEIGHT] * 2)
    return f"0 {(x + right) / 2} {(y + bottom) / 2} {right - x} {bottom - y}\n"


@seeded
@given(FORMATS, st.lists(st.lists(VALID, max_size=3, unique=True), max_size=2), st.booleans())
def test_valid_data_is_copied_byte_for_byte(tmp_path_factory, repaired, format, images, unsafe):
    source = write_boxes(tmp_path_factory.mktemp("valid"), format, images)
    copy = repaired(source, unsafe_fixes=unsafe)
    assert (copy.touched, copy.actions) == ([], [])


@settings(seeded, max_examples=80)
@given(FORMATS, st.lists(st.lists(WILD, max_size=4), max_size=3), st.booleans())
def test_any_boxes_end_valid_or_need_an_unsafe_fix(
    tmp_path_factory, repaired, format, images, unsafe
):
    source = write_boxes(tmp_path_factory.mktemp("wild"), format, images)
    copy = repaired(source, unsafe_fixes=unsafe)
    assert set(copy.left) <= set(copy.repair.guessable)
    dataset = read_dataset(copy.root)
    for image, file in enumerate(dataset.images.file):
        had_objects = [[ANCHOR], *images][int(file[-5])]
        assert bool(len(dataset.objects_of(image))) == bool(had_objects)


@settings(seeded, max_examples=60)
@given(
    st.lists(st.tuples(VALUES, st.sampled_from(["keep", "delete", "update"]), VALUES), max_size=5),
    st.sampled_from(
        [{}, {"indent": 1}, {"separators": (",", ":")}, {"separators": (" , ", " : ")}]
    ),
)
def test_splicing_json_text_equals_editing_its_values(tmp_path_factory, records, style):
    root = tmp_path_factory.mktemp("json")
    items = [{"id": old, "own": old} for old, _, _ in records]
    (root / "a.json").write_text(json.dumps({"first": items, "list": items, "last": 1}, **style))
    copy = WorkingCopy(root, ["a.json"])
    document, edits, expected = JsonText("a.json", copy.text("a.json")), [], []
    for item, fields, (_, wish, new) in zip(document.items("list"), items, records, strict=True):
        values = {"own": new, "new": new} if wish == "update" else {}
        edits += [document.delete(item)] if wish == "delete" else document.update(item, values)
        expected += [] if wish == "delete" else [fields | values]
    copy.apply([Fix("id-unsafe", "", "", Location("a.json"), edits)], [])
    assert json.loads(copy.text("a.json")) == {"first": items, "list": expected, "last": 1}
