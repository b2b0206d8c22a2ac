import itertools
import os
from contextlib import suppress

import pytest
import torch
from scripts import is_blamed, only, run_script
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from detsan.sanitizer.block import sanitize
from detsan.sanitizer.runtime.settings import Settings

# Without the second start, which test_ideal_outputs.py is about.
REHEARSE = "--rehearse", "--ignore", "loss-decoder-mismatch,output-untrained"
NOT_REACHED = "the code after the training loop, which the rehearsal did not reach"


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.name != "report.json")
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in paths}


def test_the_script_sees_its_changes_and_the_disk_does_not(tmp_path):
    (tmp_path / "run" / "old").mkdir(parents=True)
    for name in ("best.pt", "last.pt", "log.txt", "old/a"):
        (tmp_path / "run" / name).write_text("real")
    os.symlink("run", tmp_path / "latest")
    source = """
        import glob, os, shutil, subprocess, sys, tempfile
        from pathlib import Path

        Path("latest/best.pt").write_text("new")
        with open("run/log.txt", "a") as log:
            log.write(" and more")
        assert log.name == "run/log.txt"
        os.remove("run/last.pt")
        shutil.copytree("run/old", "run/copy")
        shutil.rmtree("run/old")
        os.makedirs("fresh/deep")
        handle, partial = tempfile.mkstemp(dir="fresh/deep")
        os.write(handle, b"whole")
        os.replace(partial, "fresh/deep/model.pt")
        os.rename("run/copy", "run/moved")
        os.symlink("best.pt", "run/link")
        with tempfile.NamedTemporaryFile() as native:
            subprocess.run(["touch", "-c", native.name], check=True)
            shutil.copy(native.name, "run/empty")

        print(sorted(glob.glob("[rf]*/**", recursive=True)))
        print([Path(p).read_text() for p in ("run/link", "run/log.txt", "fresh/deep/model.pt")])
        print(os.path.exists("run/last.pt"), Path("run/moved/a").stat().st_size, flush=True)
        subprocess.run([sys.executable, "-c", "print(open('run/best.pt').read())"])
        try:
            open("nowhere/model.pt", "w")
        except FileNotFoundError as error:
            print(error)
    """
    (tmp_path / "train.py").touch()
    before = files_in(tmp_path)
    rehearsed = run_script(tmp_path, source, *REHEARSE)
    assert files_in(tmp_path) | {"train.py": b""} == before
    real = run_script(tmp_path, source)
    assert (rehearsed.status, real.status) == (0, 0), rehearsed.err
    assert rehearsed.out == real.out


@pytest.mark.slow
def test_lightning_reaches_validation_and_saving_and_leaves_no_checkpoint(tmp_path):
    source = """
        import lightning, torch

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)

            def training_step(self, batch):
                return self.layer(batch).sum()

            def validation_step(self, batch, number):
                print("validated", self.current_epoch, number)

            def on_train_epoch_start(self):
                if self.current_epoch:
                    path = self.trainer.checkpoint_callback.best_model_path
                    print("saved", torch.load(path)["epoch"])

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.01)

        def loader():
            return torch.utils.data.DataLoader(torch.ones(10**6, 1))

        quiet = {"enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            max_epochs=1000, num_sanity_val_steps=0, accumulate_grad_batches=16, **quiet
        )
        trainer.fit(Module(), loader(), loader())
    """
    outcome = run_script(tmp_path, source, *REHEARSE)
    assert (outcome.status, outcome.report.findings) == (0, []), outcome.err
    epoch = "validated {0} 0\nvalidated {0} 1\nvalidated {0} 2\nsaved {0}\n"
    assert outcome.out == epoch.format(0) + epoch.format(1)
    assert list(files_in(tmp_path)) == ["train.py"]
    assert "rehearsal" in outcome.err
    assert "no optimizer step" not in outcome.err
    assert NOT_REACHED in outcome.err.splitlines()[-1]


@pytest.mark.slow
def test_a_fault_after_a_long_epoch_is_found_and_the_checkpoint_is_unharmed(tmp_path):
    source = """
        import torch

        model = torch.nn.Linear(1, 1)
        for batch in torch.utils.data.DataLoader(torch.ones(10**7, 1)):
            model(batch).sum().backward()
        torch.save(model.state_dict(), "model.pt")
        torch.load("model.pt", mmap=True)["bias"][torch.tensor([1])]  # blame
    """
    (tmp_path / "model.pt").write_text("a week of training")
    outcome = run_script(tmp_path, source, *REHEARSE)
    assert is_blamed(only(outcome.report.findings, "index-out-of-bounds"), tmp_path)
    assert (tmp_path / "model.pt").read_text() == "a week of training"


