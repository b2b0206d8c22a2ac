"""The trace follows pixels through valid pipelines, and names what is wrong with faulty ones."""

import copy
import multiprocessing
import random
import tempfile
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageOps
from scripts import run_script
from torchvision import io, ops
from torchvision.transforms import ColorJitter, GaussianBlur, RandomHorizontalFlip
from trace_kit import COUNT, HEIGHT, WIDTH, Scenes, trace

from detsan.sanitizer.trace import reloading

pytestmark = pytest.mark.slow  # each forks a dozen times


@pytest.fixture(autouse=True)
def _all_samples(monkeypatch):
    monkeypatch.setattr(reloading, "_BUDGET_S", 30)


def mirrored(boxes, width=WIDTH):
    return np.column_stack([width - boxes[:, 2], boxes[:, 1], width - boxes[:, 0], boxes[:, 3]])


def flipped(data, index, coin=None):
    image, boxes = data.read(index)
    if (random.random() if coin is None else coin) < 0.5:
        return ImageOps.mirror(image), mirrored(boxes)
    return image, boxes


def letterboxed(data, index, scales=True, shifts=True):
    image, boxes = data.read(index)
    canvas = Image.new("RGB", (96, 112), "gray")
    canvas.paste(image.resize((96, 72)), (0, 20))
    return canvas, boxes * (0.8 if scales else 1) + np.multiply((0, 20, 0, 20), shifts)


def cropped(data, index):
    image, boxes = data.read(index)
    x, y = random.randrange(30), random.randrange(20)
    boxes = (boxes - (x, y, x, y)).clip(0, (90, 70, 90, 70))
    return image.crop((x, y, x + 90, y + 70)), boxes[(boxes[:, 2:] > boxes[:, :2]).all(1)]


