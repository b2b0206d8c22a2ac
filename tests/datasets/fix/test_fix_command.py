import errno
import json
import shutil
import sys

import pytest
from dataset_files import ROW, write, write_yolo

import detsan
from detsan.cli import main
from detsan.datasets.fix import CHANGE_LIST

FLAT = "0 0.5 0.5 0 0.2"


@pytest.fixture(autouse=True)
def _dataset(source):
    write_yolo(source, {"train/a": f"{ROW}\n{FLAT}\n", "train/b": ROW})


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*words):
        monkeypatch.setattr(sys, "argv", ["detsan", "fix", *map(str, words)])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, *capsys.readouterr()

    return run


def test_the_changes_are_shown_and_saved(source, tmp_path, command):
    status, out, err = command(source, "--out", tmp_path / "copy")
    assert status == 0
    assert out.splitlines()[:2] == [
        "fix[box-degenerate]: drop an object",
        "  labels/train/a.txt:2: box [0.5, 0.5, 0, 0.2] has a width of 0",
    ]
    assert "2 images and 2 of 3 objects" in err
    saved = json.loads((tmp_path / "copy" / CHANGE_LIST).read_text())
    assert saved["schema"] == 1
    assert saved["changes"][0]["differences"][0]["before"] == f"{FLAT}\n"
    assert not detsan.check(tmp_path / "copy").errors


def test_a_diff_writes_nothing_and_places_findings_in_the_source(
    source, tmp_path, command, contents
):
    write(source / "labels/train/b.txt", f"{FLAT}\n{ROW}\n9 0.2 0.2 0.1 0.1\n")
    before = contents(tmp_path)
    status, out, _ = command(source, "--diff", "--out", tmp_path / "copy")
    assert status == 1
    assert f"    - {FLAT}" in out.splitlines()
    assert f"{source}/labels/train/b.txt:3: error[label-out-of-range]" in out
    assert contents(tmp_path) == before
    assert not (tmp_path / "copy").exists()


def test_a_diff_places_a_finding_about_the_whole_dataset_in_the_source(source):
    config = "train: images/train\nval: images/val\nnc: 2"
    write_yolo(source, {"val/c": f"{ROW}\n1 0.2 0.2 0.1 0.1"}, config)
    (finding,) = detsan.fix(source, diff=True).findings
    assert (finding.rule, finding.location.file) == ("class-missing-from-split", str(source))


def test_control_characters_in_user_text_are_escaped(source, command):
    write(source / "labels/train/b.txt", f"{ROW}\n{FLAT} # \x1b[2J[bold]\n")
    assert "# \\x1b[2J[bold]" in command(source, "--diff")[1]


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (None, "--out DIR"),
        ("source", "is the dataset's folder"),
        ("source/new/copy", "is inside"),
        ("link/copy", "is inside"),
        ("store/copy", "is inside"),
        (".", "contains the dataset"),
        ("full", "is not empty"),
        ("full/file", "is not a folder"),
        ("full/file/copy", "cannot write the copy"),
    ],
)
def test_a_wrong_folder_is_rejected(source, tmp_path, command, out, message):
    write(tmp_path / "full/file", "mine")
    (tmp_path / "link").symlink_to(source)
    (tmp_path / "store").mkdir()
    (source / "extra").symlink_to(tmp_path / "store")
    before = sorted(tmp_path.rglob("*"))
    status, _, err = command(source, *(["--out", tmp_path / out] if out else []))
    assert (status, len(err.splitlines())) == (2, 1)
    assert message in err
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("existed", [False, True])
@pytest.mark.parametrize(
    ("stop", "status"), [(KeyboardInterrupt(), 130), (OSError(errno.ENOSPC, "No space"), 2)]
)
def test_no_partial_copy_is_left(source, tmp_path, command, monkeypatch, existed, stop, status):
    def copy_until_labels(path, target, copy=shutil.copyfile):
        copy(path, target)
        if "labels" in path.parts:
            raise stop

    out = tmp_path / "deep/copy"
    if existed:
        out.mkdir(parents=True)
    before = sorted(tmp_path.rglob("*"))
    monkeypatch.setattr(shutil, "copyfile", copy_until_labels)
    assert command(source, "--out", out)[0] == status
    assert sorted(tmp_path.rglob("*")) == before


def test_links_become_real_files_and_are_never_written_through(source, tmp_path):
    store = (source / "labels").rename(tmp_path / "labels")
    (source / "labels").symlink_to(store)
    (source / "loop").symlink_to(source)
    (source / "nowhere").symlink_to(tmp_path / "nothing")
    detsan.fix(source, diff=True)
    detsan.fix(source, out=tmp_path / "copy")
    assert FLAT in (store / "train/a.txt").read_text()
    for path in (tmp_path / "copy").rglob("*"):
        assert not path.is_symlink()
        assert path.is_dir() or path.stat().st_nlink == 1


def test_other_files_are_copied_but_not_version_control(source, repaired):
    for file in ("README.md", ".hidden", "notes/plan.txt", ".git/HEAD"):
        write(source / file, "text")
    assert repaired(source).touched == [".git/HEAD", "labels/train/a.txt"]


def test_repairs_that_would_leave_nothing_are_rejected(source, tmp_path, command):
    write_yolo(source, {"train/a": FLAT, "train/b": FLAT})
    status, _, err = command(source, "--out", tmp_path / "copy")
    assert status == 2
    assert "would leave nothing usable" in err
    assert not (tmp_path / "copy").exists()