@pytest.mark.slow
def test_a_crash_that_the_cut_caused_is_no_success_and_no_fault_of_the_script(tmp_path):
    source = """
        import logging, torch

        model = torch.nn.Linear(1, 1)
        batches = iter(torch.utils.data.DataLoader(torch.ones(1000, 1)))
        try:
            for _ in range(1000):
                model(next(batches, None).float()).sum().backward()
        except Exception:
            logging.exception("training failed")
            raise
    """
    outcome = run_script(tmp_path, source, *REHEARSE)
    assert outcome.status == 2
    assert "'NoneType'" in only(outcome.report.findings, "check-failed", "note").notes[0]
    assert "the rehearsal failed" in outcome.err.splitlines()[-1]
    assert NOT_REACHED in outcome.err.splitlines()[-1]


@pytest.mark.slow
def test_the_scripts_own_stop_iteration_is_its_fault(tmp_path):
    source = """
        import torch

        model = torch.nn.Linear(1, 1)
        batches = iter(torch.utils.data.DataLoader(torch.ones(5, 1)))
        for _ in range(6):
            model(next(batches)).sum().backward()
    """
    outcome = run_script(tmp_path, source, *REHEARSE)
    assert (outcome.status, outcome.report.summary["steps"]) == (1, 5)
    only(outcome.report.findings, "uncaught-exception")


DATA = torch.ones(1000, 1)


class EndlessSampler:
    """It has a length, and all its iterators share one generator."""

    def __init__(self):
        self.indices = (index for index in itertools.cycle(range(len(DATA))))

    def __iter__(self):
        yield from self.indices

    def __len__(self):
        return len(DATA)


class Records(IterableDataset):
    def __iter__(self):
        return itertools.cycle(DATA)


LOADERS = {
    "finite": lambda: DataLoader(DATA, 2),
    "own finite sampler": lambda: DataLoader(DATA, 2, sampler=list(range(1000)) * 30),
    "finite records": lambda: DataLoader(DATA, None),
    "endless": lambda: DataLoader(DATA, batch_sampler=BatchSampler(EndlessSampler(), 2, False)),
    "endless, a worker": lambda: DataLoader(DATA, 2, sampler=EndlessSampler(), num_workers=1),
    "stream": lambda: DataLoader(Records(), 2),
    "stream of records": lambda: DataLoader(Records()),
}


class Prefetcher:
    def __init__(self, loader):
        self.batches = iter(loader)
        self.preload()

    def preload(self):
        try:
            self.held = next(self.batches)
        except StopIteration:
            self.held = None

    def take(self):
        batch = self.held
        self.preload()
        return batch


class Restarting:
    def __init__(self, loader):
        self.loader, self.batches = loader, iter(loader)

    def __next__(self):
        try:
            return next(self.batches)
        except StopIteration:
            self.batches = iter(self.loader)
            return next(self.batches)


def grouped(loader):
    waiting = []
    for record in loader:
        waiting.append(record)
        if len(waiting) == 16:
            yield torch.stack(waiting)
            waiting = []


def for_loop(loader, step):
    for batch in loader:
        step(batch)


def grouped_for_loop(loader, step):
    for_loop(grouped(loader), step)


def epochs_of_one_iterator(loader, step):
    batches = iter(loader)
    for _ in range(2):
        for_loop(batches, step)


def counted(loader, step):
    batches = iter(loader)
    for _ in range(20):
        step(next(batches))


def grouped_and_counted(loader, step):
    counted(grouped(loader), step)


def prefetched_until_none(loader, step):
    batches = Prefetcher(loader)
    while (batch := batches.take()) is not None:
        step(batch)


def prefetched_epochs(loader, step):
    batches = Prefetcher(loader)
    for _ in range(300 * len(loader)):
        step(batches.take())


def prefetched_and_counted(loader, step):
    batches = Prefetcher(loader)
    for _ in range(20):
        step(batches.take())


def restarted(loader, step):
    batches = Restarting(loader)
    for _ in range(20):
        step(next(batches))