def mosaic(data, index, others=None):
    canvas, boxes = Image.new("RGB", (2 * WIDTH, 2 * HEIGHT)), []
    for n, each in enumerate(others or [index, *random.sample(range(COUNT), 3)]):
        image, found = flipped(data, each)
        canvas.paste(image, corner := (n % 2 * WIDTH, n // 2 * HEIGHT))
        boxes.append(found + corner * 2)
    return canvas, np.vstack(boxes)


def mixup(data, index):
    (one, boxes), (other, more) = flipped(data, index), flipped(data, random.randrange(COUNT))
    return Image.blend(one, other, 0.4), np.vstack([boxes, more])


def warped(data, index, moves_boxes=True):
    image, boxes = data.read(index)
    matrix = np.vstack(
        [cv2.getRotationMatrix2D((60, 45), random.uniform(20, 30), 0.9), [6e-4, 0, 1]]
    )
    corners = cv2.perspectiveTransform(boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2), matrix)
    moved = np.hstack([corners.min(1), corners.max(1)])
    return cv2.warpPerspective(np.array(image), matrix, image.size), moved if moves_boxes else boxes


def recolored(data, index):
    image, boxes = flipped(data, index)
    image = GaussianBlur(3)(ColorJitter(0.4, 0.4, 0.4, 0.1)(image))
    pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255
    return (pixels + 0.02 * torch.randn_like(pixels) - 0.45) / 0.22, boxes


def recolored_in_place(data, index):
    image, boxes = letterboxed(data, index)
    return ColorJitter(0.3, 0.3)(image), boxes


def with_own_generator(data, index):
    return flipped(data, index, vars(data).setdefault("rng", random.Random(1)).random())


def cached(data, index):
    cache = vars(data).setdefault("cache", {})
    if index not in cache:
        cache[index] = data.read(index)
    return cache[index]


def beside_a_cached_image(data, index):
    """As in Ultralytics' mosaic, whose other images were read earlier."""
    canvas = Image.new("RGB", (2 * WIDTH, HEIGHT), "gray")
    ImageDraw.Draw(canvas).rectangle((130, 10, 230, 80), "white")
    image, boxes = data.read(index)
    canvas.paste(image)
    return canvas, np.vstack([boxes[:1], [130, 10, 230, 80]])


def converted(convert):
    def pipeline(data, index):
        image, boxes = flipped(data, index)
        return image, convert(torch.from_numpy(boxes))

    return pipeline


SIZE = torch.tensor([WIDTH, HEIGHT, WIDTH, HEIGHT])
VALID = {
    "flip": flipped,
    "letterbox": letterboxed,
    "crop": cropped,
    "mosaic": mosaic,
    "mosaic of one file": lambda data, index: mosaic(data, index, [index] * 4),
    "mixup": mixup,
    "rotation and perspective": warped,
    "colors, blur and noise": recolored,
    "own generator": with_own_generator,
    "unseeded generator": lambda data, index: flipped(
        data, index, np.random.default_rng().random()
    ),
    "cache": cached,
    "a part from a cache": beside_a_cached_image,
    "a box of the whole image": lambda data, index: (
        data.read(index)[0],
        data.boxes[index] if index % 2 else np.float32([[0, 0, WIDTH, HEIGHT]]),
    ),
    "a class left out": converted(lambda boxes: boxes[:1]),
    "OpenCV": lambda data, index: (cv2.imread(data.files[index]), data.boxes[index]),
    "OpenCV from memory": lambda data, index: (
        cv2.imdecode(np.fromfile(data.files[index], np.uint8), cv2.IMREAD_COLOR),
        data.boxes[index],
    ),
    "torchvision": lambda data, index: (
        io.decode_image(data.files[index]) / 255,
        data.boxes[index],
    ),
}


def assert_holds(result, ending="as x1, y1, x2, y2 in pixels"):
    assert (result.proof.status, result.findings) == ("ok", []), result.proof
    assert result.proof.text.endswith(ending)


@pytest.mark.parametrize("name", VALID)
def test_a_valid_pipeline_holds(name):
    assert_holds(trace(Scenes(VALID[name])))


@pytest.mark.parametrize(
    ("convert", "name"),
    [
        (lambda b: ops.box_convert(b, "xyxy", "cxcywh") / SIZE, "cx, cy, w, h in 0..1"),
        (lambda b: ops.box_convert(b, "xyxy", "xywh"), "x, y, w, h in pixels"),
        (lambda b: b[:, [1, 0, 3, 2]], "y1, x1, y2, x2 in pixels"),
    ],
)
def test_it_gives_the_true_box_format(convert, name):
    assert_holds(trace(Scenes(converted(convert))), name)


def from_id_map(data, index, flips_boxes=True):
    image = Image.open(data.files[index]).convert("RGB")
    ids = np.array(Image.open(f"data/masks/{index}.png"))
    masks = torch.from_numpy(ids[:, ::-1].copy() if flips_boxes else ids) == torch.tensor(
        [[[1]], [[2]]]
    )
    return ImageOps.mirror(image), {"boxes": ops.masks_to_boxes(masks), "masks": masks}


@pytest.mark.parametrize("form", ["yolo", "voc", "csv", "masks"])
def test_it_reads_each_format(form):
    assert_holds(trace(Scenes(from_id_map if form == "masks" else flipped, form)))


def test_it_works_in_workers():
    assert_holds(trace(Scenes(flipped), num_workers=1))


def cropped_by_pixels(data, index):
    image, boxes = data.read(index)
    x = 1 + int(np.array(image).sum()) % 14
    return image.crop((x, 0, WIDTH, HEIGHT)), boxes - (x, 0, x, 0)


DOUBTFUL = {
    "jitter": converted(lambda boxes: boxes + 3 * torch.randn_like(boxes)),
    "margins": converted(lambda boxes: boxes + torch.tensor([-5, -5, 5, 5])),
    "cells of a grid": converted(lambda boxes: boxes / 4),
    "thousandths": converted(lambda boxes: 1000 * boxes / SIZE),
    "targets of its own": converted(lambda b: torch.cat([b, b.flip(1).sort().values / 3, b / 2])),
    "a crop by the pixels": cropped_by_pixels,
    "standardizing each image": lambda data, index: (
        F.instance_norm(io.decode_image(data.files[index])[None] / 255)[0],
        data.boxes[index],
    ),
}


@pytest.mark.parametrize("name", DOUBTFUL)
def test_a_doubtful_result_is_no_finding(name):
    result = trace(Scenes(DOUBTFUL[name]))
    assert (result.proof.status, result.findings) == ("not made", [])


def flips_only_the_image(data, index):
    image, boxes = data.read(index)
    return RandomHorizontalFlip(0.6)(image), boxes


def flips_as_sizes(data, index):
    image, boxes = data.read(index)
    if index % 2:
        boxes[:, [0, 2]] = mirrored(boxes)[:, [0, 2]] - (boxes[:, 2:3] - boxes[:, :1])
        return ImageOps.mirror(image), boxes
    return image, boxes


FAULTY = {
    "the image was flipped, and its boxes were not": flips_only_the_image,
    "the boxes were flipped": lambda data, n: (data.read(n)[0], mirrored(data.boxes[n])),
    "still in the file's pixels": lambda data, n: (
        data.read(n)[0].resize((160, 160)),
        data.boxes[n],
    ),
    "were not shifted": lambda data, n: letterboxed(data, n, shifts=False),
    "was rotated": lambda data, n: warped(data, n, moves_boxes=False),
    "by another factor": lambda data, n: (data.read(n)[0].resize((96, 96)), data.boxes[n] * 0.8),
    "of another image": lambda data, n: (data.read(n)[0], data.boxes[n - 1]),
    "rotated, and its": lambda data, n: (data.read(n)[0].rotate(180), data.boxes[n]),
    "converted as if": converted(lambda boxes: ops.box_convert(boxes, "xywh", "xyxy")),
    "moved to another place": flips_as_sizes,
}


@pytest.mark.parametrize("cause", FAULTY)
def test_a_fault_is_explained(cause):
    result = trace(Scenes(FAULTY[cause]))
    assert result.proof.status == "failed", result.proof
    (finding,) = result.findings
    assert (finding.rule, finding.phase) == ("box-misplaced", "train")
    assert cause in finding.message
    assert finding.samples[0].file == f"data/images/{finding.samples[0].index}.png"
    assert result.pictures[0].startswith("data:image/")
    if FAULTY[cause] is flips_only_the_image:
        assert finding.location.function == "flips_only_the_image"
        assert finding.notes == ("The image was flipped by RandomHorizontalFlip.",)


def with_masks(change):
    def pipeline(data, index):
        image, boxes = data.read(index)
        masks = [Image.new("1", image.size) for _ in boxes]
        for mask, (x1, y1, x2, y2) in zip(masks, boxes.tolist(), strict=True):
            ImageDraw.Draw(mask).polygon([x1, y1, x2, y1, x1, y2], 1)
        target = {"boxes": mirrored(boxes), "masks": change(np.array(masks))}
        return ImageOps.mirror(image), target

    return pipeline


def test_masks_that_move_with_their_image_hold():
    assert_holds(trace(Scenes(with_masks(lambda masks: masks[:, ::2, ::-2]))))


@pytest.mark.parametrize(
    ("change", "cause"),
    [(lambda m: m, "its masks were not"), (lambda m: m[::-1, :, ::-1], "order")],
)
def test_masks_that_do_not_are_found(change, cause):
    (finding,) = trace(Scenes(with_masks(change))).findings
    assert finding.rule == "mask-misplaced"
    assert cause in finding.message


def with_keypoints(change, flips=True):
    def pipeline(data, index):
        (image, boxes), (_, plain) = flipped(data, index, flips and index % 2), data.read(index)
        points, unmoved = (np.stack([b[:, :2] + 2, b[:, 2:] - 2], 1) for b in (boxes, plain))
        target = {"boxes": boxes * 2, "keypoints": change(points * 2, unmoved * 2, boxes * 2)}
        return image.resize((2 * WIDTH, 2 * HEIGHT)), target

    return pipeline


@pytest.mark.parametrize(
    "change",
    [
        lambda points, *_: points / (2 * WIDTH, 2 * HEIGHT),
        lambda points, _, boxes: points - boxes[:, None, :2],
        lambda points, unmoved, _: np.pad(unmoved, ((0, 0), (0, 0), (0, 1))),  # none is labeled
    ],
)
def test_keypoints_that_move_with_their_image_hold(change):
    assert_holds(trace(Scenes(with_keypoints(change))))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda _, unmoved, __: unmoved, "were flipped, and its keypoints were not"),
        (lambda points, *_: points[::-1], "in another order"),
        (lambda points, *_: points / 2, "were resized, and its keypoints were not"),
    ],
)
def test_keypoints_that_do_not_are_found(change, cause):
    (finding,) = trace(Scenes(with_keypoints(change))).findings
    assert finding.rule == "keypoint-misplaced"
    assert cause in finding.message


