import json
import math
import pickle

import numpy as np
import pytest
from dataset_files import (
    HEIGHT,
    SQUARE,
    WIDTH,
    annotation,
    coco_document,
    id_map,
    photo,
    rules,
    split_files,
    write,
    write_coco,
)
from pycocotools import mask as coco_mask

from detsan.datasets import load_masks, load_rles, read_dataset
from detsan.datasets.table import Field
from detsan.errors import DetsanError

SIZE = (HEIGHT, WIDTH)


def test_objects_keep_their_values_and_origin(tmp_path):
    annotations = [
        annotation(id=70, image_id=2, category_id=17, iscrowd=1),
        annotation(id=71, category_id=3, bbox=[1, 2, -3, math.nan], segmentation=[]),
    ]
    file = write_coco(tmp_path, annotations, files=("a.jpg", "b.jpg"), categories={17: "y", 3: "x"})
    dataset = read_dataset(tmp_path)
    objects = dataset.objects
    assert (dataset.class_names, dataset.category_ids) == (("x", "y"), (3, 17))
    np.testing.assert_equal(objects.boxes, [[1, 2, -3, math.nan], [10, 10, 20, 20]])
    assert objects.label.tolist() == objects.image.tolist() == [0, 1]
    assert objects.crowd.tolist() == objects.has_mask.tolist() == [False, True]
    assert objects.position.tolist() == [1, 0]
    assert str(dataset.locate_object(0)) == f"{file}, annotation 71"
    assert not dataset.findings


def test_polygons_and_both_kinds_of_rle_give_the_same_mask(tmp_path):
    expected = np.zeros(SIZE, bool)
    expected[10:30, 10:30] = True
    flat = expected.ravel("F")
    runs = np.diff([0, *np.flatnonzero(np.diff(flat, prepend=False)), flat.size]).tolist()
    packed = coco_mask.encode(np.asfortranarray(expected))["counts"]
    shapes = [[SQUARE], SQUARE, *({"size": SIZE, "counts": c} for c in (runs, packed.decode()))]
    write_coco(tmp_path, [annotation(segmentation=shape) for shape in [*shapes, None]])
    dataset = pickle.loads(pickle.dumps(read_dataset(tmp_path)))
    masks = load_masks(dataset, dataset.objects_of(0), SIZE)
    assert (masks[:4] == expected).all()
    assert not masks[4].any()
    assert [rle["counts"] for rle in load_rles(dataset, range(4), SIZE)] == [packed] * 4
    assert load_masks(dataset, [], SIZE).shape == (0, *SIZE)


@pytest.mark.parametrize("density", [0, 0.01, 0.5, 0.99, 1])
def test_compressed_rle_decodes_what_pycocotools_encodes(tmp_path, density):
    mask = np.random.default_rng(1).random(SIZE) < density
    counts = coco_mask.encode(np.asfortranarray(mask))["counts"].decode()
    write_coco(tmp_path, [annotation(segmentation={"size": SIZE, "counts": counts})])
    assert (load_masks(read_dataset(tmp_path), [0], SIZE)[0] == mask).all()


@pytest.mark.parametrize(
    ("fault", "rule"),
    [
        ({"bbox": [1, 2, 3]}, "annotation-syntax"),
        ({"bbox": "wide"}, "annotation-syntax"),
        ({"bbox": ..., "segmentation": ...}, "annotation-syntax"),
        ({"image_id": ...}, "annotation-syntax"),
        ({"category_id": 2**70}, "annotation-syntax"),
        ({"image_id": 99}, "id-dangling"),
    ],
)
def test_one_bad_record_does_not_hide_others(tmp_path, fault, rule):
    write_coco(tmp_path, [annotation(), annotation(**fault), annotation()])
    dataset = read_dataset(tmp_path)
    assert dataset.objects.id.tolist() == [1, 3]
    assert [(f.rule, f.location.record) for f in dataset.findings] == [(rule, "annotation 2")]


def test_numbers_may_be_strings_or_floats(tmp_path):
    loose = annotation(image_id="1", category_id=1.0, iscrowd=0.0, bbox=["10", 10, 20.0, 20])
    write_coco(tmp_path, [loose])
    dataset = read_dataset(tmp_path)
    assert dataset.objects.boxes.tolist() == [[10, 10, 20, 20]]
    assert dataset.objects.label.tolist() == [0]


def test_an_annotation_with_only_a_mask_gets_its_box(tmp_path):
    counts = coco_mask.encode(np.asfortranarray(id_map((1, 4, 6))))["counts"].decode()
    rle = {"size": SIZE, "counts": counts}
    write_coco(tmp_path, [annotation(bbox=...), annotation(bbox=[], segmentation=rle)])
    dataset = read_dataset(tmp_path)
    assert dataset.objects.boxes.tolist() == [[10, 10, 20, 20], [4, 6, 8, 8]]
    assert (dataset.objects.lacks & Field.BBOX).all()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_encodings(tmp_path, encoding):
    file = write_coco(tmp_path, [annotation()], files=("é.jpg",), categories={1: "fût"})
    write(file, file.read_text("utf-8").encode(encoding))
    dataset = read_dataset(tmp_path)
    assert dataset.class_names == ("fût",)
    assert dataset.image_path(0).is_file()


