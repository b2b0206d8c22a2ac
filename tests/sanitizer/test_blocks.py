"""What `sanitize` and the callback have in common with `detsan run`."""

import csv
import os
import threading
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import lightning
import psutil
import pytest
import torch
import trace_kit
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from PIL import Image, ImageOps
from scripts import is_blamed, only
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader
from trace_kit import Scenes, trace, write_scenes

import detsan
from detsan.sanitizer import block
from detsan.sanitizer.launcher import annotations, proofs
from detsan.sanitizer.runtime.journal import Journal
from detsan.sanitizer.runtime.shared_folder import SharedFolder
from detsan.sanitizer.trace.annotations import Annotations


def net():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3), nn.Conv2d(4, 2, 1))


def wrapped_weights():
    return {f"module.{key}": value for key, value in net().state_dict().items()}


def predict(model):
    model(torch.rand(1, 3, 8, 8))


def test_a_clean_block_says_what_it_watched_and_leaves_nothing(capsys):
    threads = threading.active_count()
    with detsan.sanitize() as report:
        model = net()
        for images in DataLoader(torch.rand(6, 3, 8, 8), 2):
            model(images).mean().backward()
        assert threading.active_count() == threads
    out, err = capsys.readouterr()
    assert (out, err.splitlines()[0]) == ("", "detsan: no findings")
    assert err.splitlines()[-1].startswith("detsan: watched 3 training steps and 6 samples. Not")
    assert [proof["stage"] for proof in report.summary["proofs"]] == ["data", "learning", "metric"]
    assert os.listdir() == []
    assert not list(Path(os.environ["XDG_CACHE_HOME"]).glob("detsan-runs/*"))


def test_a_block_around_each_step_ends_with_its_last_lines_only_once(capsys):
    model = net()
    for _ in range(3):
        with detsan.sanitize():
            model(torch.rand(1, 3, 8, 8)).mean().backward()
    assert capsys.readouterr().err.count("watched 1 training step") == 1


def test_workers_that_were_started_before_the_block_are_the_reason_for_no_trace():
    loader = DataLoader(torch.rand(2, 3, 8, 8), num_workers=1, persistent_workers=True)
    list(loader)
    with detsan.sanitize() as report:
        list(loader)
    assert "workers were started earlier" in report.summary["proofs"][0]["text"]


# The scripts have no assert: pytest rewrites it to call locals(), which hides their variables.
def loaded_from_a_variable():
    model, checkpoint = net(), {"model": wrapped_weights()}
    model.load_state_dict(checkpoint["model"], strict=False)  # blame
    model = model.eval()
    with detsan.sanitize() as report:
        predict(model)
    return report


def test_an_earlier_load_of_a_variable_is_judged():
    finding = only(loaded_from_a_variable().findings, "weights-not-loaded", "warning")
    assert is_blamed(finding)
    assert 'Strip the prefix "module."' in finding.help


def loaded_from_a_file(resume):
    torch.save({"model": wrapped_weights()}, "last.pt")
    model = net()
    if resume is not None:
        model.load_state_dict(torch.load("last.pt", map_location="cpu")["model"], strict=False)
    with detsan.sanitize() as report:
        predict(model)
    return report


def test_an_earlier_load_of_a_file_is_judged_if_its_branch_ran():
    only(loaded_from_a_file("last.pt").findings, "weights-not-loaded")
    assert loaded_from_a_file(None).findings == []


def strip_and_load(model, state):
    model.load_state_dict({key.removeprefix("module."): value for key, value in state.items()})


def loaded_again():
    model, state = net(), wrapped_weights()
    model.load_state_dict(state, strict=False)
    strip_and_load(model, state)
    with detsan.sanitize() as report:
        predict(model)
    return report


def with_a_new_head():
    model, state = net(), net()[:2].state_dict()
    model.load_state_dict(state, strict=False)
    with detsan.sanitize() as report:
        predict(model.eval())
    return report


def wrapped_afterwards():
    model, state = net(), net().state_dict()
    model.load_state_dict(state, strict=False)
    nn.init.zeros_(model[0].weight)
    model = nn.Sequential(model)
    with detsan.sanitize() as report:
        predict(model)
    return report


