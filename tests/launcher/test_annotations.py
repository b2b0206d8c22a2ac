"""The annotation files that a script opens are checked in the background."""

import json
import os
import subprocess
import time

import pytest
from PIL import Image
from scripts import only, run_script, write_script

import detsan
from detsan.findings.coverage import coverage_line
from detsan.sanitizer.launcher import annotations as background

READ_ALL = """
    import pathlib
    for path in sorted(pathlib.Path("data").rglob("*.*")):
        path.read_bytes()
"""
COCO_BOX, YOLO_ROW = [50, 60, 30, 20], "{} 0.7 0.7 0.2 0.2"
CONFIG = "train: images/train\nval: images/train\nnames: [crate, barrel]\n"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a script, and waits for the whole check however busy the machine is."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(background, "_FINISH_S", 200)

    def run(source=READ_ALL, **options):
        write_script(tmp_path, source)
        return detsan.run(["train.py"], bundles=False, **options)

    return run


def write(folder, name, content):
    path = folder / "data" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))


def coco(boxes=(COCO_BOX,) * 8, labels=(1, 2) * 4):
    images = [
        {"id": n, "file_name": f"{n}.png", "width": 100, "height": 100} for n in range(len(boxes))
    ]
    annotations = [
        {"id": n + 1, "image_id": n, "bbox": box, "category_id": label}
        for n, (box, label) in enumerate(zip(boxes, labels, strict=True))
    ]
    categories = [{"id": 1, "name": "crate"}, {"id": 2, "name": "barrel"}]
    return {"images": images, "annotations": annotations, "categories": categories}


def coco_with(changes):
    return coco([changes.get(n, COCO_BOX) for n in range(8)])


def yolo(folder, rows, split="train"):
    (folder / "data/images" / split).mkdir(parents=True)
    for n, row in enumerate(rows):
        write(folder, f"labels/{split}/{n}.txt", row)
        Image.new("RGB", (100, 100)).save(folder / f"data/images/{split}/{n}.png")


CORNERS = coco([[50, 60, 80, 80]] * 8)


@pytest.mark.parametrize(
    ("content", "rule", "text"),
    [
        (CORNERS, "box-format", "x1, y1, x2, y2"),
        (coco([[0.5, 0.6, 0.3, 0.2]] * 8), "box-units", "0..1"),
        (coco(labels=(0, 1) * 4), "label-out-of-range", "shifted by one"),
        (coco(labels=(1, 2, 7, 9) * 2), "label-out-of-range", "class 7"),
        (coco([[150, 160, 130, 20]] * 8), "box-outside-image", "past its 100 x 100 image"),
    ],
)
def test_a_fault_of_a_whole_coco_file_is_one_warning(tmp_path, run, capfd, content, rule, text):
    write(tmp_path, "train.json", content)
    report = run()
    finding = only(report.findings, rule, "warning")
    assert text in finding.message
    assert finding.location.file == "data/train.json"
    assert capfd.readouterr().err.count(f"warning[{rule}]") == 1


@pytest.mark.parametrize(
    ("row", "rule"),
    [
        ("0 70 70 20 20", "box-units"),
        ("0 0.6 0.6 0.9 0.9", "box-format"),
        ("0 .5 .5 .2 .2", None),
    ],
)
def test_one_opened_label_file_stands_for_its_folder(tmp_path, run, row, rule):
    yolo(tmp_path, ["", *[row] * 8])
    report = run("open('data/labels/train/0.txt').close()")
    assert [(f.rule, f.severity) for f in report.findings] == [(rule, "warning")] * bool(rule)
    assert report.summary["annotations"] == ["data/labels/train"]