def squashed(data, index):
    image, boxes = data.read(index)
    return image.resize((HEIGHT, HEIGHT)), boxes * (HEIGHT / WIDTH, 1, HEIGHT / WIDTH, 1)


def in_bgr(data, index, order=(2, 1, 0)):
    image, boxes = data.read(index)
    return np.array(image)[..., list(order)], boxes


def standardized(data, index):
    image, boxes = data.read(index)
    return (np.array(image) - (120, 60, 30)) / (0.2, 0.3, 0.5), boxes


@pytest.mark.parametrize(
    ("train", "val", "message", "decided"),
    [
        (flipped, in_bgr, "trained on RGB images, and validated on BGR images", 2),
        (squashed, letterboxed, "training images are squashed, and the validation images keep", 2),
        (flipped, letterboxed, None, 2),
        (recolored_in_place, standardized, None, 2),
        (lambda data, n: in_bgr(data, n, (2, 1, 0) if n % 2 else (0, 1, 2)), in_bgr, None, 1),
    ],
)
def test_the_files_show_how_each_side_is_preprocessed(train, val, message, decided):
    data = Scenes(train)
    other = copy.copy(data)
    other.pipeline, other.name = val, "val"
    result = trace(data, val=other)
    assert [message in finding.message for finding in result.findings] == [True] * bool(message)
    assert len(result.decided) == decided


