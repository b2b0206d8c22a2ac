"""Train the small preset on two public datasets, and check its AP with pycocotools.

    python benchmarks/train_small.py DATA [nuclei] [blood_cells] [yolo] [--seed N] [--out DIR]

DATA holds `nuclei` (2018 Data Science Bowl, as SPLIT/ID/images and SPLIT/ID/masks) and
`blood_cells` (BCCD, as Pascal VOC). The ground truth is read here, without detsan's readers, so the
check covers those too. Exits 1 if a target is missed.
"""

import argparse
import io
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from PIL import Image
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

MAX_SECONDS = 300
MAX_DISAGREEMENT = (
    0.002  # the raw ground truth still has the zero-area box that training leaves out
)

# The validation images' file names, each with its objects.
GroundTruth = Iterator[tuple[str, list[dict]]]


def nuclei_ground_truth(root: Path) -> GroundTruth:
    for image in sorted(root.glob("val/*/images/*.png")):
        planes = (np.asarray(Image.open(f)) > 0 for f in image.parents[1].glob("masks/*.png"))
        masks = [rle.encode(np.asfortranarray(plane, np.uint8)) for plane in planes]
        yield image.name, [{"segmentation": m, "bbox": rle.toBbox(m).tolist()} for m in masks]


def blood_cells_ground_truth(root: Path) -> GroundTruth:
    for stem in (root / "ImageSets/Main/val.txt").read_text().split():
        objects = []
        for element in ElementTree.parse(root / f"Annotations/{stem}.xml").iter("object"):
            corners = ("xmin", "ymin", "xmax", "ymax")
            x1, y1, x2, y2 = (float(element.findtext(f"bndbox/{tag}")) for tag in corners)
            objects.append({"name": element.findtext("name"), "bbox": [x1, y1, x2 - x1, y2 - y1]})
        yield f"{stem}.jpg", objects


@dataclass(frozen=True)
class Case:
    dataset: str
    model: str
    images: str  # a folder that holds the validation images
    ground_truth: Callable[[Path], GroundTruth]
    metric: str
    target: float
    zero_area_boxes: int


CASES = {
    "nuclei": Case("nuclei", "mask-rcnn", "val", nuclei_ground_truth, "mask_ap", 0.50, 0),
    "blood_cells": Case(
        "blood_cells",
        "faster-rcnn",
        "JPEGImages",
        blood_cells_ground_truth,
        "box_ap",
        0.58,
        2,
    ),
    "yolo": Case(
        "blood_cells", "yolov3", "JPEGImages", blood_cells_ground_truth, "box_ap", 0.50, 2
    ),
}


def detsan(*args: object) -> tuple[float, float]:
    """Run a command, and return its wall and CPU seconds."""
    started, before = time.monotonic(), resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, "-m", "detsan", *map(str, args)], check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.monotonic() - started, sum(after[:2]) - sum(before[:2])


def pycocotools_ap(predictions: dict, ground_truth: GroundTruth, kind: str) -> float:
    images = {Path(image["file_name"]).name: image for image in predictions["images"]}
    ids = {category["name"]: category["id"] for category in predictions["categories"]}
    evaluated, annotations = [], []
    for name, objects in ground_truth:
        evaluated.append(images[name])
        for record in objects:
            annotations.append(
                record
                | {"id": len(annotations) + 1, "image_id": images[name]["id"], "iscrowd": 0}
                | {"category_id": ids[record["name"]] if len(ids) > 1 else min(ids.values())}
                | {"area": record["bbox"][2] * record["bbox"][3]}
            )
    evaluated_ids = {image["id"] for image in evaluated}
    detections = [
        record for record in predictions["annotations"] if record["image_id"] in evaluated_ids
    ]
    with redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = predictions | {"images": evaluated, "annotations": annotations}
        coco.createIndex()
        evaluation = COCOeval(coco, coco.loadRes(detections), kind)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return evaluation.stats[0]


def measure(case: Case, dataset: Path, out: Path, seed: int) -> bool:
    run, predicted = out / "run", out / "predictions"
    options = ("--model", case.model, "--preset", "small", "--seed", seed, "--out", run)
    wall, cpu = detsan("train", dataset, *options)
    detsan("predict", run, dataset / case.images, "--out", predicted)

    ap = json.loads((run / "metrics.json").read_text())[case.metric]
    precision = json.loads((run / "settings.json").read_text())["precision"]
    predictions = json.loads((predicted / "predictions.json").read_text())
    kind = "segm" if case.metric == "mask_ap" else "bbox"
    checked = pycocotools_ap(predictions, case.ground_truth(dataset), kind)
    findings = json.loads((run / "findings.json").read_text())["findings"]
    zero_area = sum(finding["count"] for finding in findings if finding["rule"] == "box-degenerate")
    results = {
        f"{case.metric} {ap:.4f} in {precision}, target {case.target}": ap >= case.target,
        f"pycocotools gives {checked:.4f}": abs(checked - ap) <= MAX_DISAGREEMENT,
        f"{wall:.0f} s ({cpu:.0f} CPU s), target {MAX_SECONDS}": wall <= MAX_SECONDS,
        f"{zero_area} zero-area boxes reported, of {case.zero_area_boxes}": zero_area
        == case.zero_area_boxes,
    }
    for text, met in results.items():
        print(f"{'ok    ' if met else 'MISSED'} {case.model}, {dataset.name}: {text}", flush=True)
    return all(results.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", default=list(CASES), help=" or ".join(CASES))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="keep the runs and pictures here")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        out = args.out or Path(scratch)
        met = [
            measure(CASES[n], args.data / CASES[n].dataset, out / n, args.seed) for n in args.names
        ]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