@pytest.mark.parametrize("source", [READ_ALL, "open('data/data.yaml').close()"])
def test_a_config_gives_the_classes_and_covers_its_labels(tmp_path, run, source):
    yolo(tmp_path, map(YOLO_ROW.format, (1, 2) * 4))
    write(tmp_path, "data.yaml", CONFIG)
    report = run(source)
    finding = only(report.findings, "label-out-of-range", "warning")
    assert "the objects have 1 to 2, but the classes are 0 to 1" in finding.message
    assert report.summary["annotations"] == ["data/data.yaml"]


def test_a_darknet_config_with_paths_from_the_working_folder(tmp_path, run):
    yolo(tmp_path, map(YOLO_ROW.format, (1, 2) * 4))
    write(tmp_path, "train.txt", "".join(f"data/images/train/{n}.png\n" for n in range(8)))
    write(tmp_path, "custom.data", "classes= 2\ntrain=data/train.txt\n")
    assert "shifted" in only(run().findings, "label-out-of-range", "warning").message


def test_one_stray_class_is_not_a_shift(tmp_path, run):
    yolo(tmp_path, map(YOLO_ROW.format, [1] * 7 + [2]))
    write(tmp_path, "data.yaml", CONFIG)
    note = only(run().findings, "label-out-of-range", "note")
    assert str(note.location) == "data/labels/train/7.txt:1"


def test_single_bad_records_of_all_files_are_one_note(tmp_path, run):
    write(tmp_path, "train.json", coco_with({2: [5, 5, 0, 9], 3: [0.1, 0.1, 0.2, 0.2]}))
    write(tmp_path, "val.json", coco_with({4: [5, 5, 9, 0]}))
    note = only(run().findings, "box-degenerate", "note")
    assert note.evidence == {"records": {"box-degenerate": 2, "box-units": 1}}
    assert str(note.location) == "data/train.json, annotation 3"
    only(run(ignore=["box-degenerate"]).findings, "box-units", "note")


def test_valid_annotations_without_images_give_only_the_last_line(tmp_path, run):
    write(tmp_path, "train.json", coco_with({1: [70, 60, 30.5, 20]}))  # rounding
    write(tmp_path, "unused.json", CORNERS)
    report = run("import os; os.open(b'data/train.json', os.O_RDONLY)")
    assert report.findings == []
    assert ". Checked the annotations in data/train.json." in coverage_line(report.summary)


def test_other_files_give_nothing(tmp_path, run):
    captions = CORNERS | {"annotations": [{"id": 1, "image_id": 0, "caption": "a crate"}]}
    files = {
        "results.json": [{"image_id": 0, "category_id": 9, "bbox": [0.1] * 4, "score": 1}] * 8,
        "captions.json": captions,
        "gallery.json": {"images": [{"url": "a.png"}]},
        "config.json": {"id2label": {"0": "crate"}},
        "broken.json": '{"images": [{',
        "hyp.yaml": "names: [crate]\ntrain:\n  epochs: 3\n",
        "default.yaml": "classes:\nval: True\n",
        "timings/0.txt": "0 70 70 20 20\n" * 8,
        "predict/labels/0.txt": "0 70 70 20 20 0.9\n" * 8,
        "pose/labels/0.txt": "0 0.5 0.5 0.2 0.2 0.5 0.5 2\n" * 8,
        "kitti/labels/0.txt": "Car 0 0 -1.5 587 173 614 200\n" * 8,
        "kitti/labels/1.txt": "",
        "iris.data": "5.1,3.5,1.4,0.2,Iris-setosa\n",
    }
    for name, content in files.items():
        write(tmp_path, name, content)
    report = run()
    assert (report.findings, report.summary["annotations"]) == ([], [])
    assert report.summary["not_seen"] == ["no process imported torch"]


@pytest.mark.parametrize("rehearse", [False, True])
def test_files_that_the_script_writes_give_nothing(tmp_path, run, rehearse):
    write(tmp_path, "train.json", coco())
    source = f"""
        import json, os
        for name in ("a.json", "b.tmp"):
            with open(name, "w") as file:
                json.dump({CORNERS}, file)
        os.replace("b.tmp", "b.json")
        for name in ("a.json", "b.json", "data/train.json"):
            open(name).close()
    """
    report = run(source, rehearse=rehearse)
    assert (report.findings, report.summary["annotations"]) == ([], ["data/train.json"])


