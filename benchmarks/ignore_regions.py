"""Measure the AP gained by ignore masks when half of the training objects have no label.

    python benchmarks/ignore_regions.py BLOOD_CELLS [--model yolov3] [--epochs N]

A seeded half of the training objects of BCCD lose their labels. One run trains on that, and another
with a mask over each of those objects. Validation keeps all its labels, and has no masks.
"""

import argparse
import random
import shutil
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from PIL import Image, ImageDraw

import detsan


def unlabel_half(dataset: Path, masks: Path) -> None:
    rng = random.Random(0)
    masks.mkdir()
    for stem in (dataset / "ImageSets/Main/train.txt").read_text().split():
        path = dataset / f"Annotations/{stem}.xml"
        tree = ElementTree.parse(path)
        mask = Image.new("1", [int(tree.findtext(f"size/{side}")) for side in ("width", "height")])
        for element in tree.findall("object"):
            if rng.random() < 0.5:
                corners = ("xmin", "ymin", "xmax", "ymax")
                box = [float(element.findtext(f"bndbox/{corner}")) for corner in corners]
                ImageDraw.Draw(mask).rectangle(box, fill=1)
                tree.getroot().remove(element)
        tree.write(path)
        mask.save(masks / f"{stem}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("blood_cells", type=Path)
    parser.add_argument("--model", default="yolov3")
    parser.add_argument("--epochs", type=int)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        dataset = shutil.copytree(args.blood_cells, scratch / "data", copy_function=shutil.copyfile)
        unlabel_half(dataset, scratch / "masks")
        for label, masks in (("without masks", None), ("with masks", scratch / "masks")):
            options = {"model": args.model, "epochs": args.epochs, "ignore_masks": masks}
            metrics = detsan.train(dataset, out=scratch / label, **options).metrics
            print(
                f"{label}: box AP {metrics['box_ap']:.3f}, AP50 {metrics['box_ap50']:.3f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
