"""What `fix --to` writes for pycocotools, Ultralytics and YOLOv5, including keypoints."""

import json

import numpy as np
import pytest
import tifffile
import yaml
from dataset_files import (
    HEIGHT,
    ROW,
    WIDTH,
    annotation,
    id_map,
    photo,
    save,
    voc_object,
    write,
    write_coco,
    write_masks,
    write_voc,
    write_yolo,
)
from PIL import Image
from pycocotools.coco import COCO

import detsan
from detsan.datasets import limits, read_pixels
from detsan.datasets.formats.masks import id_maps
from detsan.datasets.keypoints import Skeleton

NAMES = ["nose", "left_ear", "right_ear"]
POINTS = [16, 12, 2, 24, 18, 1, 0, 0, 0]
POSE = "train: images/train\nnames: [cat]\nkpt_shape: "


def write_poses(root, annotations, *categories):
    file = write_coco(root, annotations, categories={1: "cat", 2: "bird"})
    document = json.loads(file.read_text())
    for category, fields in zip(document["categories"], categories, strict=False):
        category |= fields
    write(file, json.dumps(document))


def convert(source, to):
    """Return the copy's folder, and what is said about keypoints, masks and images."""
    out = source.with_name(f"{source.name}-{to}")
    changes = detsan.fix(source, out=out, to=to).changes
    usual = ("fill in", "write the dataset", "renumber")
    return out, [change.action for change in changes if not change.action.startswith(usual)]


def keypoints_in(out):
    return [row.split()[5:] for row in (out / "labels/train/a.txt").read_text().splitlines()]


def test_keypoints_go_to_yolo_and_back(source):
    write_poses(source, [annotation(keypoints=POINTS)], {"keypoints": NAMES, "skeleton": [[1, 2]]})
    out, actions = convert(source, "yolo")
    assert actions == ["leave out the masks", "leave out the skeleton"]
    config = yaml.safe_load((out / "data.yaml").read_text())
    assert (config["kpt_shape"], config["flip_idx"]) == ([3, 3], [0, 2, 1])
    assert list(map(float, keypoints_in(out)[0])) == [0.25, 0.25, 2, 0.375, 0.375, 1, 0, 0, 0]

    back, actions = convert(out, "coco")
    coco = COCO(back / "annotations/instances_train.json")
    assert (coco.anns[1]["keypoints"], coco.anns[1]["num_keypoints"]) == (POINTS, 2)
    assert (coco.cats[1]["keypoints"], actions) == (NAMES, [])


def test_keypoints_that_yolo_cannot_hold_are_listed(source):
    others = [
        {"keypoints": [16, 12, 2, 99, 18, 1, 0, 0, 0]},
        {"keypoints": [16, 12, 2], "bbox": [1, 1, 9, 9]},
        {"keypoints": [16, 12, 2], "category_id": 2},
        {"bbox": [30, 30, 9, 9]},
    ]
    write_poses(source, [annotation(segmentation=[], **f) for f in others], {"keypoints": NAMES})
    out, actions = convert(source, "yolo")
    assert actions == [
        "mark keypoints as unlabeled",
        "leave out an object's keypoints",
        "add unlabeled keypoints",
        "write no flip_idx",
    ]
    assert ["".join(row[2::3]) for row in keypoints_in(out)] == ["200", "000", "200", "000"]


@pytest.mark.parametrize(
    ("keypoints", "said"),
    [([], []), ([0, 0, 0], []), ([16, 12], ["leave out an object's keypoints"])],
)
def test_masks_stay_if_no_keypoint_is_usable(source, keypoints, said):
    write_poses(source, [annotation(keypoints=keypoints)])
    out, actions = convert(source, "yolo")
    assert (actions, "kpt_shape" in (out / "data.yaml").read_text()) == (said, False)


@pytest.mark.parametrize(
    ("shape", "values", "expected", "said"),
    [
        ("[2, 2]", ".25 .25 -1 -1", [16, 12, 2, 0, 0, 0], []),
        ("[1, 3]", "1.25 .25 1.0", [80, 12, 1], []),
        ("[2, 2]\nflip_idx: [1, 0]", "0 0 0 0", [0] * 6, ["leave out flip_idx"]),
        ("[1, 3]", "16 12 2", [0, 0, 0], ["leave out an object's keypoints"]),
    ],
)
def test_pose_rows_become_coco_keypoints(source, shape, values, expected, said):
    write_yolo(source, {"train/a": f"{ROW} {values}"}, POSE + shape)
    out, actions = convert(source, "coco")
    entry = COCO(out / "annotations/instances_train.json").anns[1]
    assert (entry["keypoints"], entry["bbox"], actions) == (expected, [24, 18, 16, 12], said)