def test_odd_ways_to_open_a_file_work_as_before(tmp_path, run):
    os.mkfifo(tmp_path / "pipe.json")
    (tmp_path / "yaml.py").write_text("raise SystemExit(1)")
    write(tmp_path, "train.json", coco())
    source = """
        import io, os, pathlib, time
        io.FileIO(pathlib.Path("data/train.json")).close()
        open(os.open("train.py", os.O_RDONLY)).close()
        writer = os.open("pipe.json", os.O_RDWR)
        os.write(writer, b"mine")
        with open("pipe.json") as pipe:
            time.sleep(1.5)
            assert pipe.read(4) == "mine"
        os.mkdir("gone"), os.chdir("gone"), os.rmdir("../gone")
        assert open("../data/train.json").read()
    """
    summary = run(source).summary
    assert (summary["exit_status"], summary["annotations"]) == (0, ["data/train.json"])


TRAIN_ON_COCO = """
    import json, torch, torchvision
    from PIL import Image

    class Crates(torch.utils.data.Dataset):
        records = json.load(open("data/train.json"))["annotations"]

        def __len__(self):
            return 4

        def __getitem__(self, index):
            image = torchvision.transforms.functional.to_tensor(Image.open(f"data/{index}.png"))
            x, y, w, h = map(float, self.records[index]["bbox"])
            boxes = torch.tensor([[x, y, x + w, y + h]])
            return image, {"boxes": boxes, "labels": torch.tensor([1])}

    model = torchvision.models.detection.ssdlite320_mobilenet_v3_large(
        weights_backbone=None, num_classes=3
    )
    loader = torch.utils.data.DataLoader(Crates(), 4, collate_fn=lambda b: list(zip(*b)))
    for images, targets in loader:
        model(list(images), list(targets))
"""


@pytest.mark.slow
def test_a_record_that_explains_a_finding_is_named(tmp_path, run, capfd):
    write(tmp_path, "train.json", coco_with({2: [5, 5, 0, 9], 6: [5, 5, 9, 0]}))
    for n in range(8):
        Image.new("RGB", (100, 100)).save(tmp_path / f"data/{n}.png")
    error, note = run(TRAIN_ON_COCO).findings
    assert (error.rule, error.severity) == ("box-degenerate", "error")
    assert "data/train.json, annotation 3" in error.notes[-1]
    assert "cause of box-degenerate is at data/train.json, annotation 3" in capfd.readouterr().err
    assert (note.evidence["records"], note.location.record) == ({error.rule: 1}, "annotation 7")


@pytest.mark.parametrize(
    ("rule", "file", "is_cause"),
    [
        ("index-out-of-bounds", "data/images/train/3.png", True),
        ("box-center-on-edge", "3.png", True),
        ("box-center-on-edge", None, True),
        ("index-out-of-bounds", None, False),
        ("index-out-of-bounds", "data/images/val/3.png", False),
        ("index-out-of-bounds", "data/images/train/4.png", False),
        ("image-range", "data/images/train/3.png", False),
    ],
)
def test_a_cause_is_in_the_same_image_and_of_a_related_kind(tmp_path, run, rule, file, is_cause):
    yolo(tmp_path, ["0 1.0 0.5 0.2 0.2" if n == 3 else YOLO_ROW.format(0) for n in range(8)])
    source = f"""
        import os, pathlib
        from detsan.findings import Finding, Sample
        from detsan.sanitizer.runtime.journal import Entry, Journal, SharedFolder

        open("data/labels/train/0.txt").close()
        finding = Finding({rule!r}, "a symptom", samples=(Sample(index=3, file={file!r}),))
        Journal(SharedFolder(pathlib.Path(os.environ["DETSAN_RUN"]))).record(Entry("", finding, 0))
    """
    finding, *notes = run(source).findings
    assert ("data/labels/train/3.txt:1" in str(finding.notes)) == is_cause
    assert len(notes) == (not is_cause)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_note_only_a_few_files_in_any_number_of_epochs(tmp_path, run, method):
    yolo(tmp_path, ["0 70 70 20 20"] * 40)
    source = f"""
        import glob, multiprocessing, os

        def load(epoch):
            for n in range(10 * epoch, 40):
                open(f"data/labels/train/{{n}}.txt").close()

        if __name__ == "__main__":
            for epoch in range(3):
                worker = multiprocessing.get_context({method!r}).Process(target=load, args=[epoch])
                worker.start(), worker.join()
            lists = glob.glob(os.environ["DETSAN_RUN"] + "/live/*.opened")
            assert {{len(open(file).readlines()) for file in lists}} == {{8}}
    """
    report = run(source)
    assert report.summary["exit_status"] == 0
    only(report.findings, "box-units", "warning")


