"""`check --predictions`: each kind of file against each kind of dataset."""

import json
import subprocess
import sys

import numpy as np
import pytest
from dataset_files import (
    HEIGHT,
    WIDTH,
    annotation,
    voc_object,
    write,
    write_coco,
    write_voc,
    write_yolo,
)
from detections_kit import scenes
from pycocotools import mask as rle

import detsan
from detsan.targets.objects import from_xyxy

NAMES = ["cat", "dog"]
COCO_IDS = [3, 7]
STEMS = [f"{n:04}" for n in range(11, 23)]
SCENES = scenes(len(STEMS), (2, 3), ids=(0, 1), sizes=[(HEIGHT, WIDTH)], sides=(0.2, 0.4))
OBJECTS = [
    (n, label, box)
    for n, image in enumerate(SCENES)
    for label, box in zip(
        image.ground_truth.labels.tolist(), image.ground_truth.boxes.round(), strict=True
    )
]
RULES = ["prediction", "detections-capped", "evaluation-incomplete", "ap-near-zero", "id-dangling"]


def xywh(box):
    return from_xyxy(box[None], "xywh")[0].tolist()


def relative(box):
    return " ".join(map(str, from_xyxy(box[None], "cxcywh")[0] / ([WIDTH, HEIGHT] * 2)))


def rows_by_stem(row):
    return {
        stem: "".join(f"{row(label, box)}\n" for n, label, box in OBJECTS if STEMS[n] == stem)
        for stem in STEMS
    }


def coco(root):
    """The training file uses the same image ids."""
    categories = dict(zip(COCO_IDS, NAMES, strict=True))
    records = [
        annotation(image_id=n + 1, category_id=COCO_IDS[label], bbox=xywh(box), segmentation=...)
        for n, label, box in OBJECTS
    ]
    write_coco(root, records, "val", [f"{stem}.jpg" for stem in STEMS], categories=categories)
    write_coco(root, records[:1], "train", [f"t{n}.jpg" for n in range(20)], categories=categories)


def yolo(root):
    """The training images have the same names."""
    rows = rows_by_stem(lambda label, box: f"{label} {relative(box)}")
    labels = {f"val/{stem}": own for stem, own in rows.items()}
    labels |= {f"train/{stem}": "0 0.5 0.5 0.1 0.1" for stem in STEMS}
    write_yolo(root, labels, "train: images/train\nval: images/val\nnames: [cat, dog]\n")


def voc(root):
    for stem, rows in rows_by_stem(lambda label, box: voc_object(box, NAMES[label])).items():
        write_voc(root, stem, rows)


def results(folder, image_id=lambda n: n + 1, ids=COCO_IDS, box=xywh, objects=OBJECTS):
    records = [
        {"image_id": image_id(n), "category_id": ids[label], "bbox": box(own), "score": 0.9}
        for n, label, own in objects
    ]
    return write(folder / "results.json", json.dumps(records))


def own_file(folder, count=None):
    """As `detsan predict` writes it: the ids are its own."""
    document = {
        "images": [{"id": 50 - n, "file_name": f"{s}.jpg"} for n, s in enumerate(STEMS[:count])],
        "categories": [{"id": 9, "name": "cat"}, {"id": 8, "name": "dog"}],
        "annotations": [
            {"image_id": 50 - n, "category_id": 9 - label, "bbox": xywh(box), "score": 0.9}
            for n, label, box in OBJECTS
            if n < (count or 99)
        ],
    }
    return write(folder / "out/predictions.json", json.dumps(document)).parent


def text_files(folder, row=lambda label, box: f"{label} {relative(box)} 0.9"):
    for stem, rows in rows_by_stem(row).items():
        write(folder / f"found/{stem}.txt", rows)
    return folder / "found"


def scored(tmp_path, dataset, predictions, **options):
    dataset(tmp_path / "data")
    report = detsan.check(tmp_path / "data", predictions=predictions, select=RULES, **options)
    return report, report.summary["predictions"]


@pytest.mark.parametrize("dataset", [coco, yolo, voc])
@pytest.mark.parametrize("predictions", [own_file, text_files])
def test_perfect_predictions(tmp_path, dataset, predictions):
    report, scores = scored(tmp_path, dataset, predictions(tmp_path))
    assert report.findings == []
    assert (scores["images"], scores["box_ap"]) == (len(STEMS), pytest.approx(1))
    assert scores["errors"]["correct"] == len(OBJECTS)


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (coco, {}),
        (coco, {"image_id": lambda n: str(n + 1)}),
        (yolo, {"image_id": lambda n: int(STEMS[n]), "ids": [0, 1]}),
        (yolo, {"image_id": lambda n: f"C:\\data\\val\\{STEMS[n]}.JPG", "ids": [0, 1]}),
    ],
)
def test_the_ids_of_a_results_file(tmp_path, dataset, options):
    report, scores = scored(tmp_path, dataset, results(tmp_path, **options))
    assert (report.findings, scores["splits"], scores["box_ap50"]) == ([], ["val"], 1)


