"""Spoils a trained run's real predictions in each common way, and shows what `check` finds.

python benchmarks/spoiled_predictions.py RUN DATASET
"""

import copy
import json
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

import detsan
from detsan.datasets import read_dataset


def boxes(change):
    def spoil(document):
        sizes = {image["id"]: (image["width"], image["height"]) for image in document["images"]}
        for record in document["annotations"]:
            record["bbox"] = change(*record["bbox"], *sizes[record["image_id"]])

    return spoil


def letterbox(x, y, w, h, width, height, side=416):
    ratio = side / max(width, height)
    left, top = (side - width * ratio) / 2, (side - height * ratio) / 2
    return [x * ratio + left, y * ratio + top, w * ratio, h * ratio]


def ids(change):
    def spoil(document):
        known = [category["id"] for category in document["categories"]]
        for record in document["annotations"]:
            record["category_id"] = change(record["category_id"], known)

    return spoil


def first_five(document):
    seen, records = Counter(), []
    for record in document["annotations"]:
        seen[record["image_id"]] += 1
        records += [record] * (seen[record["image_id"]] <= 5)
    document["annotations"] = records


def one_rank_of_two(document):
    document["images"] = document["images"][::2]
    kept = {image["id"] for image in document["images"]}
    document["annotations"] = [r for r in document["annotations"] if r["image_id"] in kept]


CORNERS = boxes(lambda x, y, w, h, *_: [x, y, x + w, y + h])
SHIFTED = ids(lambda n, _: n - 1)
FAULTS = {
    "none": [],
    "corners": [CORNERS],
    "centers": [boxes(lambda x, y, w, h, *_: [x + w / 2, y + h / 2, w, h])],
    "in 0..1": [boxes(lambda x, y, w, h, W, H: [x / W, y / H, w / W, h / H])],  # noqa: N803
    "halved": [boxes(lambda x, y, w, h, *_: [x / 2, y / 2, w / 2, h / 2])],
    "letterbox": [boxes(letterbox)],
    "y before x": [boxes(lambda x, y, w, h, *_: [y, x, h, w])],
    "ids shifted": [SHIFTED],
    "ids reversed": [ids(lambda n, known: known[::-1][known.index(n)])],
    "five detections": [first_five],
    "one rank of two": [one_rank_of_two],
    "letterbox, corners, ids": [boxes(letterbox), CORNERS, SHIFTED],
}


def main(run, dataset, folder):
    table = read_dataset(dataset)
    (folder / "val").mkdir()
    for image in table.splits["val"]:
        shutil.copy(table.image_path(image), folder / "val")
    detsan.predict(run, folder / "val", out=folder / "out")
    predictions = json.loads((folder / "out/predictions.json").read_text())
    rules = ["prediction", "detections-capped", "evaluation-incomplete", "ap-near-zero"]
    for name, changes in FAULTS.items():
        document, file = copy.deepcopy(predictions), folder / "spoiled.json"
        for change in changes:
            change(document)
        file.write_text(json.dumps(document))
        report = detsan.check(dataset, predictions=file, images="headers", select=rules)
        found = ", ".join(finding.rule for finding in report.findings) or "no findings"
        print(f"{name:<24} AP50 {report.summary['predictions']['box_ap50']:.2f}  {found}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(*sys.argv[1:], Path(scratch))
