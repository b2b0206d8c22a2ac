"""The review's files, the page, and the lines in the terminal."""

import csv
import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from browser import opened, visible
from dataset_files import photo
from detections_kit import detect, random_boxes, scenes, with_labels, write_coco
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import detsan
from detsan.datasets.results.terminal import label_verdicts
from detsan.datasets.segmentation import box_outline
from detsan.detection.boxes import from_xyxy
from detsan.detection.scoring import Instances

MARKUP, FORMULA = "<img src=x onerror=alert(1)>", "=1+1"
NAMES = (MARKUP, FORMULA, "cat")
SCENES = scenes(40, ids=(0, 1, 2), sizes=[(96, 128)], objects=(2, 4), sides=(0.15, 0.3))
CLEAN = detect(SCENES, recall=1, confusion=0)
WRONG = next(
    n for n, i in enumerate(CLEAN) if i.detections.labels[0] == 2 and i.detections.scores[0] > 0.8
)
IMAGES = with_labels(
    CLEAN, [WRONG], lambda truth, _: replace(truth, labels=np.append(1, truth.labels[1:]))
)


def check(folder, images=IMAGES, **options):
    labels, found = write_coco(folder, images, NAMES)
    return detsan.check(labels, **{"images": "none", "predictions": found} | options)


def texts(browser, selector):
    return [element.text for element in visible(browser, selector)]


def test_the_table_names_the_record_and_the_suggestion(tmp_path):
    check(tmp_path, review=tmp_path / "review.csv")
    rows = list(csv.DictReader((tmp_path / "review.csv").read_text().splitlines()))
    suspicions = [float(row["suspicion"]) for row in rows]
    assert suspicions == sorted(suspicions, reverse=True)
    number = 1 + sum(len(image.ground_truth) for image in IMAGES[:WRONG])
    expected = {"image": f"{WRONG:04}.jpg", "kind": "wrong class", "file": "labels.json"}
    expected |= {"record": f"annotation {number}", "class": f"'{FORMULA}", "suggested_class": "cat"}
    assert expected.items() <= rows[0].items()
    assert float(rows[0]["x2"]) == pytest.approx(IMAGES[WRONG].ground_truth.boxes[0, 2], abs=1e-3)


def test_the_coco_file_has_an_images_labels_and_marks_the_suggestion(tmp_path):
    check(tmp_path, review=tmp_path / "review.json")
    review = COCO(tmp_path / "review.json")
    assert review.imgs[1] == {"id": 1, "file_name": f"{WRONG:04}.jpg", "height": 96, "width": 128}
    roles = [(each["attributes"]["review"], each["category_id"]) for each in review.imgToAnns[1]]
    others = [("given", label + 1) for label in IMAGES[WRONG].ground_truth.labels[1:]]
    assert roles[: len(others) + 2] == [("doubtful", 2), *others, ("suggested", 3)]


@pytest.mark.parametrize("name", ["review.csv", "review.json"])
def test_a_review_replaces_only_an_untouched_review(tmp_path, name):
    file = tmp_path / name
    check(tmp_path, review=file)
    check(tmp_path, review=file)
    file.write_text(edited := file.read_text().replace("\n", ",verdict\n").replace("info", "x"))
    with pytest.raises(detsan.DetsanError, match="did not write"):
        check(tmp_path, review=file)
    assert file.read_text() == edited


def test_a_table_with_a_note_in_one_row_is_not_replaced(tmp_path):
    check(tmp_path, review=(file := tmp_path / "review.csv"))
    file.write_text(file.read_text().rstrip() + ",ask Kim\n")
    with pytest.raises(detsan.DetsanError, match="did not write"):
        check(tmp_path, review=file)


