"""Measures how the cost of `detsan check` grows on hard inputs, up to ten times the usual size.

python benchmarks/scaling.py                  # all of them
python benchmarks/scaling.py photos frames    # some

Every figure is for a new process, imports included: first with an empty cache, then with the cache
of that run. The frames hold re-encoded copies, so that a search which loses some shows it.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import tifffile
from check_speed import generated
from PIL import Image, ImageDraw

WIDTH, HEIGHT = 640, 480
COPIES = 10  # in each split


def backdrop(seed):
    patches = np.random.default_rng(seed).integers(60, 200, (12, 16, 3), np.uint8)
    return Image.fromarray(patches).resize((WIDTH, HEIGHT))


def frame(number):
    """A fixed backdrop, and one object that is never in the same place twice."""
    picture, place = backdrop(0), number * 1237 % (90 * 65)
    x, y = 2 + place % 90 * 7, 5 + place // 90 * 7
    ImageDraw.Draw(picture).rectangle([x, y, x + 12, y + 12], "white")
    return picture


def slow(number):
    """The object moves by one pixel per frame."""
    picture, (row, x) = backdrop(0), divmod(number, 600)
    ImageDraw.Draw(picture).rectangle([x + 9, row * 60 + 9, x + 39, row * 60 + 39], "white")
    return picture


def still(number):
    """Only the sensor's noise changes, so every frame is a true duplicate."""
    noise = np.random.default_rng(number).integers(0, 8, (HEIGHT, WIDTH, 3), np.uint8)
    return Image.fromarray(np.asarray(backdrop(0)) + noise)


def write_pictures(draw, folder, count):
    """A fifth of the pictures are in val. Each split also gets copies of some in train."""

    def add(split, name, picture, quality=85):
        for kind in ("images", "labels"):
            (folder / kind / split).mkdir(parents=True, exist_ok=True)
        picture.save(folder / f"images/{split}/{name}.jpg", quality=quality)
        (folder / f"labels/{split}/{name}.txt").write_text("0 0.5 0.5 0.2 0.2\n")

    for number in range(count):
        add("train" if number % 5 else "val", number, draw(number))
    for copy in range(COPIES):
        number = copy * (count // 5 // COPIES) * 5
        add("train", f"copy{copy}", draw(number + 1), quality=40)
        add("val", f"copy{copy}", draw(number + 2).resize((480, 360)))


def write_crowd(is_pile, folder, count):
    """Two copies of one image, with boxes that differ a little: in a grid, or all in one place."""
    side, rng = int(count**0.5) + 1, np.random.default_rng(0)
    grid = np.c_[np.arange(count) % side * 10 + 1, np.arange(count) // side * 10 + 1]
    boxes = np.c_[grid, np.full((count, 2), 8)]
    if is_pile:
        boxes = rng.uniform(200, 260, (count, 4))
    picture, images, objects = backdrop(0).resize((side * 10,) * 2), [], []
    for image, name in enumerate(["a.jpg", "b.jpg"], 1):
        picture.save(folder / name)
        images.append({"id": image, "file_name": name, "width": side * 10, "height": side * 10})
        for box in (boxes + rng.uniform(0, 0.4, boxes.shape)).round(2).tolist():
            own = {"id": len(objects) + 1, "image_id": image, "bbox": box, "area": box[2] * box[3]}
            objects.append(own | {"category_id": 1, "iscrowd": 0})
    document = {"images": images, "annotations": objects, "categories": [{"id": 1, "name": "cell"}]}
    (folder / "instances.json").write_text(json.dumps(document))


def write_ids(folder, count):
    """One mask, whose objects are squares of 4 pixels with a color each."""
    side = int(count**0.5) + 1
    ids = np.arange(side * side, dtype="<u4").reshape(side, side, 1)
    colors = np.where(ids <= count, ids, 0).astype("<u4").view(np.uint8)[..., :3]
    mask = Image.fromarray(colors.repeat(4, 0).repeat(4, 1))
    for kind, picture in (("masks", mask), ("images", backdrop(0).resize(mask.size))):
        (folder / kind).mkdir()
        picture.save(folder / kind / "a.png", compress_level=1)


def write_stack(folder, count):
    """One compressed stack of planes with a megapixel each."""
    for kind in ("images", "labels"):
        (folder / kind).mkdir()
    planes = (np.zeros((1024, 1024), np.uint16) for _ in range(count))
    shape = (count, 1024, 1024)
    tifffile.imwrite(folder / "images/a.tif", planes, shape=shape, dtype="u2", compression="zlib")
    (folder / "labels/a.txt").write_text("0 0.5 0.5 0.2 0.2\n")


INPUTS = {  # how to write it, its usual size, and whether to write the page too
    "photos": (partial(write_pictures, backdrop), 400, False),
    "frames": (partial(write_pictures, frame), 400, False),
    "slow": (partial(write_pictures, slow), 400, False),
    "still": (partial(write_pictures, still), 400, False),
    "grid": (partial(write_crowd, False), 30_000, False),
    "pile": (partial(write_crowd, True), 30_000, False),
    "page": (partial(write_crowd, False), 30_000, True),
    "ids": (write_ids, 30_000, False),
    "stack": (write_stack, 200, False),
}


def measure(folder, scratch, with_page):
    """Return the CPU seconds, the peak megabytes and the count of each rule's findings."""
    command = [sys.executable, "-m", "detsan", "check", folder, "--output-format", "json"]
    command += ["--exit-zero", *(["--html", scratch / "page.html"] if with_page else [])]
    environment = os.environ | {"XDG_CACHE_HOME": str(scratch), "OPENBLAS_NUM_THREADS": "1"}
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(
            command, stdout=output, stderr=subprocess.DEVNULL, env=environment
        )
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            sys.exit(f"{command} failed")
        output.seek(0)
        counts = {}
        for finding in json.load(output)["findings"]:
            counts[finding["rule"]] = counts.get(finding["rule"], 0) + finding["count"]
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * bytes_per_unit / 1e6, counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("inputs", nargs="*", metavar="INPUT", help=", ".join(INPUTS))
    parser.add_argument("--times", type=int, nargs="+", default=[1, 10], help="the usual size")
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "scaling"))
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    print(f"{'input':<8}{'size':>9}{'cold s':>8}{'cached s':>10}{'peak MB':>9}  findings")
    for name in options.inputs or INPUTS:
        write, usual, with_page = INPUTS[name]
        for count in (usual * times for times in options.times):
            folder = generated(write, count, options.folder / f"{name}-{count}")
            with tempfile.TemporaryDirectory() as scratch:
                cold, cached = (measure(folder, Path(scratch), with_page) for _ in range(2))
            assert cold[2] == cached[2], "the cache changed the findings"
            found = ", ".join(f"{number:,} {rule}" for rule, number in sorted(cold[2].items()))
            figures = f"{cold[0]:>8.1f}{cached[0]:>10.1f}{cold[1]:>9,.0f}"
            print(f"{name:<8}{count:>9,}{figures}  {found}", flush=True)
