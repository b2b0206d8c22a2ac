import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from PIL import Image

import detsan
from detsan.cli.options import reporting
from detsan.overwriting import PAGE, REPORT, require_replaceable

RELEASED = Path(__file__).parent


@pytest.fixture
def data(tmp_path):
    for name in ("images", "labels"):
        (tmp_path / "data" / name).mkdir(parents=True)
    Image.new("RGB", (32, 32), "gray").save(tmp_path / "data/images/a.png")
    (tmp_path / "data/labels/a.txt").touch()
    Image.new("RGB", (32, 32), "red").save(tmp_path / "data/images/b.png")
    (tmp_path / "data/labels/b.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    return tmp_path / "data"


@pytest.mark.parametrize("output", [REPORT, PAGE])
@pytest.mark.parametrize(
    "content",
    [
        b"print(1)",
        b'{"images": [], "annotations": []}',
        b'{"schema": 1, "summary": {}, "results": []}',
        b"<!doctype html><title>my notes on detsan check</title>",
        "<!doctype html><title>run · detsan train</title>".encode(),
        (RELEASED / "training/released_run/run/best.ckpt").read_bytes()[:999],
    ],
    ids=["script", "annotations", "other report", "other page", "results", "checkpoint"],
)
def test_other_files_are_refused_even_through_a_link(tmp_path, output, content):
    (tmp_path / "mine.html").write_bytes(content)
    (tmp_path / "link").symlink_to("mine.html")
    for name in ("mine.html", "link"):
        with pytest.raises(detsan.DetsanError, match="detsan did not write"):
            require_replaceable(tmp_path / name, output)


def test_new_and_empty_files_streams_and_released_reports_may_be_written(tmp_path):
    (tmp_path / "empty").touch()
    for path in (tmp_path / "new" / "a.json", tmp_path / "empty", os.devnull, "/dev/stdout"):
        require_replaceable(path, REPORT, [tmp_path, None])
    require_replaceable(RELEASED / "findings/report-schema-1.json", REPORT)


def test_an_input_is_never_an_output(data, tmp_path):
    detsan.Report().write(report := tmp_path / "report.json")
    with pytest.raises(detsan.DetsanError, match="also uses that path"):
        require_replaceable(report, REPORT, [data / ".." / "report.json"])
    with pytest.raises(detsan.DetsanError, match="did not write"):
        detsan.check(data, html=data / "labels/a.txt")


def test_a_check_replaces_only_its_own_files(data, tmp_path):
    page, report, accepted, mine = (tmp_path / name for name in ("p", "r", "s", "mine"))
    accepted.touch()
    for _ in range(2):
        detsan.check(data, html=page, suppressions=accepted, write_suppressions=True).write(report)
    mine.write_text("{}")
    for write in (
        lambda: detsan.check(data, html=mine),
        lambda: detsan.check(data, suppressions=mine, write_suppressions=True),
        lambda: detsan.Report().write(mine),
        reporting(mine).__enter__,
    ):
        with pytest.raises(detsan.DetsanError, match="mine"):
            write()
    assert mine.read_text() == "{}"


def test_a_pipe_gets_one_report(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    received = []
    reader = threading.Thread(target=lambda: received.append(pipe.read_text()), daemon=True)
    reader.start()
    with reporting(pipe) as report:
        report.summary["lines"] = 3
    reader.join()
    assert json.loads(received[0])["summary"] == {"lines": 3}


def test_a_log_that_stdout_goes_to_is_added_to(tmp_path):
    (log := tmp_path / "log").write_text("earlier\n")
    with log.open("a") as file:
        source = "import detsan; detsan.Report().write('/dev/stdout')"
        subprocess.run([sys.executable, "-c", source], stdout=file, check=True)
    assert log.read_text() == "earlier\n" + detsan.Report().to_json()