def loaded_in_another_function():
    model, state = net(), wrapped_weights()

    def unused():
        model.load_state_dict(state, strict=False)

    with detsan.sanitize() as report:
        predict(model)
    model.load_state_dict(state, strict=False)
    return report


def loaded_again_and_trained():
    model, state = net(), wrapped_weights()
    model.load_state_dict(state, strict=False)
    strip_and_load(model, state)
    for _ in range(20):
        nn.init.normal_(model[0].weight)
    with detsan.sanitize() as report:
        predict(model)
    return report


def a_part_wrapped_afterwards():
    model = nn.Sequential(nn.Conv2d(3, 3, 1), net())
    state = nn.Sequential(nn.Conv2d(3, 3, 1), net()).state_dict()
    model.load_state_dict(state, strict=False)
    model[1] = nn.DataParallel(model[1])
    with detsan.sanitize() as report:
        predict(model)
    return report


def another_model_in_the_attribute():
    holder, state = SimpleNamespace(model=net()), net().state_dict()
    holder.model.load_state_dict(state, strict=False)
    holder.model = nn.Sequential(net())
    with detsan.sanitize() as report:
        predict(holder.model)
    return report


def another_model_in_the_loop():
    model, state = net(), net().state_dict()
    model.load_state_dict(state, strict=False)
    for _ in range(2):
        with detsan.sanitize() as report:
            predict(model)
        model = nn.Sequential(net())
    return report


@pytest.mark.parametrize(
    "script",
    [
        *(loaded_again, with_a_new_head, wrapped_afterwards, loaded_in_another_function),
        *(loaded_again_and_trained, a_part_wrapped_afterwards),
        *(another_model_in_the_attribute, another_model_in_the_loop),
    ],
)
def test_a_valid_earlier_load_is_no_finding(script):
    assert script().findings == []


def test_a_load_that_cannot_be_found_is_listed_as_not_seen():
    model = net()
    with detsan.sanitize() as earlier:
        predict(model)
    with detsan.sanitize() as inside:
        predict(net())
    assert earlier.summary["not_seen"] == ["loads of weights into Sequential before watching began"]
    assert inside.summary["not_seen"] == []


def flipped(scenes, index):
    return ImageOps.mirror(Image.open(scenes.files[index])), scenes.boxes[index]


@pytest.mark.slow
def test_a_block_traces_a_dataset_that_was_built_before_it_while_it_runs(monkeypatch, capsys):
    monkeypatch.setattr(block, "_POLL_S", 0)
    monkeypatch.setattr(proofs.TraceJudge.poll, "__defaults__", (0,))
    loader = DataLoader(Scenes(flipped), 8, collate_fn=lambda batch: list(zip(*batch, strict=True)))
    with detsan.sanitize(html="page.html") as report:
        for _ in range(1200):
            list(loader)
            if report.findings or threading.Event().wait(0.1):
                break
        assert report.findings
    finding = only(report.findings, "box-misplaced", "warning")
    assert finding.certainty == "likely"
    assert "the script read data/coco.json before it was watched" in finding.notes[-1]
    assert report.summary["proofs"][0]["status"] == "failed"
    assert capsys.readouterr().err.count("help: Flip the boxes") == 1
    page = Path("page.html").read_text()
    assert ("box-misplaced" in page, page.count('class="input"')) == (True, 8)
    assert "pictures" not in finding.to_dict()


@pytest.mark.parametrize("form", ["coco", "csv", "yolo", "voc"])
def test_annotations_are_found_near_their_images(form):
    boxes, _ = write_scenes("data", form)
    images = [os.path.abspath(f"data/images/{n}.png") for n in range(4)]
    unseen = Annotations([], images, traced_at=1e12)
    assert unseen.of(images[1]) == []
    (image,) = unseen.with_nearby_files().of(images[1])
    assert image.corners * (120, 90, 120, 90) == pytest.approx(boxes[1], abs=1.01)


