import json
import shutil
import subprocess

import pytest
from browser import opened, visible
from dataset_files import ROW, write_yolo
from scripts import BIN

import detsan

FLAT, UNKNOWN = "0 0.5 0.5 0 0.2", "7 0.5 0.5 0.2 0.2"


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def data(tmp_path):
    labels = {"train/a": ROW, "train/b [1]": f"{ROW}\n{FLAT}", "train/c,d": UNKNOWN}
    write_yolo(tmp_path / "data", labels)
    return tmp_path / "data"


def check(*words):
    return subprocess.run([BIN / "detsan", "check", *words], capture_output=True, text=True)


def test_findings_go_to_stdout_and_the_summary_to_stderr(data):
    done = check("data", "--report", "report.json")
    assert done.returncode == 1
    assert "--> data/labels/train/b [1].txt:2" in done.stdout
    assert f"2 |     {FLAT}" in done.stdout
    assert done.stderr.splitlines()[-1] == "detsan: checked 3 images and 4 objects (yolo: train 3)"
    assert "detsan: 2 classes: cat (3), dog (0)" in done.stderr
    assert detsan.Report.read("report.json").findings == detsan.check("data").findings


@pytest.mark.slow
def test_the_other_output_formats(data):
    def lines(*words):
        return check("data", "--select", "label", "--exit-zero", *words).stdout.splitlines()

    message = "an object has class 7, but the classes are 0 to 1"
    assert lines("--output-format", "github") == [
        "::error title=label-out-of-range,file=data/labels/train/c%2Cd.txt,line=1::"
        f"{message} (data[2], images/train/c,d.jpg)"
    ]
    (concise,) = lines("--output-format", "concise")
    assert concise.startswith(f"data/labels/train/c,d.txt:1: error[label-out-of-range]: {message}")
    assert (
        json.loads("".join(lines("--output-format", "json")))["findings"][0]["message"] == message
    )
    assert lines("--statistics")[0].split() == ["1", "error", "label-out-of-range"]


@pytest.mark.slow
def test_what_a_dataset_prints_stays_out_of_the_json(tmp_path):
    (tmp_path / "loud.py").write_text(
        "import numpy\nprint('loading')\nsamples = [(numpy.eye(9), [])]\n"
    )
    done = check("loud.py:samples", "--output-format", "json")
    assert json.loads(done.stdout)["summary"]["images"] == 1
    assert "loading" in done.stderr


def test_each_depth_says_what_it_did_not_see(data):
    image = data / "images/train/a.jpg"
    image.write_bytes(image.read_bytes()[:1500])
    (data / "images/train/c,d.jpg").write_text("<html>")
    for depth, unreadable in {"decode": 2, "headers": 1, "none": 0}.items():
        report = detsan.check(data, images=depth, select=["image-unreadable"])
        assert len(report.findings) == unreadable
        assert bool(report.summary["not_seen"]) == (depth != "decode")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["nowhere"], "no file or folder nowhere"),
        (["data", "--quick", "--no-images"], "not both"),
        (["data", "--num-classes", "3"], "only for a torch Dataset"),
        (["data", "--write-suppressions"], "--suppressions FILE"),
        (["data", "--suppressions", "data/data.yaml"], "not a suppression file"),
        (["data", "--html", "data/data.yaml/page.html"], "cannot write the page"),
    ],
)
def test_misuse_is_one_line(data, words, message):
    done = check(*words)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert message in done.stderr


@pytest.mark.parametrize(
    "text", ['{"images": [\n{"id": 1},\n]}\n', '{"images": [\n{"id": 1},\n{\n']
)
def test_a_lone_file_that_is_not_json_is_a_finding_with_its_line(tmp_path, text):
    (tmp_path / "cats.json").write_text(text)
    done = check("cats.json", "--html", "page.html", "--output-format", "concise")
    assert done.returncode == 1
    assert done.stdout.startswith("cats.json:3: error[annotation-syntax]: cats.json cannot be read")
    assert "Not seen: the whole dataset" in done.stderr
    assert "annotation-syntax" in (tmp_path / "page.html").read_text("utf-8")
    with pytest.raises(detsan.DetsanError, match=r"cats\.json:3 cannot be read"):
        detsan.check("cats.json", select=["box"])


