"""CPU seconds and peak memory of `detsan check --predictions`, on ordinary and crowded images.

python benchmarks/matching_speed.py

Each case runs in its own process, which reads the files, checks the dataset and scores.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

SIDE = 20  # of an object, in pixels


def write_case(folder, images, count, kind):
    rng, objects, results = np.random.default_rng(0), [], []
    width = int(1.5 * SIDE * count**0.5) + 2 * SIDE
    for image in range(1, images + 1):
        reach = 2 if kind == "objects in one pile" else width - SIDE
        boxes = np.hstack([rng.uniform(0, reach, (count, 2)), np.full((count, 2), SIDE)])
        found = {
            "5 detections each": boxes.repeat(5, 0),
            "15 detections each": boxes.repeat(15, 0),
            "detections in one pile": boxes[:1].repeat(count, 0),
            "given as corners": np.hstack([boxes[:, :2], boxes[:, :2] + SIDE]),
        }.get(kind, boxes)
        found = found + rng.normal(0, 1, found.shape)
        shared = {"image_id": image, "category_id": 1}
        objects += [shared | {"bbox": box} for box in boxes.round(2).tolist()]
        results += [shared | {"bbox": b, "score": rng.random()} for b in found.round(2).tolist()]
    size = {"width": width, "height": width}
    document = {
        "images": [{"id": n, "file_name": f"{n}.jpg", **size} for n in range(1, images + 1)],
        "annotations": [{"id": n, "area": 1, "iscrowd": 0, **r} for n, r in enumerate(objects, 1)],
        "categories": [{"id": 1, "name": "cell"}],
    }
    (folder / "val.json").write_text(json.dumps(document))
    (folder / "results.json").write_text(json.dumps(results))


def measure(images, count, kind):
    with tempfile.TemporaryDirectory() as folder:
        # In a process of its own, since a child's peak memory includes its parent's.
        subprocess.run([sys.executable, __file__, folder, str(images), str(count), kind])
        words = "-m detsan check val.json --no-images --predictions results.json".split()
        with open(Path(folder, "output"), "w+") as output:
            child = subprocess.Popen(
                [sys.executable, *words], cwd=folder, stdout=output, stderr=output
            )
            usage = os.wait4(child.pid, 0)[2]
            output.seek(0)
            result = next(line for line in output if "box AP" in line or "cannot be scored" in line)
    cost = f"{usage.ru_utime + usage.ru_stime:6.1f} s {usage.ru_maxrss / 1024:6.0f} MB"
    print(f"{images:5,} x {count:7,} objects, {kind:23}{cost}  {result.strip()[:50]}", flush=True)


def main():
    measure(5000, 7, "15 detections each")
    measure(100, 300, "1 detection each")
    piles = ["detections in one pile", "objects in one pile"]
    for kind in ["1 detection each", "5 detections each", "given as corners", *piles]:
        for count in (1000, 10_000, 100_000):
            measure(1, count, kind)


if __name__ == "__main__":
    if sys.argv[1:]:
        write_case(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
    else:
        main()