@pytest.mark.parametrize(
    ("names", "order"),
    [
        ("L_Eye R_Eye leg", (1, 0, 2)),
        ("topLeft cleft topRight", (2, 1, 0)),
        ("left_eye nose", ()),
        ("head tail", ()),
    ],
)
def test_a_flip_order_is_known_only_from_pairs_of_names(names, order):
    assert Skeleton(3, tuple(names.split())).mirrored_by_names() == order


@pytest.mark.parametrize("format", ["yolo", "coco"])
def test_coco_has_info(source, format):
    write_yolo(source, {"train/a": ROW}) if format == "yolo" else write_coco(source, [annotation()])
    out, _ = convert(source, "coco")
    assert "info" in json.loads((out / "annotations/instances_train.json").read_text())


def test_yolo_has_only_images_that_ultralytics_loads_and_a_path_for_yolov5(source):
    files = ["a.jpg", "b.ppm", "c.gif", "d.jfif", "e.tif", ".f.png", "g"]
    write_coco(source, [annotation(image_id=n + 1) for n in range(len(files))], files=files[:1])
    document = json.loads((file := source / "annotations/instances_train.json").read_text())
    for number, name in enumerate(files[1:], 2):
        noise = np.random.default_rng(number).integers(0, 256, (HEIGHT, WIDTH), np.uint8)
        pixels = Image.fromarray(noise.astype(np.float32) if name == "e.tif" else noise)
        save(source / "train" / name, pixels, format="PNG" if name == "g" else None)
        document["images"].append(
            document["images"][0] | {"id": number, "file_name": f"../train/{name}"}
        )
    write(file, json.dumps(document))
    out, actions = convert(source, "yolo")
    copies = sorted((out / "images/train").iterdir())
    assert " ".join(path.name for path in copies) == "a.jpg b.png c.png d.jpg e.png f.png g.png"
    for name, copy in zip(files, copies, strict=True):
        assert np.array_equal(read_pixels(source / "train" / name), read_pixels(copy))
    assert len(actions) == len(files) - 1
    assert yaml.safe_load((out / "data.yaml").read_text())["path"] == out.as_posix()


def test_a_conversion_that_loses_bits_says_so(source):
    write_coco(source, [annotation()], files=["a.ppm"])
    noise = np.random.default_rng(0).bytes(6 * WIDTH * HEIGHT)
    write(source / "train/a.ppm", b"P6 %d %d 65535\n%b" % (WIDTH, HEIGHT, noise))
    assert convert(source, "yolo")[1] == ["reduce an image to one plane of 8-bit RGB"]


def test_coco_keeps_a_tiff_that_pillow_cannot_open_and_says_so(source):
    for name in "ab":
        save(source / f"images/{name}.tif", np.zeros((HEIGHT, WIDTH), np.uint8))
        write(source / f"labels/{name}.txt", ROW)
    tifffile.imwrite(source / "images/a.tif", np.zeros((HEIGHT, WIDTH), np.float64))
    out, actions = convert(source, "coco")
    assert actions == ["keep all of a TIFF's bands and bits"]
    assert (out / "images/unsplit/a.tif").read_bytes() == (source / "images/a.tif").read_bytes()


@pytest.mark.parametrize("to", [None, "coco", "yolo"])
@pytest.mark.parametrize("limit", ["MAX_PIXELS", "MAX_DECODED_BYTES"])
def test_an_image_past_a_limit_is_kept(source, tmp_path, monkeypatch, limit, to):
    monkeypatch.setattr(limits, limit, 3 * HEIGHT * WIDTH)
    write_voc(source, "a", voc_object())
    write_voc(source, "b", voc_object(), width=500, height=400)
    image = photo(source / "JPEGImages/b.jpg", 500, 400)
    if limit == "MAX_DECODED_BYTES":
        image = photo(image.rename(image.with_suffix(".tif")), 500, 400)
    repair = detsan.fix(source, out=tmp_path / "out", to=to, unsafe_fixes=True)
    (copy,) = (tmp_path / "out").rglob(image.name)
    assert copy.read_bytes() == image.read_bytes()
    assert [finding.rule for finding in repair.errors] == ["image-unreadable"]


def test_a_mask_past_a_limit_is_kept(source, repaired, monkeypatch):
    monkeypatch.setattr(id_maps, "MAX_OBJECTS", 1)
    write_masks(source, a=id_map((1, 0, 0)), b=id_map((1, 0, 0), (2, 20, 20)))
    copy = repaired(source)
    assert (copy.touched, copy.left) == ([], ["image-unreadable"])