def resized(x=1.1, y=1.2):
    def step(images, targets):
        scaled = [{**t, "boxes": t["boxes"] * torch.tensor([x, y, x, y])} for t in targets]
        return F.interpolate(torch.stack(images), (108, 132), mode="bilinear"), scaled

    return step


def test_a_resize_after_the_loader_holds():
    assert_holds(trace(Scenes(flipped), resized()))


@pytest.mark.parametrize("step", [resized(x=1.2), resized(1, 1)])
def test_a_wrong_scale_after_the_loader_is_found(step):
    (finding,) = trace(Scenes(flipped), step).findings
    assert "by another factor" in finding.message
    assert finding.location.function == "trace"


def test_boxes_that_are_fixed_after_the_loader_hold():
    def scale(images, targets):
        return images, [{**t, "boxes": t["boxes"] * 2} for t in targets]

    data = Scenes(lambda data, n: (data.read(n)[0].resize((240, 180)), data.boxes[n]))
    assert_holds(trace(data, scale))


def test_boxes_that_may_be_fixed_for_a_loss_function_are_no_finding():
    def pipeline(data, index):
        return data.read(index)[0].resize((240, 180)), {"boxes": data.boxes[index], "scale": 2.0}

    result = trace(Scenes(pipeline), lambda images, targets: (images,))
    assert (result.proof.status, result.findings) == ("not made", [])


def test_targets_in_another_order_after_the_loader_are_found():
    data = Scenes(lambda data, index: data.read(index))
    (finding,) = trace(data, lambda images, targets: (images, targets[::-1])).findings
    assert "of another image" in finding.message


def test_images_that_were_shrunk_on_disk_are_no_finding():
    data = Scenes(lambda data, n: (data.read(n)[0], data.boxes[n] * (0.5 if n % 2 else 1)), "csv")
    for file in data.files[1::2]:
        Image.open(file).reduce(2).save(file)
    assert trace(data).findings == []