@pytest.mark.parametrize(
    "change",
    [
        lambda scenes, n: scenes.boxes[(n + 1) % len(scenes)],
        lambda scenes, n: scenes.boxes[n] * (1, 0.6, 1, 0.6),
    ],
    ids=["renumbered", "of another size"],
)
def test_a_nearby_file_of_another_version_is_no_finding(change, monkeypatch):
    scenes = Scenes(lambda scenes, n: (scenes.read(n)[0], change(scenes, n)))
    assert trace(scenes).proof.status == "failed"  # if the script is seen to read that file
    scenes.annotation_files = []
    monkeypatch.setattr(trace_kit, "judge", partial(trace_kit.judge, is_guest=True))
    result = trace(scenes)
    assert (result.findings, result.proof.status) == ([], "not made")
    assert "the script may not have read data/coco.json" in result.proof.text


@pytest.mark.slow
def test_a_block_checks_the_annotations_that_it_opens(monkeypatch):
    monkeypatch.setattr(annotations, "_FINISH_S", 200)
    write_scenes("data")
    file = Path("data/coco.json")
    file.write_text(file.read_text().replace('"category_id": 1', '"category_id": 7'))
    threading.Event().wait(0.02)  # for the file system's clock
    monkeypatch.setattr(block, "_POLL_S", 0)
    before = psutil.Process().children()
    with detsan.sanitize() as report:
        file.read_text()
        list(DataLoader(torch.rand(1, 2)))  # which starts the worker
        assert set(psutil.Process().children()) <= set(before)  # os.wait() would wait for it
    only(report.findings, "label-out-of-range", "warning")
    assert report.summary["annotations"] == ["data/coco.json"]


def test_a_later_cell_does_not_wait_again_for_a_slow_check_of_annotations(monkeypatch):
    write_scenes("data")
    threading.Event().wait(0.02)  # for the file system's clock
    slow = SimpleNamespace(ask=print, answers=lambda kind: [], close=print)
    monkeypatch.setattr(annotations, "Worker", lambda *args, **options: slow)
    checker = annotations.AnnotationChecker(folder := SharedFolder.create())
    Journal(folder).opened(os.path.abspath("data/coco.json"))
    checker.finish(wait=False)
    checker.begin_anew()
    monkeypatch.setattr(annotations.time, "sleep", pytest.fail)
    checker.finish(wait=True)
    assert "had not finished" in checker.not_seen()[0]
    folder.clean_up()


def test_a_page_never_replaces_another_file():
    Path("index.html").write_text("mine")
    with pytest.raises(detsan.DetsanError), detsan.sanitize(html="index.html"):
        pass
    assert Path("index.html").read_text() == "mine"


class Module(lightning.LightningModule):
    def __init__(self, index):
        super().__init__()
        self.net, self.index = net(), index

    def training_step(self, images):
        return self.net(images)[torch.tensor([self.index])].mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def fit(module, callback):
    loggers = [CSVLogger("logs", "csv"), TensorBoardLogger("logs", "board")]
    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        max_epochs=1, logger=loggers, callbacks=[callback], enable_checkpointing=False, **quiet
    )
    trainer.fit(module, DataLoader(torch.rand(4, 3, 8, 8), 2))


def logged():
    """The detsan columns of the CSV file, and TensorBoard's texts."""
    with open("logs/csv/version_0/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    metrics = [(k, v) for row in rows for k, v in row.items() if k.startswith("detsan") and v]
    board = EventAccumulator("logs/board/version_0").Reload()
    texts = [board.Tensors(tag)[0].tensor_proto.string_val[0] for tag in board.Tags()["tensors"]]
    return metrics, b"".join(texts).decode()


def test_the_callback_logs_an_earlier_load_once_and_writes_the_page():
    def script():
        module, state = Module(0), wrapped_weights()
        module.net.load_state_dict(state, strict=False)
        fit(module, callback)

    callback = detsan.SanitizerCallback(html="page.html")
    script()
    only(callback.report.findings, "weights-not-loaded")
    metrics, text = logged()
    assert metrics == [("detsan/weights-not-loaded", "1")]
    assert 'Strip the prefix "module."' in text
    assert "weights-not-loaded" in Path("page.html").read_text()


def test_the_callback_logs_the_error_that_ends_the_fit():
    with pytest.raises(detsan.SanitizerError):
        fit(Module(2), detsan.SanitizerCallback(bundles=False))
    metrics, text = logged()
    assert metrics == [("detsan/index-out-of-bounds", "1")]
    assert "error[index-out-of-bounds]" in text