@pytest.mark.parametrize(
    ("loader", "loop", "steps", "reaches_the_end"),
    [
        ("finite", for_loop, 3, True),
        ("finite", counted, 20, True),
        ("finite", prefetched_until_none, 3, True),
        ("finite", restarted, 6, False),
        ("own finite sampler", prefetched_until_none, 3, True),
        ("finite records", for_loop, 3, True),
        ("finite records", grouped_for_loop, 3, True),
        ("endless", for_loop, 50, True),
        ("endless", prefetched_epochs, 101, False),  # YOLOX
        ("endless", restarted, 20, True),  # MMEngine
        ("endless, a worker", prefetched_and_counted, 20, True),
        ("stream", for_loop, 3, True),
        ("stream", epochs_of_one_iterator, 6, True),
        ("stream", prefetched_and_counted, 20, True),
        ("stream", prefetched_until_none, 51, True),
        ("stream of records", grouped_and_counted, 20, True),  # Detectron2
        ("stream of records", grouped_for_loop, 3, True),
    ],
)
def test_a_loader_ends_only_where_the_script_expects_it(
    tmp_path, loader, loop, steps, reaches_the_end
):
    model, has_ended = torch.nn.Linear(1, 1), False
    settings = Settings(bundles=False, check_annotations=False, scratch=str(tmp_path))
    with sanitize(settings) as report, suppress(SystemExit):
        optimizer = torch.optim.SGD(model.parameters(), 0.001)

        def step(batch):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()

        loop(LOADERS[loader](), step)
        has_ended = True
    summary = report.summary
    rules = {finding.rule for finding in report.findings} - {"loader-slow"}  # on a busy machine
    assert (summary["steps"], has_ended, rules) == (steps, reaches_the_end, set())
    assert (NOT_REACHED in summary["not_seen"]) != reaches_the_end


