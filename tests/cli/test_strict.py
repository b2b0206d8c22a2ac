"""`--strict` makes a warning fail `run` and `check`."""

from pathlib import Path

import pytest
from dataset_files import ROW, write_yolo
from typer.testing import CliRunner

from detsan.cli import app

BY_FLAG = "detsan: failed on 1 warning, because of --strict"
BY_FILE = "detsan: failed on 1 warning, because of strict = true in [tool.detsan]"
AS_NOTE = 'severity = { box-duplicate = "note" }'
AS_ERROR = 'severity = { box-duplicate = "error" }'


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def ending(*words):
    """The exit status, and the last line if it is about strictness."""
    done = CliRunner().invoke(app, words, catch_exceptions=False)
    last = done.output.splitlines()[-1]
    return done.exit_code, last if "strict" in last else None


@pytest.mark.parametrize(
    ("flags", "settings", "expected"),
    [
        ("", "", (0, None)),
        ("--strict", "", (1, BY_FLAG)),
        ("", "strict = true", (1, BY_FILE)),
        ("--no-strict", "strict = true", (0, None)),
        ("--strict --exit-zero", "", (0, None)),
        ("--strict --suppressions known.toml --write-suppressions", "", (0, None)),
        ("--strict", AS_NOTE, (0, None)),
        ("--strict", AS_ERROR, (1, None)),
    ],
)
def test_check(tmp_path, flags, settings, expected):
    write_yolo(tmp_path / "data", {"train/a": f"{ROW}\n{ROW}"})
    Path("pyproject.toml").write_text(f"[tool.detsan]\n{settings}")
    assert ending("check", "data", "--select", "box", *flags.split()) == expected


@pytest.mark.parametrize(
    ("flags", "status", "expected"),
    [("", 0, (0, None)), ("--strict", 0, (1, BY_FLAG)), ("--strict", 3, (3, None))],
)
def test_run(flags, status, expected):
    Path("supervision.py").write_text('__version__ = "0.26.0"')  # which has a known bug
    Path("train.py").write_text(f"import supervision\nopen('end', 'w')\nexit({status})")
    assert ending("run", *flags.split(), "train.py") == expected
    assert Path("end").exists()