def replace_worker(monkeypatch, code):
    def start(command, **options):
        is_worker = "annotation_worker" in str(command)
        return popen([*command[:2], code] if is_worker else command, **options)

    popen = subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", start)


def test_a_slow_check_is_killed_and_the_last_line_says_so(tmp_path, run, monkeypatch):
    write(tmp_path, "train.json", CORNERS)
    worker = "import os, time; open('tmp', 'w').write(str(os.getpid())); os.rename('tmp', 'pid')"
    replace_worker(monkeypatch, f"{worker}; time.sleep(100)")
    monkeypatch.setattr(background, "_FINISH_S", 0.5)
    wait = """
    import os, time
    while not os.path.exists("pid"):
        time.sleep(0.05)
    assert os.getpriority(os.PRIO_PROCESS, int(open("pid").read())) > os.nice(0) or os.nice(0) == 19
    open("ended", "w").close()
    """
    report = run(READ_ALL + wait)
    assert time.time() - (tmp_path / "ended").stat().st_mtime < 30
    assert coverage_line(report.summary).endswith(
        "the annotations in data/train.json, because their check had not finished"
    )
    with pytest.raises(ProcessLookupError):  # noqa: PT012
        for _ in range(300):
            os.kill(int((tmp_path / "pid").read_text()), 0)
            time.sleep(0.1)


def test_a_check_that_fails_does_not_fail_the_run(tmp_path, run, monkeypatch, capfd):
    write(tmp_path, "train.json", CORNERS)
    replace_worker(monkeypatch, "raise MemoryError")
    report = run()
    assert (report.findings, report.summary["exit_status"], capfd.readouterr().err) == ([], 0, "")
    assert report.summary["not_seen"][-1].endswith("because their check failed")


def test_a_warning_is_printed_while_the_script_runs(tmp_path):
    write(tmp_path, "train.json", CORNERS)
    wait = """
    import os, time
    while not (os.path.exists("report.json") and "box-format" in open("report.json").read()):
        time.sleep(0.1)
    os.write(2, b"still running")
    """
    outcome = run_script(tmp_path, READ_ALL + wait)
    assert (outcome.status, outcome.out) == (0, "")
    assert outcome.err.index("warning[box-format]") < outcome.err.index("still running")
    assert outcome.err.count("--no-check-annotations") == 1


def test_it_can_be_turned_off(tmp_path, run):
    write(tmp_path, "train.json", CORNERS)
    outcome = run_script(tmp_path, READ_ALL, "--no-check-annotations")
    assert "annotations" not in outcome.err
    assert run(check_annotations=False).findings == []
    (tmp_path / "pyproject.toml").write_text("[tool.detsan]\ncheck-annotations = false\n")
    assert run().findings == []
    only(run(check_annotations=True).findings, "box-format")