def test_no_write_reaches_a_real_file_through_a_link(tmp_path):
    for name in ("one", "two", "untouched"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.pt").write_text(name)
    os.symlink("one", tmp_path / "latest")
    os.symlink("one/model.pt", tmp_path / "first.pt")
    source = """
        import os
        from pathlib import Path

        os.symlink("two", "next")
        os.replace("next", "latest")
        print(Path("latest/model.pt").read_text(), os.readlink("latest"))
        Path("latest/model.pt").write_text("new two")
        os.mkdir("latest/logs")
        os.symlink("first.pt", "best.pt")
        Path("best.pt").write_text("new one")
        print([Path(p).read_text() for p in ("one/model.pt", "two/model.pt", "first.pt")])
        os.remove("best.pt")
        print([entry.path for entry in os.scandir("untouched")])
        print(sorted(os.listdir("latest")), os.path.exists("best.pt"), os.path.exists("first.pt"))
    """
    (tmp_path / "train.py").touch()
    before = files_in(tmp_path)
    rehearsed = run_script(tmp_path, source, *REHEARSE)
    assert files_in(tmp_path) | {"train.py": b""} == before
    assert rehearsed.out == run_script(tmp_path, source).out, rehearsed.err


ACCUMULATING = """
    import torch
    from torch.utils.data import DataLoader

    class Repeated:
        def __init__(self, sampler):
            self.sampler = sampler

        def __iter__(self):
            while True:
                yield from self.sampler

    class Endless(DataLoader):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            object.__setattr__(self, "batch_sampler", Repeated(self.batch_sampler))
            self.stream = super().__iter__()

        def __len__(self):
            return len(self.batch_sampler.sampler)

        def __iter__(self):
            for _ in range({count}):
                yield next(self.stream)

    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    training = {kind}(torch.ones(10**4, 1), num_workers=1)
    validation = {kind}(torch.ones(10**4, 1))
    for epoch in range(1000):
        updates = 0
        for number, batch in enumerate(training, 1):
            model(batch).sum().backward()
            if number % 8 == 0:
                optimizer.step()
                optimizer.zero_grad()
                updates += 1
        with torch.no_grad():
            print(number, updates, len([model(batch) for batch in validation]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "count", "epochs"),
    [
        ("DataLoader", "0", ["8 1 3", "8 1 3"]),
        ("Endless", "10**4", ["8 1 3", "8 1 3"]),
        ("Endless", "len(self)", ["3 0 3", "3 0 3", "8 1 3"]),
    ],
)
def test_accumulation_reaches_an_optimizer_step(tmp_path, kind, count, epochs):
    outcome = run_script(tmp_path, ACCUMULATING.format(kind=kind, count=count), *REHEARSE)
    assert (outcome.status, outcome.report.findings) == (0, []), outcome.err
    assert outcome.out.splitlines() == epochs
    assert [text for text in outcome.report.summary["not_seen"] if "rehearsal" in text] == [
        NOT_REACHED
    ]


@pytest.mark.slow
def test_native_writers_are_contained_and_their_files_can_be_read(tmp_path):
    source = """
        import warnings
        import cv2, numpy, onnx, onnxruntime, safetensors.numpy, safetensors.torch, torch
        from torch.package import PackageExporter, PackageImporter

        warnings.simplefilter("ignore")
        model, example = torch.nn.Linear(2, 2), torch.ones(2)
        for traced in torch.jit.trace(model, example), torch.jit.trace(torch.relu, example):
            traced.save("traced.pt")
            torch.jit.load("traced.pt")(example)
        torch.jit.script(model)._save_for_lite_interpreter("lite.ptl")
        torch.export.save(torch.export.export(model, (example,)), "exported.pt2")
        torch.export.load("exported.pt2").module()(example)
        with PackageExporter("package.pt") as package:
            package.save_text("notes", "text", "packed")
        assert PackageImporter("package.pt").load_text("notes", "text") == "packed"

        torch.onnx.export(model, (example,), "model.onnx", dynamo=False)
        onnx.checker.check_model("model.onnx")
        onnx.shape_inference.infer_shapes_path("model.onnx", "shapes.onnx")
        onnx.save(onnx.load("shapes.onnx"), "large.onnx", save_as_external_data=True,
                  location="large.data", size_threshold=0)
        onnx.load("large.onnx")
        onnxruntime.InferenceSession("large.onnx", providers=["CPUExecutionProvider"])

        frame = numpy.zeros((16, 16, 3), "uint8")
        safetensors.numpy.save_file({"frame": frame}, "frame.safetensors")
        assert safetensors.safe_open("frame.safetensors", "np").keys() == ["frame"]
        safetensors.torch.save_file(model.state_dict(), "model.safetensors")
        model.load_state_dict(safetensors.torch.load_file("model.safetensors"))
        video = cv2.VideoWriter("video.avi", cv2.VideoWriter_fourcc(*"MJPG"), 5, (16, 16))
        video.write(frame)
        video.release()
        assert cv2.VideoCapture("video.avi").read()[0]
        cv2.imwritemulti("pages.tiff", [frame, frame])
        assert cv2.imcount("pages.tiff") == 2
        assert not cv2.imwrite("nowhere/frame.png", frame)
        storage = cv2.FileStorage("camera.yml", cv2.FILE_STORAGE_WRITE)
        storage.write("focus", 2)
        storage.release()
        storage = cv2.FileStorage("camera.yml", cv2.FILE_STORAGE_READ)
        assert storage.getNode("focus").real() == 2
    """
    for name in ("train.py", "traced.pt", "exported.pt2", "package.pt", "model.onnx", "video.avi"):
        (tmp_path / name).write_text("real")
    before = files_in(tmp_path)
    outcome = run_script(tmp_path, source, *REHEARSE)
    assert outcome.status == 0, outcome.err
    assert files_in(tmp_path) | {"train.py": b"real"} == before
    assert "kept none of its files" in outcome.err


def test_without_the_sandbox_real_files_that_changed_are_named(tmp_path):
    work, elsewhere = tmp_path / "work", tmp_path / "elsewhere"
    for folder in work, elsewhere:
        folder.mkdir()
        for name in ("changed", "deleted", "same"):
            (folder / name).write_text("real")
    source = """
        import subprocess, time

        open("../elsewhere/contained", "w").close()
        script = "echo >> changed; rm deleted; mkdir -p a/b; touch a/b/new ../elsewhere/changed"
        subprocess.run(["sh", "-c", script])
        time.sleep(0.6)  # so that the report has been written
        print("done")
    """
    with open(work / "log.txt", "w") as log:
        streams = {"capture_output": False, "stdout": log, "stderr": log}
        outcome = run_script(work, source, "--rehearse", "--no-sandbox", **streams)
    changed = [str(elsewhere / "changed"), "a/b/new", "changed", "deleted"]
    assert outcome.report.summary["changed_files"] == changed
    last_line = (work / "log.txt").read_text().splitlines()[-1]
    assert f"4 real files changed: {', '.join(changed[:3])} and {changed[3]}" in last_line
    assert "kept none" not in last_line