@pytest.mark.parametrize(
    "written",
    [
        "a b.jpg",
        "images\\a b.jpg",
        "C:\\Users\\x\\a b.JPG",
        "/data/upload/4/a%20b.jpg",
        "./a b.jpg",
    ],
)
def test_outdated_paths_and_paths_from_other_computers(tmp_path, written):
    photo(tmp_path / "images" / "a b.jpg")
    write(tmp_path / "result.json", json.dumps(coco_document([annotation()], [written])))
    assert list(read_dataset(tmp_path).images.file) == ["images/a b.jpg"]


def test_an_image_lost_from_one_split_is_not_taken_from_another(tmp_path):
    for split in ("train", "val"):
        write_coco(tmp_path, [annotation()], split, files=("a.jpg", "b.jpg"))
    (tmp_path / "val" / "b.jpg").unlink()
    assert split_files(read_dataset(tmp_path))["val"] == ["val/a.jpg", "val/b.jpg"]


def test_a_file_is_read_alone(tmp_path):
    write_coco(tmp_path, [annotation()])
    file = write_coco(tmp_path, [annotation()], "val")
    assert split_files(read_dataset(file)) == {"val": ["val/a.jpg"]}


def test_a_file_of_all_splits_does_not_double_the_objects(tmp_path):
    file = write_coco(tmp_path, [annotation()])
    write(file.with_name("everything.json"), file.read_bytes())
    assert len(read_dataset(tmp_path).objects) == 1
    write(file.with_name("train_v2.json"), file.read_bytes())
    with pytest.raises(DetsanError, match="both annotate"):
        read_dataset(tmp_path)


def test_splits_that_number_classes_differently_are_matched_by_name(tmp_path):
    write_coco(tmp_path, [annotation()], categories={1: "cat", 2: "dog"})
    write_coco(tmp_path, [annotation()], "val", categories={1: "dog"})
    dataset = read_dataset(tmp_path)
    assert [dataset.class_names[label] for label in dataset.objects.label] == ["cat", "dog"]
    assert rules(dataset.findings) == ["id-duplicate"]


def test_a_name_from_macos_is_the_same_class(tmp_path):
    for split, name in {"train": "f\u00fbt", "val": "fu\u0302t"}.items():
        write_coco(tmp_path, [annotation()], split, categories={1: name})
    assert read_dataset(tmp_path).class_names == ("fût",)


def test_an_unused_parent_category_may_share_a_name(tmp_path):
    for split in ("train", "val"):
        write_coco(tmp_path, [annotation()], split, categories={0: "cat", 1: "cat"})
    dataset = read_dataset(tmp_path)
    assert dataset.objects.category_id.tolist() == [1, 1]
    assert not dataset.findings


def test_two_images_with_one_id_are_both_marked_damaged(tmp_path):
    document = coco_document([annotation()], ["a.jpg", "b.jpg"])
    document["images"][1]["id"] = 1
    dataset = read_dataset(write(tmp_path / "x.json", json.dumps(document)))
    assert rules(dataset.findings) == ["id-duplicate"]
    assert dataset.images.damaged.all()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "truncated"),
        ('{"images": [],\n}', "trailing comma"),
        ("[1]", "not a COCO file"),
        ('{"info": ' + "[" * 100_000, "nested too deeply"),
    ],
    ids=["empty", "comma", "list", "deep"],
)
def test_a_corrupt_split_is_reported_and_the_others_are_read(tmp_path, content, cause):
    write_coco(tmp_path, [annotation()])
    file = write(tmp_path / "annotations" / "instances_val.json", content)
    dataset = read_dataset(tmp_path)
    (finding,) = dataset.findings
    assert (finding.rule, finding.location.file) == ("annotation-syntax", str(file))
    assert cause in finding.message
    assert len(dataset.objects) == 1
    with pytest.raises(DetsanError, match=rf"instances_val\.json.*{cause}"):
        read_dataset(file)


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("last", ["images", "annotations"])
def test_a_long_file_keeps_each_mask_with_its_record(tmp_path, indent, last):
    annotations = [
        annotation(segmentation=[[n, 0, 1, 1, 2, 0]], parts=[{"n": n}, {"say": '"},{"'}])
        for n in range(9000)
    ]
    annotations[1500]["bbox"] = "wide"
    annotations[2000]["bbox"] = [math.nan] * 4
    document = {"info": {"annotations": [{}, {}]}} | coco_document(annotations)
    document[last] = document.pop(last)
    dataset = read_dataset(write(tmp_path / "x.json", json.dumps(document, indent=indent)))
    firsts = [json.loads(mask)[0][0] for mask in dataset.objects.segmentation]
    assert firsts == dataset.objects.position.tolist() == [n for n in range(9000) if n != 1500]
    assert [finding.location.record for finding in dataset.findings] == ["annotation 1501"]


def test_a_fault_late_in_a_long_file_names_its_line(tmp_path):
    lines = json.dumps(coco_document([annotation()] * 5000), indent=1).split("\n")
    lines.insert(-500, "oops")
    with pytest.raises(DetsanError, match=rf"x\.json:{len(lines) - 500} cannot be read"):
        read_dataset(write(tmp_path / "x.json", "\n".join(lines)))


def test_equal_names_in_two_splits_stay_separate_without_their_images(tmp_path):
    for split in ("train", "val"):
        write(tmp_path / f"instances_{split}.json", json.dumps(coco_document([annotation()])))
    assert split_files(read_dataset(tmp_path)) == {"train": ["train/a.jpg"], "val": ["val/a.jpg"]}


def test_captions_are_not_detection_data(tmp_path):
    write_coco(tmp_path, [{"image_id": 1, "caption": "a cat"}])
    with pytest.raises(DetsanError, match="not detection data: it holds captions"):
        read_dataset(tmp_path)