def test_validation_may_keep_its_boxes_in_the_files_pixels():
    data = Scenes(FAULTY["still in the file's pixels"])
    assert_holds(trace(data, trains=False), "in pixels of their files")


@pytest.mark.parametrize(
    ("pipeline", "fixed_truth", "rules"),
    [
        (flipped, True, ["evaluation-augmented"]),
        (cropped, True, ["evaluation-augmented"]),
        (flipped, False, []),
        (flips_only_the_image, False, ["evaluation-augmented"]),
        (letterboxed, True, []),
        (recolored_in_place, True, []),
        (lambda data, index: flipped(data, index, index % 2), True, []),  # a test-time flip
    ],
)
def test_random_validation_needs_a_ground_truth_that_moves_along(pipeline, fixed_truth, rules):
    result = trace(Scenes(pipeline), trains=False, fixed_truth=fixed_truth)
    assert [finding.rule for finding in result.findings] == rules


def test_annotations_that_the_script_never_opened_are_not_used():
    data = Scenes(flips_only_the_image)
    data.annotation_files = []
    assert "opened no annotation file" in trace(data).proof.text


def test_a_second_load_changes_nothing_that_the_run_shares():
    loads, numbers = multiprocessing.get_context("fork").Value("i", 0), []
    Path("numbers").write_bytes(bytes(range(255)))

    def counting(data, index):
        with loads.get_lock():
            loads.value += 1
        numbers.append(file.read(1)[0])
        return data.read(index)

    with open("numbers", "rb", buffering=0) as file:
        assert_holds(trace(Scenes(counting)))
        assert (loads.value, numbers, file.tell()) == (COUNT, list(range(COUNT)), COUNT)


@pytest.mark.parametrize("folder", [".", "/dev/shm"])
def test_a_second_load_cannot_write_a_file(folder):
    def logging(data, index):
        with open(log.name, "a") as file:
            file.write(".")
        return data.read(index)

    with tempfile.NamedTemporaryFile(dir=folder) as log:
        assert trace(Scenes(logging)).proof.status == "not made"
        assert Path(log.name).read_text() == "." * COUNT


SCRIPT = """
    import copy, torch
    from pycocotools.coco import COCO
    from torchvision.transforms import RandomHorizontalFlip
    from trace_kit import Model, Scenes, as_lists

    def pipeline(data, index):
        image, boxes = data.read(index)
        return RandomHorizontalFlip(0.6)(image), boxes

    def flipped(data, index):
        image, boxes = data.read(index)
        if flips := int(torch.rand(()) < 0.5):
            boxes[:, [0, 2]] = image.width - boxes[:, [2, 0]]
        return RandomHorizontalFlip(flips)(image), boxes

    torch.manual_seed(0)
    data, model = Scenes(pipeline), Model()
    truth = COCO("data/coco.json")
    truth.dataset["info"] = {}
    for images, _ in torch.utils.data.DataLoader(data, 4, collate_fn=as_lists, num_workers=1):
        model(images).backward()
    val = copy.copy(data)
    val.split, val.pipeline = "val", flipped
    for images, _ in torch.utils.data.DataLoader(val, 8, collate_fn=as_lists):
        model.eval()(images)
    truth.loadRes([{"image_id": 0, "category_id": 1, "bbox": [1, 1, 9, 9], "score": 1}])
"""


def test_a_run_ends_with_its_proof_and_the_page_shows_it(tmp_path):
    outcome = run_script(tmp_path, SCRIPT, "--html", "run.html", "--ignore", "split-leak")
    rules = [finding.rule for finding in outcome.report.findings]
    assert (outcome.status, rules) == (0, ["box-misplaced", "evaluation-augmented"])
    assert outcome.report.summary["proofs"][0]["status"] == "failed"
    assert "detsan: data      FAILED    in " in outcome.err
    assert 'alt="A sample of the data proof' in (tmp_path / "run.html").read_text()