def test_suppressions_cover_current_findings_but_not_new_ones(data, tmp_path):
    known = tmp_path / "known.json"
    assert check("data", "--suppressions", known, "--write-suppressions").returncode == 0
    assert check("data", "--suppressions", known).returncode == 0

    known.write_text(known.read_text().replace('"reason": ""', '"reason": "déjà vu"'), "utf-8")
    write_yolo(data, {"train/new": FLAT, "train/c,d": ROW})
    report = detsan.check(data, suppressions=known)
    assert [f.samples[0].file for f in report.errors] == ["images/train/new.jpg"]
    assert [entry["rule"] for entry in report.summary["unused_suppressions"]] == [
        "label-out-of-range"
    ]

    detsan.check(data, suppressions=known, write_suppressions=True)
    entries = json.loads(known.read_bytes())["suppressions"]
    assert [(entry["rule"], entry["reason"]) for entry in entries] == [
        ("box-degenerate", "déjà vu"),
        ("box-degenerate", ""),
    ]


@pytest.mark.parametrize("depth", ["headers", "none"])
def test_a_quick_check_keeps_the_suppressions_that_it_cannot_check(data, tmp_path, depth):
    image, known = data / "images/train/a.jpg", tmp_path / "known.json"
    image.write_bytes(image.read_bytes()[:1500])
    detsan.check(data, suppressions=known, write_suppressions=True)
    before = known.read_text()
    assert "image-unreadable" in before
    detsan.check(data, images=depth, suppressions=known, write_suppressions=True)
    assert known.read_text() == before


def test_every_suppression_that_is_written_for_a_leak_is_needed(tmp_path):
    data, config = tmp_path / "data", "train: images/train\nval: images/val\nnc: 1"
    write_yolo(data, dict.fromkeys(["train/a", "val/b"], ROW), config)
    shutil.copyfile(data / "images/train/a.jpg", data / "images/val/b.jpg")
    assert detsan.check(data, suppressions="known.json", write_suppressions=True).findings
    report = detsan.check(data, suppressions="known.json")
    assert (report.findings, report.summary["unused_suppressions"]) == ([], [])


def test_a_merged_finding_loses_only_its_suppressed_images(tmp_path):
    write_yolo(tmp_path / "data", {f"train/{n:02}": FLAT for n in range(30)})
    entries = [{"rule": "box", "file": "images\\train\\[01]*"}, {"rule": "box", "file": "*29.jpg"}]
    (tmp_path / "known.json").write_text(
        json.dumps({"format": 1, "suppressions": entries}), "utf-16"
    )
    report = detsan.check("data", suppressions="known.json")
    assert [f.samples[0].file[-6:-4] for f in report.errors] == [str(n) for n in range(20, 29)]
    assert report.summary["suppressed"] == 21


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": 2}', "newer detsan"),
        ('{"format": 1, "suppressions": [{"rule": "box-unit"}]}', "Did you mean box-units"),
        ('{"format": 1, "suppressions": [{"rule": "box", "path": "a"}]}', "unknown field `path`"),
    ],
)
def test_a_bad_suppression_file_is_named(data, tmp_path, text, message):
    (tmp_path / "known.json").write_text(text)
    with pytest.raises(detsan.DetsanError, match=message):
        detsan.check(data, suppressions="known.json")


def test_the_page_draws_filters_and_keeps_names_as_text(tmp_path):
    name, label = "<img src=x onerror=alert(1)>", "</script><b id=loose>cat & dog"
    labels = {"train/a": ROW, f"train/{name}": FLAT, "train/c": UNKNOWN}
    write_yolo(tmp_path / "data", labels, f"train: images/train\nnames: ['{label}']\n")
    detsan.check("data", html="page.html")
    with opened(tmp_path / "page.html") as browser:
        pictures = visible(browser, "img")
        assert [picture.get_property("naturalWidth") >= 400 for picture in pictures] == [True] * 3
        assert label in visible(browser, ".classes")[0].text
        assert not browser.find_elements("id", "loose")
        assert visible(browser, ".sizes i")

        visible(browser, "[data-filter=box-degenerate]")[0].click()
        (card,) = visible(browser, "figure")
        assert name in card.text
        width = card.size["width"]
        visible(browser, "img")[0].click()
        assert card.size["width"] > 2 * width
        assert len(visible(browser, "details")) == 1
        visible(browser, "[data-filter='']")[0].click()
        assert len(visible(browser, "figure")) == 3
