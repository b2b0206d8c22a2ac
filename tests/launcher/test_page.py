"""The page of `--html`. Most runs are watched in this process, with a journal of their own."""

import base64
import io
import math
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from html import unescape
from pathlib import Path
from types import SimpleNamespace

import kit
import numpy as np
import pytest
import torch
import yolo_kit
from browser import opened, visible
from gpu_kit import on_gpu
from PIL import Image
from scripts import BIN, ENVIRONMENT, run_script, write_script
from torch import nn
from torch.utils.data import DataLoader

import detsan
from detsan.findings import Finding
from detsan.sanitizer.previews import page as writer
from detsan.sanitizer.previews.page import without_secrets
from detsan.sanitizer.runtime.journal import Journal
from detsan.sanitizer.runtime.settings import Settings
from detsan.sanitizer.runtime.shared_folder import SharedFolder
from detsan.sanitizer.session import Session

MARKUP = "<img src=x onerror=alert(1)>"
ORANGE = torch.tensor([0.9, 0.5, 0.1])[:, None, None]
MEAN = torch.tensor([0.485, 0.456, 0.406])[:, None, None]
STD = torch.tensor([0.229, 0.224, 0.225])[:, None, None]
CORNERS = torch.tensor([[16.0, 8, 48, 24]])  # in an image of 64 x 32
CENTERS = torch.tensor([[0.5, 0.5, 0.5, 0.5]])
PLACE = [25, 25, 50, 50]  # of both, in percent
LABELS = torch.tensor([1])