def write_yolo(folder, images):
    """Write a dataset whose images are empty files, and a folder of predictions."""
    for name in ("data/images/val", "data/labels/val", "found"):
        (folder / name).mkdir(parents=True)
    (folder / "data/data.yaml").write_text("val: images/val\nnames: [a, b, c]\n")
    for n, image in enumerate(images):
        (folder / f"data/images/val/{n:04}.jpg").touch()
        for name, side in (("data/labels/val", image.ground_truth), ("found", image.detections)):
            columns = side.labels, from_xyxy(side.boxes / (128, 96, 128, 96), "cxcywh"), side.scores
            rows = np.column_stack([column for column in columns if column is not None])
            np.savetxt(folder / name / f"{n:04}.txt", rows, "%g")
    return folder / "data", folder / "found"


@pytest.mark.parametrize("name", ["review.csv", "review.json"])
def test_a_review_in_a_datasets_folder_is_no_part_of_it(tmp_path, name):
    (coco := tmp_path / "coco").mkdir()
    check(coco, review=tmp_path / name)
    (table := tmp_path / "table").mkdir()
    (table / "boxes.csv").write_text("image,class,x1,y1,x2,y2\n0000.jpg,cat,1,1,9,9\n")
    for folder in (coco, table, write_yolo(tmp_path, IMAGES)[0]):
        before = detsan.check(folder, images="none")
        (folder / name).write_bytes((tmp_path / name).read_bytes())
        after = detsan.check(folder, images="none")
        assert (after.summary, after.findings) == (before.summary, before.findings)
    assert detsan.check(tmp_path / name, images="none").summary["objects"]


def test_boxes_from_0_to_1_with_no_image_sizes_are_not_called_pixels(tmp_path):
    def shift(truth, size_wh):
        return replace(truth, boxes=truth.boxes + size_wh[0] * np.array([0.1, 0, 0.1, 0]))

    data, found = write_yolo(tmp_path, with_labels(CLEAN, range(10, 25), shift))
    report = detsan.check(data, images="none", predictions=found, select=["box-misplaced"])
    assert "% of the image too far right" in report.findings[0].message
    assert report.summary["analysis"]["scores"]["box"]["sizes"] == {}
    with pytest.raises(detsan.DetsanError, match="COCO's boxes are in pixels"):
        detsan.check(data, images="none", predictions=found, review=tmp_path / "review.json")


@pytest.mark.filterwarnings("error")
def test_a_huge_box_leaves_the_files_valid(tmp_path):
    def huge(truth, _):
        return Instances(np.vstack([truth.boxes, (0, 0, 1e306, 1)]), np.append(truth.labels, 0))

    file = tmp_path / "review.json"
    check(tmp_path, with_labels(IMAGES, [WRONG], huge), review=file, html=tmp_path / "page.html")
    document = json.loads(file.read_text(), parse_constant=pytest.fail)
    assert max(each["bbox"][2] for each in document["annotations"]) == 1e9


def test_common_spurious_labels_are_named_as_a_possible_cause(tmp_path):
    random = np.random.default_rng(0)

    def invent(truth, _):
        boxes = np.vstack([truth.boxes, random_boxes(random, 2, (96, 128), (0.05, 0.1))])
        return Instances(boxes, np.append(truth.labels, random.integers(0, 3, 2)))

    assert check(tmp_path).summary["analysis"]["labels"]["unexplained"] == ""
    labels = check(tmp_path, with_labels(CLEAN, range(40), invent)).summary["analysis"]["labels"]
    assert labels["unexplained"] == "missed"
    assert "or come from spurious labels" in label_verdicts(labels)[1]


def test_images_that_were_never_predicted_are_not_judged(tmp_path):
    nothing = CLEAN[0].detections.take(np.zeros(0, int))
    images = [*CLEAN[:25], *(replace(image, detections=nothing) for image in CLEAN[25:])]
    report = check(tmp_path, images, review=tmp_path / "review.csv")
    assert [finding.rule for finding in report.findings] == ["evaluation-incomplete"]
    labels = report.summary["analysis"]["labels"]
    assert (labels["not_judged"], labels["unexplained"]) == ("", "")
    rows = csv.DictReader((tmp_path / "review.csv").read_text().splitlines())
    assert all(row["image"] < "0025.jpg" for row in rows)


