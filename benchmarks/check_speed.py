"""Measures the time and memory of `detsan check`, against baselines.

python benchmarks/check_speed.py coco     # --no-images, against pycocotools and hotcoco
python benchmarks/check_speed.py yolo     # --quick, against a bare loop over the headers

Each also runs at a tenth of the size, to show how the cost grows. Every figure is for a new
process, imports included, and is the minimum over `--repeats`. hotcoco is timed if `--hotcoco`
names a Python that has it. The data is generated once, into `--folder`.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

COCO_ANNOTATIONS, COCO_IMAGES, COCO_CLASSES = 860_000, 118_000, 80
YOLO_IMAGES = 5_000
WIDTH, HEIGHT = 640, 480

PYCOCOTOOLS = "import sys; from pycocotools.coco import COCO; COCO(sys.argv[1])"
HOTCOCO = "import sys; from hotcoco import COCO; COCO(sys.argv[1]).healthcheck()"
HEADER_LOOP = """
import sys
from pathlib import Path
from PIL import Image

for path in Path(sys.argv[1]).glob("images/*/*.jpg"):
    with Image.open(path) as image:
        image.size, image.getexif().get(274)
    with open(str(path).replace("images", "labels").replace(".jpg", ".txt")) as labels:
        [[float(word) for word in line.split()] for line in labels]
"""


def coco_annotation(rng, number, images):
    """As in COCO 2017: about 28 points per object, to two decimals, and one crowd in a hundred."""
    size = np.exp(rng.uniform(0.5, 5.5) + rng.uniform(-0.4, 0.4, 2))  # 1 to 365 pixels
    corner = rng.uniform(0, 1, 2) * ((WIDTH, HEIGHT) - size)
    crowd = number % 100 == 0
    if crowd:
        (x, y), (width, height) = corner, size = corner.astype(int), size.astype(int)
        runs = [x * HEIGHT + y, *[height, HEIGHT - height] * (width - 1), height]
        counts = [*map(int, runs), int(WIDTH * HEIGHT - sum(runs))]
        segmentation = {"counts": counts, "size": [HEIGHT, WIDTH]}
    else:
        angles = np.linspace(0, 2 * np.pi, 4 + int(rng.exponential(24)), endpoint=False)
        points = (corner + size / 2 * (1 + np.c_[np.cos(angles), np.sin(angles)])).round(2)
        corner, size = points.min(0), np.ptp(points, axis=0)
        segmentation = [points.ravel().tolist()]
    return {
        "segmentation": segmentation,
        "area": float(size.prod() * 0.78),
        "iscrowd": int(crowd),
        "image_id": int(rng.integers(images)) + 1,
        "bbox": np.r_[corner, size].round(2).tolist(),
        "category_id": int(rng.integers(COCO_CLASSES)) + 1,
        "id": number,
    }


def write_coco(folder, share):
    rng, count = np.random.default_rng(0), round(COCO_IMAGES * share)
    images = [
        {"license": 1, "file_name": f"{n:012}.jpg", "height": HEIGHT, "width": WIDTH, "id": n}
        for n in range(1, count + 1)
    ]
    categories = [{"id": n, "name": f"class {n}"} for n in range(1, COCO_CLASSES + 1)]
    with (folder / "instances_train.json").open("w") as file:
        file.write(json.dumps({"images": images, "categories": categories})[:-1])
        for number in range(1, round(COCO_ANNOTATIONS * share) + 1):
            file.write("," if number > 1 else ',"annotations":[')
            file.write(json.dumps(coco_annotation(rng, number, count), separators=(",", ":")))
        file.write("]}")


def write_yolo(folder, share):
    """Distinct images with seven boxes each, a fifth of them for validation."""
    rng = np.random.default_rng(0)
    for number in range(round(YOLO_IMAGES * share)):
        split = "train" if number % 5 else "val"
        for kind in ("images", "labels"):
            (folder / kind / split).mkdir(parents=True, exist_ok=True)
        patches = Image.fromarray(rng.integers(0, 256, (48, 64, 3), np.uint8))
        picture = patches.resize((WIDTH, HEIGHT), Image.Resampling.NEAREST)
        picture.save(folder / f"images/{split}/{number:06}.jpg")
        centers, sizes = rng.uniform(0.2, 0.8, (7, 2)), rng.uniform(0.02, 0.4, (7, 2))
        rows = np.c_[rng.integers(0, 3, 7), centers, sizes]
        np.savetxt(folder / f"labels/{split}/{number:06}.txt", rows, "%d %.6f %.6f %.6f %.6f")
    (folder / "data.yaml").write_text("train: images/train\nval: images/val\nnames: [a, b, c]\n")


def generated(write, size, folder):
    """Return `folder`, which `write` fills the first time."""
    if not folder.exists():
        partial = Path(tempfile.mkdtemp(dir=folder.parent))
        # A child's peak memory starts from its parent's, so this process must stay small.
        writer = multiprocessing.Process(target=write, args=(partial, size))
        writer.start()
        writer.join()
        if writer.exitcode:
            sys.exit(f"could not generate {folder}")
        partial.rename(folder)
    return folder


def measure(command):
    """Return the CPU seconds and peak megabytes of one process, started with no cache."""
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile("w+") as output:
        environment = os.environ | {"XDG_CACHE_HOME": cache}
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            output.seek(0)
            sys.exit(f"{command} failed:\n{output.read()}")
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * bytes_per_unit / 1e6


def compare(title, commands, repeats):
    """Print each command's cost relative to the first. Runs alternate, to even out the noise."""
    rounds = [[measure(command) for command in commands.values()] for _ in range(repeats)]
    least = np.min(rounds, axis=0)
    print(f"\n{title:<44}{'CPU s':>8}{'ratio':>8}{'peak MB':>9}")
    for name, (seconds, megabytes) in zip(commands, least, strict=True):
        print(f"{name:<44}{seconds:>8.2f}{seconds / least[0, 0]:>8.2f}{megabytes:>9,.0f}")


def check(*arguments):
    return [sys.executable, "-m", "detsan", "check", *arguments]


def coco(share, options):
    file = generated(write_coco, share, options.folder / f"coco-{share:g}") / "instances_train.json"
    commands = {
        "pycocotools, loading only": [sys.executable, "-c", PYCOCOTOOLS, file],
        "detsan check --no-images": check("--no-images", file),
    }
    if options.hotcoco:
        commands["hotcoco, loading and healthcheck"] = [options.hotcoco, "-c", HOTCOCO, file]
    title = f"{COCO_ANNOTATIONS * share:,.0f} annotations, {file.stat().st_size / 1e6:.0f} MB"
    compare(title, commands, options.repeats)


def yolo(share, options):
    folder = generated(write_yolo, share, options.folder / f"yolo-{share:g}")
    commands = {
        "a loop over headers and labels": [sys.executable, "-c", HEADER_LOOP, folder],
        "detsan check --quick": check("--quick", folder),
        "detsan check": check(folder),
    }
    compare(f"{YOLO_IMAGES * share:,.0f} images", commands, options.repeats)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmark", choices=["coco", "yolo"])
    parser.add_argument("--shares", type=float, nargs="+", default=[0.1, 1], help="of full size")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--hotcoco", metavar="PYTHON")
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "check-speed"))
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for share in options.shares:
        {"coco": coco, "yolo": yolo}[options.benchmark](share, options)