@pytest.fixture(autouse=True)
def _apart(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


class Page:
    def __init__(self, path="run.html"):
        self.html = Path(path).read_text()
        self.text = " ".join(unescape(re.sub(r"<[^>]*>", " ", self.html)).split())

    def side(self, name):
        return re.search(rf'<section id="{name}">.*?</section>', self.html, re.S)[0]

    def places(self, name, classes="box target"):
        styles = re.findall(rf'class="{classes}"[^>]*style="([^"]*)"', self.side(name))
        return [[round(float(n)) for n in re.findall(r"-?[\d.]+", style)] for style in styles]

    def colors(self, name):
        """The middle pixel of each picture."""
        urls = re.findall(r'class="input" src="[^,]*,([^"]*)"', self.side(name))
        pictures = [Image.open(io.BytesIO(base64.b64decode(url))) for url in urls]
        return np.array([p.getpixel((p.width // 2, p.height // 2)) for p in pictures]) / 255


def watched(action, processes=1):
    settings, folder = Settings(previews=True), SharedFolder.create()
    Path(MARKUP).touch()  # the title shows only the arguments that are files
    with writer.RunPage(Path("run.html"), ["train.py", MARKUP], folder, settings) as page:
        for _ in range(processes):
            session = Session(settings, Journal(folder))
            try:
                session.start()
                with suppress(detsan.SanitizerError):
                    action()
                session.finish()
            finally:
                session.close()
        findings = session.engine.main_reporter.report.findings
        assert not [f.evidence["traceback"] for f in findings if f.rule == "check-failed"]
        page.finish(detsan.Report(findings, {"processes": 0}), "It ended.", {})
    return Page()


class Model(nn.Module):
    """It takes anything, and in evaluation returns `output`."""

    def __init__(self, output=None):
        super().__init__()
        self.weight, self.output = nn.Parameter(torch.ones(())), output

    def forward(self, *args, **kwargs):
        return self.weight.square() if self.training or self.output is None else self.output


def served(batch, count=1):
    return DataLoader(range(2 * count), 2, collate_fn=lambda _: batch)


def train(model, batches, call=lambda model, batch: model(*batch)):
    for batch in batches:
        call(model.train(), batch).backward()


@torch.no_grad()
def validate(model, batches, call=lambda model, batch: model(batch[0])):
    for batch in batches:
        call(model.eval(), batch)


def pictures(color=ORANGE):
    """Two images of one color, with a black and a white corner."""
    images = color.expand(2, -1, 32, 64).clone()
    images[..., :4, :4], images[..., :4, -4:] = 0, 1
    return images


def dicts(**fields):
    return [{"boxes": CORNERS, "labels": LABELS} | fields] * 2


def detections(score):
    return dicts(scores=torch.tensor([score]))


class Named(kit.Blocks):
    def __init__(self):
        super().__init__(4)
        self.files = [f"data/{MARKUP}{n}.png" for n in range(4)]

    def __getitem__(self, index):
        image, target = super().__getitem__(index)
        target["boxes"][0, 2] += 200 * (index == 1)
        return image, target


def test_the_page_in_a_browser(tmp_path):
    def run():
        model = kit.mask_rcnn()
        kit.fit(model, kit.loader(Named(), shuffle=False))
        validate(model, kit.loader(kit.Blocks(2), shuffle=False))

    watched(run)
    with opened(tmp_path / "run.html") as browser:
        assert MARKUP in visible(browser, "h1")[0].text
        assert browser.execute_script("return [...document.images].every(i => i.naturalWidth)")
        (flagged,) = visible(browser, "figure.flagged")
        assert f"{MARKUP}1.png" in flagged.text
        assert "warning[box-outside-image]" in flagged.text
        assert len(visible(browser, ".faulty")) == 1
        assert len(visible(browser, "#training .mask")) == 12
        training, validation = (
            visible(browser, f"#{n}")[0].rect for n in ("training", "validation")
        )
        assert training["y"] == validation["y"]

        visible(browser, "#validation .pictures")[0].click()
        picture = visible(browser, ".large .input")[0].rect
        assert picture["width"] > validation["width"]
        zoom = picture["width"] / kit.WIDTH
        expected = sorted(kit.Blocks()[0][1]["boxes"][:, 0].tolist())
        for selector in (".large .box.target", ".large .mask.target"):
            lefts = sorted((e.rect["x"] - picture["x"]) / zoom for e in visible(browser, selector))
            assert lefts == pytest.approx(expected, abs=0.5)

        assert visible(browser, ".large .box.prediction")
        visible(browser, "#score")[0].send_keys("\ue010")  # the End key
        assert not visible(browser, ".large .prediction")
        visible(browser, "#masks")[0].click()
        assert not visible(browser, ".large .mask")


@pytest.mark.parametrize(
    ("normalize", "said"),
    [
        (lambda images: images, "1 is white"),
        (lambda images: (255 * images).byte(), "255 is white"),
        (lambda images: ((images - MEAN) / STD).half(), "ImageNet's mean and standard deviation"),
        (lambda images: (2 * images - 1).bfloat16(), "-1..1"),
        (lambda images: 255 * (images - MEAN), "minus ImageNet's mean,"),
        (lambda images: 4000 * images + 1000, "1000 is black and 5000 white"),
    ],
)
def test_normalization_is_undone_and_bgr_is_not(normalize, said):
    def run():
        train(Model(), served((normalize(pictures()), dicts())))
        validate(Model(), served((normalize(pictures().flip(1)), dicts())))

    page = watched(run)
    assert said in page.text
    assert page.colors("training")[0] == pytest.approx([0.9, 0.5, 0.1], abs=0.02)
    assert page.colors("validation")[0] == pytest.approx([0.1, 0.5, 0.9], abs=0.02)
    assert "Clipped" not in page.text


def test_validation_in_another_range_looks_wrong():
    def run():
        train(Model(), served((pictures(), dicts())))
        validate(Model(), served(((255 * pictures()).byte(), dicts())))

    page = watched(run)
    assert page.colors("validation").min() > 0.98
    assert "Dtype float32 uint8 Values 0 to 1 0 to 255" in page.text
    assert "of the values lie past black or white" in page.text


@pytest.mark.parametrize(
    ("images", "said"),
    [
        (pictures(ORANGE[1:2]), "64 x 32, 1 channel"),
        (pictures(ORANGE[1:]), "2 channels (the first is drawn)"),
        (pictures(ORANGE[1:2].repeat(40, 1, 1)), "40 channels (3 are drawn)"),
        (pictures(ORANGE[1:2].repeat(3, 1, 1)).permute(0, 2, 3, 1), "64 x 32, 3 channels"),
        (pictures(ORANGE[1:2]).where(pictures(ORANGE[1:2]) > 0, math.nan), "NaN or infinity in 16"),
    ],
)
def test_unusual_images(images, said):
    page = watched(lambda: train(Model(), served((images, dicts()))))
    assert said in page.text
    assert page.colors("training") == pytest.approx(np.full((2, 3), 0.5), abs=0.02)
    assert page.places("training") == [PLACE] * 2


_ROWS = torch.tensor([[0, 1, 0.5, 0.5, 0.5, 0.5], [1, 1, 0.5, 0.5, 0.5, 0.5]])
_PADDED = torch.tensor([[[16.0, 8, 48, 24, 1], [-1] * 5]] * 2)
_FLAT = {"batch_idx": _ROWS[:, 0], "cls": _ROWS[:, 1:2], "bboxes": _ROWS[:, 2:]}
_SAMPLES = [SimpleNamespace(gt_instances=SimpleNamespace(bboxes=CORNERS, labels=LABELS))] * 2
_INSTANCES = SimpleNamespace(gt_boxes=SimpleNamespace(tensor=CORNERS), gt_classes=LABELS)
LAYOUTS = {
    "yolo table": (pictures(), _ROWS),
    "padded": (pictures(), _PADDED),
    "parallel lists": (list(pictures()), [CORNERS] * 2, [LABELS] * 2),
    "coco records": (pictures(), [[{"bbox": [16, 8, 32, 16], "category_id": 1}]] * 2),
    "detr": (pictures(), dicts(boxes=CENTERS, orig_size=torch.tensor([9, 9]))),
    "ultralytics": ({"img": pictures(), **_FLAT}, "more"),
    "mmdetection": (pictures(), _SAMPLES),
    "detectron2": ([{"image": image, "instances": _INSTANCES} for image in pictures()],),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_has_its_boxes_in_place(layout):
    def run():
        train(Model(), served(LAYOUTS[layout]))
        validate(Model(), served(LAYOUTS[layout]))

    page = watched(run)
    assert page.places("training") == page.places("validation") == [PLACE] * 2


@pytest.mark.parametrize(
    ("prepare", "place"),
    [
        (lambda images: nn.functional.interpolate(images, (48, 96)), PLACE),
        (lambda images: nn.functional.pad(images, (0, 16, 0, 48)), [20, 10, 40, 20]),
    ],
    ids=["resized", "padded"],
)
def test_the_loaders_boxes_follow_what_the_script_does_to_its_images(prepare, place):
    images = pictures() * torch.linspace(0.5, 1, 64)
    batches = served((images, dicts()))
    page = watched(lambda: train(Model(), batches, lambda m, batch: m(prepare(batch[0]))))
    assert page.places("training") == [place] * 2


def test_the_boxes_are_drawn_in_the_format_that_later_batches_show():
    def batch(boxes):
        return pictures(), dicts(boxes=torch.tensor(boxes))

    # The first four batches, which fill the page, would also fit x1, y1, x2, y2.
    batches = [batch([[16.0, 8, 32, 16]])] * 4 + [batch([[40.0, 20, 8 + n, 8]]) for n in range(8)]
    loader = DataLoader(range(24), 2, collate_fn=lambda rows: batches[rows[0] // 2])
    page = watched(lambda: train(Model(), loader))
    assert page.places("training") == [PLACE] * 8


def test_detr_measures_its_boxes_without_the_padding():
    is_image = torch.ones(2, 32, 64)
    is_image[1, :, 32:] = 0
    labels = [{"boxes": CENTERS, "class_labels": LABELS}] * 2
    batch = {"pixel_values": pictures(), "pixel_mask": is_image, "labels": labels}
    logits = torch.tensor([[[0.0, 9, 0], [0, 0, 9], [0, 0, 9]]] * 2)
    model = Model({"logits": logits, "pred_boxes": CENTERS.expand(2, 3, 4)})
    page = watched(lambda: validate(model, served(batch), lambda m, batch: m(**batch)))
    assert page.places("validation") == [PLACE, [12, 25, 25, 50]]
    assert page.places("validation", "box prediction")[::3] == page.places("validation")
    assert page.html.count("1: 1.00") == 2


@pytest.mark.parametrize(("width", "place"), [(64, PLACE), (32, [12, 25, 25, 50])])
def test_transformers_labels_say_whether_the_padding_counts(width, place):
    is_image = torch.ones(2, 32, 64)
    is_image[:, :, 32:] = 0
    label = {"boxes": CENTERS, "class_labels": LABELS, "size": torch.tensor([32, width])}
    batch = {"pixel_values": pictures(), "pixel_mask": is_image, "labels": [label] * 2}
    page = watched(lambda: train(Model(), served(batch), lambda m, batch: m(**batch)))
    assert page.places("training") == [place] * 2


def test_ultralytics_has_id_maps_and_one_prediction_per_anchor():
    class Yolo(Model):
        __module__, names = "ultralytics.nn.tasks", ("cat", "dog")
        forward = Model.forward

    ids = torch.zeros(2, 8, 16)
    ids[0, 2:6, 4:12] = 1
    batch = {"img": pictures(), "masks": ids, **{key: rows[:1] for key, rows in _FLAT.items()}}
    anchors = torch.tensor([[32.0, 16, 32, 16, 0.1, 0.9], [33, 16, 32, 16, 0.1, 0.8]])
    model = Yolo((anchors.T.expand(2, 6, 2), None))
    page = watched(lambda: validate(model, served(batch), lambda m, batch: m(batch["img"])))
    assert page.places("validation", "mask target") == [PLACE]
    assert page.places("validation", "box prediction") == [PLACE] * 2


def test_predictions_in_the_original_images_pixels():
    found = SimpleNamespace(pred_boxes=4 * CORNERS, scores=torch.ones(1), pred_classes=LABELS)
    records = [{"image": image, "height": 128, "width": 256} for image in pictures()]
    page = watched(lambda: validate(Model([{"instances": found}] * 2), served((records,))))
    assert page.places("validation", "box prediction") == [PLACE] * 2


def test_the_first_training_and_the_latest_validation_are_shown():
    def with_teacher(model, batch):
        with torch.no_grad():
            Model(detections(0.99)).eval()(batch[0])
        return model(*batch)

    def run():
        Model()(torch.zeros(1, 3, 32, 32)).backward()  # a probe of the memory
        validate(Model(detections(0.1)), served((pictures(), dicts())))
        for epoch in range(3):
            train(Model(), served((pictures() / (1 + epoch), dicts()), 9), with_teacher)
            if epoch < 2:
                validate(Model(detections(0.6 + epoch / 10)), served((pictures(), dicts()), 9))
        validate(Model(detections(0.2)), [(torch.zeros(2, 3, 32, 32),)])  # as for an export

    page = watched(run)
    assert page.colors("training")[:, 0] == pytest.approx([0.9] * 8, abs=0.02)
    assert re.findall(r'data-score="(.*?)"', page.html) == ["0.7000"] * 8
    assert "after 19 training steps" in page.text
    assert len(list(Path(os.environ["XDG_CACHE_HOME"]).rglob("*.preview"))) <= 4


def test_without_a_loader_and_training_in_evaluation_mode():
    def run():
        train(Model(), [(pictures(), dicts())] * 2)
        validate(Model(detections(0.9)), [(pictures(),)] * 3)

    page = watched(run)
    assert [len(page.colors(side)) for side in ("training", "validation")] == [4, 6]

    batches = served((pictures(), dicts()), 2)
    page = watched(lambda: train(Model(), batches, lambda m, batch: m.eval()(*batch)))
    assert [len(page.colors(side)) for side in ("training", "validation")] == [4, 0]


def test_a_dummy_input_is_no_batch():
    def run():
        Model()(torch.zeros(1, 3, 32, 32))
        validate(Model(), [(torch.rand(1, 3, 32, 32),)])

    assert "No batch of images was seen" in watched(run).text


def test_samples_that_a_collate_function_shifts_get_no_wrong_name():
    def collate(samples):
        return yolo_kit.collate(samples[1:])

    batches = DataLoader(yolo_kit.GridBlocks(4), 4, collate_fn=collate)
    page = watched(lambda: train(Model(), batches, lambda m, batch: m(batch[0])))
    assert "GridBlocks" not in page.text
    assert re.findall(r"(\d) object", page.side("training")) == ["2", "3", "1"]


def test_the_lowest_rank_is_shown(monkeypatch):
    def run():
        train(Model(), served((pictures(), dicts())))
        monkeypatch.setenv("RANK", "0")  # for the next process

    monkeypatch.setenv("RANK", "1")
    assert "on rank 0" in watched(run, processes=2).text


@pytest.mark.parametrize(
    ("boxes", "said"),
    [([[5, 5, 5, 9.0]], "has a width of 0"), ([[5, 5, math.nan, 9]], "is not finite"), ([], "")],
)
def test_an_error_keeps_its_batch_and_its_samples_picture(boxes, said):
    def spoil(image, target):
        return image, {"boxes": torch.tensor(boxes), "labels": LABELS[: len(boxes)]}

    page = watched(lambda: kit.fit(kit.faster_rcnn(), kit.loader(kit.Spoiled(spoil, 1), 2, False)))
    assert len(page.colors("training")) == 2
    assert said in page.side("training")
    assert "The sample at fault" in page.html


def test_a_damaged_preview_does_not_cost_the_page():
    def run():
        train(Model(), served((pictures(), dicts())))
        for file in Path(os.environ["XDG_CACHE_HOME"]).rglob("arrays.npy"):
            file.write_text("cut short")

    assert "could not be drawn" in watched(run).text


def test_the_run_is_unchanged():
    def run():
        model = kit.mask_rcnn()
        kit.fit(model, kit.loader(kit.Blocks(4)))
        validate(model, kit.loader(kit.Blocks(2)))
        ends.append([*model.parameters(), torch.get_rng_state()])

    ends = []
    run()
    watched(run)
    assert all(map(torch.equal, *ends))


@pytest.mark.gpu
def test_on_a_device():
    def run():
        model = yolo_kit.Detector(lambda output, rows: output.square().mean()).cuda()
        yolo_kit.fit(model, on_gpu(yolo_kit.loader(yolo_kit.GridBlocks(12))))
        found = [{k: v.cuda() for k, v in detections(0.9)[0].items()}] * 2
        masks = torch.ones(1, 32, 64, dtype=torch.bool)
        batches = on_gpu(served((pictures(), dicts(masks=masks))))
        validate(Model(found).cuda(), batches, lambda model, batch: model(*batch))

    page = watched(run)
    assert page.side("training").count("GridBlocks[") >= 8
    assert page.places("validation", "box prediction") == [PLACE] * 2
    assert page.places("validation", "mask target") == [[0, 0, 100, 100]] * 2


SCRIPT = """
    import ctypes, os, torch

    class Model(torch.nn.Conv2d):
        def forward(self, images):
            {}

    for images in torch.utils.data.DataLoader(torch.rand(4, 3, 16, 16), 2):
        Model(3, 3, 1)(images)
"""


@pytest.mark.slow
def test_a_kill_in_the_first_call_of_a_rehearsal(tmp_path):
    source = SCRIPT.format("os.kill(os.getpid(), 9)")
    outcome = run_script(tmp_path, source, "--html", "out/run.html", "--rehearse")
    page = Page("out/run.html")
    assert outcome.status == -signal.SIGKILL
    assert len(page.colors("training")) == 2
    assert "ended by SIGKILL" in page.text
    assert outcome.err.splitlines()[-1] in page.text
    assert not (tmp_path / ".detsan").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_without_a_batch(tmp_path, number):
    write_script(tmp_path, "import time; print(flush=True); time.sleep(60)")
    command = [BIN / "detsan", "run", "--html", "run.html", "train.py"]
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert "had not ended" in Page().text
        time.sleep(0.2)  # the launcher begins to relay signals just after it starts the command
        process.send_signal(number)
    assert process.returncode == -number
    assert f"ended by {number.name}" in Page().text
    assert "No batch of images was seen" in Page().text


def test_the_page_is_updated_during_the_run_and_is_no_changed_file(monkeypatch):
    monkeypatch.setattr(writer, "_UPDATE_SECONDS", 0)
    source = (
        "import time\nwhile 'watched 1 process' not in open('run.html').read(): time.sleep(0.1)"
    )
    command = [sys.executable, "-c", f"import signal; signal.alarm(30)\n{source}"]
    summary = detsan.run(command, html="run.html", rehearse=True, sandbox=False).summary
    assert (summary["exit_status"], summary["changed_files"]) == (0, [])


@pytest.mark.parametrize(
    ("path", "reason"),
    [(".", "a folder"), ("train.py/run.html", "cannot write"), ("train.py", "something else")],
)
def test_a_bad_path_is_refused_before_the_run(tmp_path, path, reason):
    write_script(tmp_path, source := "open('ran', 'w')")
    with pytest.raises(detsan.DetsanError, match=reason):
        detsan.run(["train.py"], html=path)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("train.py", source)]


@pytest.mark.parametrize("option", ["html", "report"])
def test_a_users_file_is_not_replaced_and_our_own_is(tmp_path, option):
    write_script(tmp_path, "")
    (index := tmp_path / "index.html").write_text(text := "<!doctype html><title>Mine</title>")
    with pytest.raises(detsan.DetsanError, match="did not write"):
        detsan.run(["train.py"], **{option: index})
    assert index.read_text() == text
    for _ in range(2):
        assert detsan.run(["train.py"], **{option: "ours"}).summary["exit_status"] == 0


@pytest.mark.slow
def test_the_page_holds_no_secret_of_the_command_line(tmp_path):
    (tmp_path / "model.yaml").touch()
    arguments = "model.yaml --api-key hush-1 wandb.token=hush-2 --db sql://me:hush-3@db/x hush-4"
    source = "import sys, torch; raise ValueError(sys.argv[:-1])"
    run_script(tmp_path, source, "--html", "run.html", command=["train.py", *arguments.split()])
    assert "train.py model.yaml …" in Page().text
    assert "sql://me:…@db/x" in Page().text
    assert "hush" not in Page().html


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ("--password 'a b&c' --pwd=1234", "--password … --pwd=…"),
        ("--secret-id hush-1 --key hush-1234", "--secret-id … --key …"),
        ("""--set '{"api_key": "hush", "lr": 0.01}'""", '--set {"api_key": "…", "lr": 0.01}'),
        ("-H 'Authorization: Bearer hush'", "-H Authorization: Bearer …"),
        ("--data 'https://host/a?token=hush&v=2'", "--data https://host/a?token=…&v=2"),
        ("--db sql://me:hu@sh@db/x", "--db sql://me:…@db/x"),
        ("--hub hf_" + "Hush" * 8, "--hub hf_…"),
        ("--keypoints person --tokenizer bert --no-auth --model faster_rcnn_r50_fpn_1x_coco", None),
    ],
)
def test_a_message_that_repeats_the_command_loses_only_its_secrets(arguments, shown):
    words = shlex.split(arguments)
    finding = without_secrets(Finding("uncaught-exception", " ".join(words)), words)
    assert finding.message == (shown or arguments)


def test_drawing_needs_no_torch_and_a_plain_run_loads_none_of_it():
    source = """import sys, detsan.sanitizer.launcher.launch
assert not {"jinja2", "PIL", "detsan.sanitizer.previews.saved"} & sys.modules.keys()
import detsan.sanitizer.previews.comparison, detsan.pages
assert "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", source], check=True)