def test_an_image_that_trades_precision_for_recall_has_not_changed(tmp_path):
    found = CLEAN[0].detections
    false = np.array([(0, 0, 4, 4), (9, 0, 13, 4)])
    bolder = Instances(
        np.vstack([found.boxes, false]),
        np.append(found.labels, (0, 0)),
        np.append(found.scores, (0.99, 0.99)),
    )
    others = np.delete(np.arange(len(found)), found.scores.argmax())
    for name, first in (("old.json", found.take(others)), ("new.json", bolder)):
        write_coco(tmp_path, [replace(CLEAN[0], detections=first), *CLEAN[1:]], NAMES, name)
    report = check(tmp_path, CLEAN, predictions=[tmp_path / "old.json", tmp_path / "new.json"])
    comparison = report.summary["analysis"]["comparison"]
    assert "0000.jpg" not in comparison["most_improved"] + comparison["most_worsened"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"review": "review.txt"}, "must end in .csv or .json"),
        ({"review": "labels.json"}, "also uses that path"),
        ({"review": "review.csv", "predictions": None}, "add --predictions"),
        ({"predictions": ["found.json"] * 3}, "or two to compare"),
    ],
)
def test_misuse(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(detsan.DetsanError, match=message):
        check(tmp_path, **options)


def test_a_wrong_part_is_a_finding_with_all_its_files(tmp_path):
    images = with_labels(CLEAN, range(10, 25), lambda t, _: replace(t, boxes=t.boxes * 0.6))
    (finding,) = check(tmp_path, images).findings
    assert finding.rule == "box-misplaced"
    assert [sample.file for sample in finding.samples] == [f"{n:04}.jpg" for n in range(10, 25)]


def test_misread_predictions_judge_no_label(tmp_path):
    images = [
        replace(i, detections=replace(i.detections, boxes=i.detections.boxes / 2)) for i in CLEAN
    ]
    report = check(tmp_path, images)
    assert [finding.rule for finding in report.findings] == ["prediction-scale"]
    assert report.summary["analysis"]["labels"]["not_judged"]


def with_masks(image, size_hw=(96, 128)):
    """The labels are rectangles, and the detections lack a corner."""

    def encoded(box):
        mask = rle.frPyObjects(
            [[*box_outline(box)[:6], box[0], 0.8 * box[1] + 0.2 * box[3]]], *size_hw
        )[0]
        return mask | {"counts": mask["counts"].decode()}

    truth, found = image.ground_truth, image.detections
    truth = replace(truth, masks=[[box_outline(box)] for box in truth.boxes.tolist()])
    found = replace(found, masks=list(map(encoded, found.boxes.tolist())))
    return replace(image, ground_truth=truth, detections=found)


def test_masks_get_the_ap_of_pycocotools(tmp_path):
    summary = check(tmp_path, list(map(with_masks, IMAGES))).summary
    truth = COCO(tmp_path / "labels.json")
    scorer = COCOeval(truth, truth.loadRes(str(tmp_path / "found.json")), "segm")
    scorer.evaluate(), scorer.accumulate(), scorer.summarize()
    assert summary["predictions"]["mask_ap"] == pytest.approx(scorer.stats[0])
    gains = [scores["gains"]["location"] for scores in summary["analysis"]["scores"].values()]
    assert gains[0] + 0.1 < gains[1]


def test_masks_of_another_size_leave_the_boxes_scored(tmp_path):
    summary = check(tmp_path, [with_masks(image, (50, 50)) for image in IMAGES]).summary
    assert list(summary["analysis"]["scores"]) == ["box"]
    assert "it is not 128 x 96" in summary["not_seen"][-1]


def test_the_command_compares_two_files(tmp_path):
    def weaker(image):
        found = image.detections
        is_kept = (found.labels != 2) | (found.scores > 0.8)
        return replace(image, detections=found.take(np.flatnonzero(is_kept)))

    write_coco(tmp_path, list(map(weaker, IMAGES)), NAMES, "old.json")
    write_coco(tmp_path, IMAGES, NAMES)
    words = "check labels.json --no-images --predictions old.json --predictions found.json"
    command = [sys.executable, "-m", "detsan", *words.split(), "--html", "p.html"]
    lines = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert "without each kind of error, box AP50 would gain:\n" in lines
    assert "the model doubts 1 label: 1 wrong class" in lines
    assert "That is more than chance" in lines
    assert "detsan: better: cat (+0." in lines
    assert 'id="changes"' in (tmp_path / "p.html").read_text()


def test_predictions_for_other_images_are_not_compared(tmp_path):
    labels, found = write_coco(tmp_path, IMAGES, NAMES)
    document, root = json.loads(labels.read_text()), tmp_path / "data"
    root.mkdir()
    for split, ids in (("train", range(1, 21)), ("val", range(21, 41))):
        part = {"images": [image for image in document["images"] if image["id"] in ids]}
        part["annotations"] = [each for each in document["annotations"] if each["image_id"] in ids]
        (root / f"{split}.json").write_text(json.dumps(document | part))
        results = [each for each in json.loads(found.read_text()) if each["image_id"] in ids]
        (tmp_path / f"{split}.json").write_text(json.dumps(results))
    with pytest.raises(detsan.DetsanError, match="for the same images"):
        detsan.check(
            root, images="none", predictions=[tmp_path / "train.json", tmp_path / "val.json"]
        )


@pytest.mark.slow
def test_the_page_filters_its_examples(tmp_path):
    found = IMAGES[0].detections
    twice = Instances(
        *(np.insert(v, 0, v[0], 0) for v in (found.boxes, found.labels, found.scores))
    )
    twice.scores[:2] = 0.99, 0.98
    for n in range(1, len(IMAGES)):
        photo(tmp_path / f"{n:04}.jpg", 128, 96)
    images = [replace(IMAGES[0], detections=twice), *IMAGES[1:]]
    check(tmp_path, images, html=tmp_path / "page.html")
    assert "data:image" not in (tmp_path / "page.html").read_text()
    labels, predictions = tmp_path / "labels.json", tmp_path / "found.json"
    report = detsan.check(labels, predictions=predictions, html=tmp_path / "page.html")
    with opened(tmp_path / "page.html") as browser:
        assert texts(browser, ".headline b")[0] == f"{report.summary['predictions']['box_ap']:.3f}"
        assert sorted(texts(browser, "#classes tbody th")) == sorted(NAMES)
        label, suggested = texts(browser, "#doubts figure:first-child .side p")
        assert (label, suggested[:14]) == (f"label {FORMULA}", "suggested cat ")
        assert "data:image/jpeg" in visible(browser, "#doubts .crop")[0].value_of_css_property(
            "background-image"
        )
        colors = {
            box.value_of_css_property("border-top-color")
            for box in visible(browser, "#doubts figure:first-child .main")
        }
        assert len(colors) == 2

        visible(browser, '#confusion [data-cell="1,2"]')[0].click()
        assert texts(browser, "#examples figcaption") == [f"wrong class\n{WRONG:04}.jpg"]
        assert texts(browser, "#cell") == [f"{FORMULA} → cat: 1 of 1"]
        visible(browser, '#gains [data-kind="duplicate"]')[0].click()
        first, second = texts(browser, "#examples .side p")
        assert (first[:15], first[-4:], second[-4:]) == ("first detection", "0.99", "0.98")
        visible(browser, "#reset")[0].click()
        everything = len(visible(browser, "#examples figure"))
        visible(browser, '#class [value="0"]')[0].click()
        shown = texts(browser, "#examples figure")
        assert 0 < len(shown) < everything
        assert all(MARKUP in text for text in shown)
        assert "error[image-missing]" in texts(browser, "#flagged figcaption")[0]

        phone = {"width": 390, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
        assert browser.execute_script("return document.documentElement.scrollWidth") <= 390
