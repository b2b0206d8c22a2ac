import json
import math

import pytest
from dataset_files import SQUARE, annotation, coco_document, photo, write, write_coco
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import detsan
from detsan.datasets import read_dataset

FILE = "annotations/instances_train.json"


def box(*numbers, **fields):
    valid = {"bbox": list(numbers), "segmentation": [], "area": numbers[2] * numbers[3]}
    return annotation(**valid | {"iscrowd": 0} | fields)


def annotations(copy):
    return json.loads(copy.text(FILE))["annotations"]


def perfect_score(path):
    truth = COCO(path)
    found = [entry | {"score": 1} for entry in truth.dataset["annotations"]]
    evaluation = COCOeval(truth, truth.loadRes(found), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats[0]


@pytest.mark.parametrize("style", [{}, {"indent": 2}, {"separators": (",", ":")}])
def test_every_other_byte_is_unchanged(source, repaired, style):
    def text(*entries):
        document = {"note": "é ]}", "own": [math.nan]} | coco_document(entries)
        return json.dumps(document, **style).replace("0.125", "1.250E-1")

    kept = box(1, 1, 9, 9, id=7, attributes={"z": 0.125, "a": None})
    write_coco(source, [])
    write(source / FILE, text(box(1, 1, 0, 5), kept, box(math.nan, 1, 5, 5), kept | {"id": 9}))
    assert repaired(source).text(FILE) == text(kept)


def test_clipping_updates_an_area_that_came_from_the_box(source, repaired):
    write_coco(source, [box(54, 1.5, 20, 10), box(-2, 20, 10, 10, area=33), box(1, 1, 5, 5)])
    first, second, _ = annotations(repaired(source))
    assert (first["bbox"], first["area"]) == ([54, 1.5, 10, 10], 100)
    assert (second["bbox"], second["area"]) == ([0, 20, 8, 10], 33)


def test_a_degenerate_polygon_is_dropped_and_its_object_only_if_it_has_no_other(source, repaired):
    line = [1, 1, 5, 5]
    write_coco(source, [annotation(segmentation=[line, SQUARE]), annotation(segmentation=[line])])
    assert [entry["segmentation"] for entry in annotations(repaired(source))] == [[SQUARE]]


def test_the_copy_evaluates_in_pycocotools(source, repaired):
    boxes = [box(8 * n, 1, 6, 6, id=number) for n, number in enumerate([0, 4, 4, "2", "x"])]
    write_coco(source, [*boxes, box(1, 20, 5, 4, id=6, area=..., iscrowd=...)])
    copy = repaired(source)
    assert perfect_score(copy.root / FILE) == pytest.approx(1)
    ids = [entry["id"] for entry in annotations(copy)]
    assert (ids[1], ids[3], ids[5]) == (4, 2, 6)
    assert annotations(copy)[5]["area"] == 20
    assert copy.left == []


def test_a_missing_area_is_computed_from_the_mask(source, repaired):
    triangle = annotation(segmentation=[SQUARE[:6]], iscrowd=0)
    runs = {"size": [48, 64], "counts": [0, 5, 43, 5, 48 * 64 - 53]}
    crowd = annotation(bbox=[0, 0, 2, 5], segmentation=runs, iscrowd=1)
    write_coco(source, [triangle, crowd, box(1, 1, 5, 5, segmentation=[[1, 1, 6, 1, 6, 6]])])
    assert [entry["area"] for entry in annotations(repaired(source))] == [200, 10, 25]


def test_ids_in_strings_become_numbers_and_a_missing_size_is_filled_in(source, repaired):
    document = coco_document([box(1, 1, 5, 5, image_id="1", category_id="1")])
    document["images"] = [{"id": 1, "file_name": "a.jpg"}]
    write_coco(source, [])
    write(source / FILE, json.dumps(document))
    assert json.loads(repaired(source).text(FILE)) == coco_document([box(1, 1, 5, 5)])


def test_a_rare_spelling_is_merged_by_an_unsafe_fix(source, repaired):
    entries = [box(n, 1, 5, 5, category_id=1 if n else 2) for n in range(4)]
    write_coco(source, entries, categories={1: "cat", 2: "Cat"})
    assert repaired(source).touched == []
    assert {a["category_id"] for a in annotations(repaired(source, unsafe_fixes=True))} == {1}


def test_the_annotations_of_a_missing_image_are_removed(source, repaired):
    entries = [box(1, 1, 5, 5), box(1, 1, 5, 5, image_id=2), annotation(image_id=2, bbox="x")]
    write_coco(source, [*entries, box(1, 1, 5, 5, image_id=99)], files=("a.jpg", "b.jpg"))
    (source / "train/b.jpg").unlink()
    copy = repaired(source)
    assert json.loads(copy.text(FILE)) == coco_document(entries[:1])
    assert copy.left == []


def test_images_that_were_never_downloaded_keep_their_annotations(source, repaired):
    write(source / FILE, json.dumps(coco_document([box(1, 1, 5, 5)], ("a.jpg", "b.jpg"))))
    copy = repaired(source)
    assert copy.touched == []
    assert set(copy.left) == {"image-missing"}


def test_annotations_stay_if_all_are_dangling(source, repaired):
    write_coco(source, [box(1, 1, 5, 5, image_id=7), box(1, 1, 5, 5, image_id=8)])
    assert repaired(source).touched == []


@pytest.mark.parametrize("written", ["D:\\yard\\train\\b.jpg", "{source}/train/b.jpg", "B.JPG"])
def test_file_names_start_from_one_folder(source, repaired, written):
    document = coco_document([box(1, 1, 5, 5)], ("a.jpg", written.format(source=source)))
    write_coco(source, [], files=("a.jpg", "b.jpg"))
    write(source / FILE, json.dumps(document))
    images = json.loads(repaired(source).text(FILE))["images"]
    assert [image["file_name"] for image in images] == ["a.jpg", "b.jpg"]


def test_corners_become_sizes_only_by_an_unsafe_fix(source, repaired):
    corners = [[30, 20, 60, 40], [40, 30, 50, 45], [35, 5, 62, 20]]
    write_coco(source, [box(*numbers) for numbers in corners])
    assert repaired(source).touched == []
    first = annotations(repaired(source, unsafe_fixes=True))[0]
    assert (first["bbox"], first["area"]) == ([30, 20, 30, 20], 600)


def test_an_unsafe_fix_keeps_an_object_that_the_safe_fix_drops(source, repaired):
    write_coco(source, [annotation(bbox=[math.nan, 10, 20, 20]), annotation(bbox=[9, 9, 22, 22])])
    assert len(annotations(repaired(source))) == 1
    assert annotations(repaired(source, unsafe_fixes=True))[0]["bbox"] == [10, 10, 20, 20]


def test_the_folder_of_an_outside_image_is_not_part_of_the_dataset(source, tmp_path):
    write_coco(source, [box(1, 1, 5, 5)], files=("a.jpg", "../../stray.jpg"))
    assert detsan.fix(source, out=tmp_path / "copy").summary["images_after"] == 2


def test_a_given_file_is_copied_with_only_what_it_uses(source, tmp_path, contents):
    path = write_coco(source, [box(1, 1, 5, 5)])
    write_coco(source, [box(1, 1, 5, 5)], split="val")
    write(source / "LICENSE", "terms")
    detsan.fix(path, out=tmp_path / "copy")
    assert sorted(contents(tmp_path / "copy")) == ["LICENSE", FILE, "train/a.jpg"]


@pytest.mark.parametrize("written", ["../../outside/{}.jpg", "{outside}/{}.jpg"])
def test_a_file_name_cannot_cause_a_write_outside_the_copy(source, tmp_path, contents, written):
    outside = tmp_path / "outside"
    photo(outside / "valid.jpg")
    write(outside / "broken.jpg", b"not a picture")
    files = ["a.jpg", *(written.format(s, outside=outside) for s in ("valid", "broken", "gone"))]
    write_coco(source, [])
    entries = [box(1, 1, 5, 5, image_id=n) for n in (1, 2, 3, 4)]
    write(source / FILE, json.dumps(coco_document(entries, files)))
    before, out = contents(tmp_path), tmp_path / "copy"
    repair = detsan.fix(source, out=out)
    assert {f: data for f, data in contents(tmp_path).items() if f[:5] != "copy/"} == before
    images = json.loads((out / FILE).read_text())["images"]
    paths = [(out / "train" / image["file_name"]).resolve() for image in images]
    assert paths == [out / "train/a.jpg", out / "external/valid.jpg"]
    assert not repair.errors


def write_shared_image(source, in_train, in_val, **size):
    """Both splits list a.jpg, and one image of their own."""
    for split, boxes in (("train", in_train), ("val", in_val)):
        files = ("a.jpg", f"{split}.jpg")
        document = coco_document([*boxes, box(1, 1, 9, 9, image_id=2)], files)
        document["images"][0] |= size
        write(source / f"{split}.json", json.dumps(document))
        for file in files:
            photo(source / file)


def boxes_in(path):
    document = json.loads(path.read_text())
    shared = [image["id"] for image in document["images"] if image["file_name"] == "a.jpg"]
    return [entry["bbox"] for entry in document["annotations"] if entry["image_id"] in shared]


GOOD, FLAT, OVER, CLIPPED = [2, 2, 9, 9], [5, 5, 0, 9], [50, 5, 20, 9], [50, 5, 14, 9]


@pytest.mark.parametrize(
    ("in_train", "in_val", "expected"),
    [
        ([GOOD, FLAT, OVER], [OVER, GOOD, FLAT], [[GOOD, CLIPPED], [CLIPPED, GOOD]]),
        ([GOOD], [FLAT, OVER], [[GOOD], [CLIPPED]]),
        ([GOOD], [], [[GOOD], []]),
        ([FLAT], [GOOD], [[], [GOOD]]),
    ],
)
def test_each_file_keeps_its_objects_of_a_shared_image(
    source, repaired, in_train, in_val, expected
):
    write_shared_image(source, *([box(*b) for b in boxes] for boxes in (in_train, in_val)))
    found = [finding.rule for finding in detsan.check(source).findings]
    assert found.count("split-leak") == 1
    assert found.count("box-degenerate") == (FLAT in in_train + in_val)
    assert ("annotation-unread" in found) == (sorted(in_train) != sorted(in_val))
    for_training = read_dataset(source)
    assert sorted(for_training.objects.boxes[for_training.objects_of(0)].tolist()) == sorted(in_val)
    copy = repaired(source)
    assert [boxes_in(copy.root / f"{split}.json") for split in ("train", "val")] == expected
    assert "a.jpg" in copy.files
    detsan.fix(source, out=(out := source.with_name("yolo")), to="yolo")
    labels = [out / f"labels/{split}/a.txt" for split in ("train", "val")]
    counts = [len(file.read_text().splitlines()) if file.exists() else 0 for file in labels]
    assert counts == list(map(len, expected))


def test_the_second_file_of_a_shared_image_gets_its_fields_and_its_scale(source, repaired):
    size = {"width": 128, "height": 96}
    write_shared_image(source, [box(80, 8, 20, 20)], [box(80, 8, 20, 20, area=..., id=2)], **size)
    copy = repaired(source, unsafe_fixes=True)
    assert copy.left == ["split-leak"]
    assert boxes_in(copy.root / "train.json") == [[40, 4, 10, 10]]
    assert boxes_in(copy.root / "val.json") == [[40, 4, 10, 10]]
    assert perfect_score(copy.root / "val.json") == pytest.approx(1)


def test_csv_keeps_both_versions_of_a_shared_image(source, tmp_path):
    photo(source / "a.jpg")
    for split, left in (("train", 2), ("val", 5)):
        write(source / f"{split}.csv", f"a.jpg,{left},2,11,11,cat\n")
    detsan.fix(source, out=tmp_path / "out", to="coco")
    assert boxes_in(tmp_path / "out/annotations/instances_val.json") == [[5, 2, 6, 9]]
    for_training = read_dataset(source)
    assert (len(for_training.images), for_training.findings[0].severity) == (1, "warning")
    assert for_training.objects.boxes.tolist() == [[5, 2, 11, 11]]
