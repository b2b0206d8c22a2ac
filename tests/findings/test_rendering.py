import io
import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scripts import BIN

from detsan import DetsanError, Finding, Report
from detsan.findings import RULES, Location, Rule, Sample
from detsan.findings.reference import rule_reference
from detsan.findings.terminal import Terminal, without_markers

HERE = Path(__file__).parent
FINDING = Finding(
    "target-count-mismatch",
    "3 boxes but 1 mask",
    why="Because.",
    help="Fix it.",
    count=2,
    location=Location("train.py", 2, "training_step"),
    phase="train",
    epoch=0,
    step=5,
    rank=0,
    samples=(Sample("Scans", 11, "scans/0011.png", 1),),
    saved=".detsan/run/rank-0/step-5",
)


def render(finding):
    stream = io.StringIO()
    Terminal(stream).finding(finding)
    return stream.getvalue()


def test_the_layout_of_a_finding(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("linecache.cache", {})
    (tmp_path / "train.py").write_text(
        "def training_step():\n    losses = model(images, targets)\n"
    )
    assert render(FINDING).splitlines() == [
        "error[target-count-mismatch]: 3 boxes but 1 mask (2 times)",
        "  --> train.py:2, in training_step (epoch 0, step 5, rank 0)",
        "  |",
        "2 |     losses = model(images, targets)",
        "  |",
        "sample: Scans[11], scans/0011.png, item 1 of its batch",
        "   why: Because.",
        "  help: Fix it.",
        " saved: .detsan/run/rank-0/step-5 (for `detsan replay`)",
        "",
    ]


def test_colour_follows_the_environment(monkeypatch):
    assert "\x1b" not in render(FINDING)
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert "\x1b[1;31m" in render(FINDING)
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in render(FINDING)


def test_a_file_name_cannot_control_the_terminal():
    text = render(Finding("image-missing", "gone", samples=(Sample(file="a\x1b[2J\nb\udcff.png"),)))
    assert r"a\x1b[2J\nb\udcff.png" in text


def test_a_report_of_the_first_format_is_read_in_full():
    stored = replace(FINDING, help="Mend it.")
    assert Report.read(HERE / "report-schema-1.json") == Report([stored], {"steps": 5})


def test_a_report_is_strict_json(tmp_path):
    evidence = {"value": float("nan"), "box": np.array([1.5, np.inf])}
    Report([Finding("box-not-finite", "", evidence=evidence)]).write(tmp_path / "report.json")
    document = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    assert document["findings"][0]["evidence"] == {"value": "nan", "box": [1.5, "inf"]}


@pytest.mark.parametrize(
    ("text", "message"), [('{"schema": 2}', "later detsan"), ("[]", "not a detsan report")]
)
def test_other_files_are_rejected(tmp_path, text, message):
    (tmp_path / "report.json").write_text(text)
    with pytest.raises(DetsanError, match=message):
        Report.read(tmp_path / "report.json")


def test_the_reference_page_is_up_to_date():
    assert (HERE.parents[1] / "docs" / "rules.md").read_text() == rule_reference(), (
        "run `make docs`"
    )


def test_a_rule_without_an_example_is_shown_without_one(monkeypatch):
    rule = Rule("my-rule", "note", summary="It is odd.", why="Because.", help="Fix it.")
    stream = io.StringIO()
    Terminal(stream).rule(rule)
    assert stream.getvalue() == "note[my-rule]: It is odd.\n\n   why: Because.\n  help: Fix it.\n"

    monkeypatch.setattr("detsan.findings.reference.GROUPS", {"Mine": (rule,)})
    assert rule_reference().endswith("### my-rule\n\n**Note.** It is odd. Because.\n\nFix it.\n")


def explain(*words):
    return subprocess.run(
        [BIN / "detsan", "explain", *words], input="", capture_output=True, text=True
    )


def test_explaining_a_rule():
    assert RULES["box-units"].example in explain("box-units").stdout
    listing = explain().stdout
    assert all(name in listing for name in RULES)
    unknown = explain("box-unit")
    assert unknown.returncode == 2
    assert "Did you mean box-units?" in unknown.stderr


def test_the_command_line_loads_nothing_heavy():
    code = "import sys, detsan.cli; print({'torch', 'numpy', 'PIL'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_command_is_not_broken_across_lines():
    for length in range(60, 95):
        text = io.StringIO()
        Terminal(text).finding(Finding("box-units", "", help="x" * length + " `detsan run a.py`"))
        assert "`detsan run a.py`" in text.getvalue()


@pytest.mark.parametrize(
    "name", ["::error::a", "\u3000::error::a", "a\u2028::error::a", "a ##[error]b", "##vso[task.a]"]
)
def test_a_name_starts_no_workflow_command(name):
    stream = io.StringIO()
    terminal = Terminal(stream)
    for padding in ("", "x" * 90 + " "):
        text = padding + name
        finding = Finding(
            "box-units", text, location=Location(text), samples=(Sample("d", 0, text),)
        )
        terminal.finding(replace(finding, notes=(text,)))
        terminal.concise(finding)
        terminal.line(text)
        terminal.failure(f"first\n{text}")
    assert not re.search(r"^\s*::|##\w*\[", "\n".join(stream.getvalue().splitlines()), re.MULTILINE)
    assert json.loads(without_markers(json.dumps(name))) == name


def test_other_colons_are_printed_as_they_are():
    assert "aten::index" in render(replace(FINDING, message="aten::index"))