def polygon(label, box):
    x1, y1, x2, y2 = box / ([WIDTH, HEIGHT] * 2)
    return f"{label} {x1} {y1} {x2} {y1} {x2} {y2} 0.9"


@pytest.mark.parametrize("row", [lambda label, box: f"{label} 0.9 {relative(box)}", polygon])
def test_other_rows_of_text(tmp_path, row):
    assert scored(tmp_path, yolo, text_files(tmp_path, row))[1]["box_ap50"] == 1


def test_text_without_scores_or_image_sizes(tmp_path):
    folder = text_files(tmp_path, lambda label, box: f"{label} {relative(box)}")
    report, scores = scored(tmp_path, yolo, folder, images="none")
    assert scores["box_ap50"] == 1
    assert "the predictions' scores, which the files lack" in report.summary["not_seen"]


def test_a_list_of_classes_gives_their_order(tmp_path):
    folder = text_files(tmp_path, lambda label, box: f"{1 - label} {relative(box)} 0.9")
    (finding,) = scored(tmp_path, voc, folder)[0].findings
    assert finding.rule == "prediction-labels"
    assert finding.notes[1].endswith("detsan takes 0 for cat, 1 for dog.")
    write(folder / "classes.txt", "Dog\nCat\n")
    assert scored(tmp_path, voc, folder)[0].findings == []


def test_results_with_only_masks(tmp_path):
    records = json.loads(results(tmp_path).read_text())
    for record in records:
        mask = rle.frPyObjects(np.array([record.pop("bbox")]), HEIGHT, WIDTH)[0]
        record["segmentation"] = mask | {"counts": mask["counts"].decode()}
    file = write(tmp_path / "masks.json", json.dumps(records))
    assert scored(tmp_path, coco, file)[1]["box_ap50"] == 1


@pytest.mark.parametrize(
    ("predictions", "rule"),
    [
        (lambda f: results(f, box=np.ndarray.tolist), "prediction-format"),
        (lambda f: results(f, box=lambda box: xywh(box / 2)), "prediction-scale"),
        (lambda f: text_files(f, lambda n, box: f"{n} {relative(box * 64)} 1"), "prediction-scale"),
        (lambda f: results(f, ids=[0, 1]), "prediction-labels"),
        (lambda f: results(f, objects={o[0]: o for o in OBJECTS}.values()), "detections-capped"),
        (lambda f: results(f, objects=[o for o in OBJECTS if o[0] % 2]), "evaluation-incomplete"),
        (lambda f: own_file(f, count=3), "evaluation-incomplete"),
        (lambda f: results(f, objects=[]), "ap-near-zero"),
        (lambda f: results(f, image_id=lambda n: n + 1 if n else 99), "id-dangling"),
    ],
)
def test_each_rule(tmp_path, predictions, rule):
    path = predictions(tmp_path)
    (finding,) = scored(tmp_path, coco, path)[0].findings
    assert finding.rule == rule
    assert finding.location.file.startswith(str(path))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '[\n{"image_id": 1,}]', r"a\.json:2 is not valid JSON"),
        ("a.json", '[{"image_id": 1, "category_id": 3}]', r"`score` - at `\$\[0\]`"),
        ("a.json", '[{"image_id": 1, "category_id": 3, "score": 1}]', "result 0 of .* has no bbox"),
        (
            "a.json",
            '[{"image_id": "x", "category_id": 3, "score": 1, "bbox": [1, 1, 1, NaN]}]',
            "no image of .* is in the dataset. Its first is 'x'",
        ),
        ("found/0011.txt", "0 0.5 0.5\n", r"0011\.txt:1: a row has 3 values"),
        ("found/0011.txt", "\n0 0,5 0,5 0,1 0,1 1\n", r"0011\.txt:2: '0,5' has a decimal comma"),
        ("found/a.jpg", "", "holds no predictions.json, and no YOLO .txt files"),
    ],
)
def test_bad_files(tmp_path, name, content, message):
    write(tmp_path / name, content)
    with pytest.raises(detsan.DetsanError, match=message):
        scored(tmp_path, coco, tmp_path / name.partition("/")[0])


def test_the_command_needs_no_torch(tmp_path):
    coco(tmp_path / "data")
    script = "import sys; sys.modules['torch'] = None; from detsan.cli import main; main()"
    arguments = ["check", tmp_path / "data", "--predictions", results(tmp_path, ids=[2, 6])]
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True
    )
    assert "the predicted class ids in results.json are 1 too low" in done.stdout
    assert "box AP 0.000 and AP50 0.000, on 12 images (val)" in done.stderr
    assert f"{len(OBJECTS)}  wrong class" in done.stderr
