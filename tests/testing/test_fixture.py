"""The fixture and the marker, under real pytest."""

import subprocess
import sys
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch

from detsan.sanitizer.session import Session

pytest_plugins = ["pytester"]

HEAD = """
import contextlib, unittest
import pytest, torch
from suite_kit import *
import detsan

pytestmark = pytest.mark.filterwarnings("error", "ignore:Using a target size")
"""
PASSING = """
def test_valid(detsan_report):
    train()
    assert detsan_report.findings == []

def test_not_watched():
    with pytest.raises(IndexError):
        look_up(3)

def test_the_codes_own_exception(detsan_report):
    with pytest.raises(IndexError, match="out of bounds for dimension 0"):
        look_up(3)
    pytest.raises(IndexError, look_up, 4)
    train()
    with pytest.raises(ValueError):
        refuse_nan()

@pytest.mark.parametrize("fault", [lambda: look_up(3), lambda: train(1, scale=0)])
def test_our_exception(detsan_report, fault):
    with pytest.raises(detsan.SanitizerError) as stop:
        fault()
    assert [stop.value.finding] == detsan_report.errors
    train()

@pytest.mark.detsan(checks="deferred")
def test_our_exception_before_its_safe_point():
    with pytest.raises(detsan.SanitizerError, match="index-out-of-bounds"):
        look_up(3)

@pytest.mark.detsan(expect="index")
def test_an_expected_error():
    look_up(3)

@pytest.mark.detsan(expect="loss-broadcast", strict=True)
def test_an_expected_warning():
    broadcast()

@pytest.mark.detsan(strict=True)
class TestMarkers:
    @pytest.mark.detsan(ignore="loss-broadcast")
    def test_ignored(self):
        broadcast()

    @pytest.mark.detsan(strict=False)
    def test_a_warning(self):
        broadcast()

def test_a_nested_block(request):
    report = request.getfixturevalue("detsan_report")
    with detsan.sanitize() as inner:
        assert inner is report
"""
FAILING = """
def test_error(detsan_report):
    look_up(3)

def test_swallowed(detsan_report):
    for _ in range(10):
        with contextlib.suppress(BaseException):
            train(scale=0)

@pytest.mark.detsan(strict=True)
def test_strict():
    broadcast()

@pytest.mark.detsan(expect="box-format")
def test_missing():
    broadcast()

def test_own_exception(detsan_report):
    refuse_nan()

def test_inside_a_module(detsan_report):
    torch.nn.Linear(2, 1)(torch.ones(3))

def test_after_an_expected_one(detsan_report):
    with pytest.raises(IndexError):
        look_up(3)
    look_up(4)

@pytest.mark.detsan
class TestCase(unittest.TestCase):
    def test_case(self):
        with self.assertRaises(IndexError):
            look_up(3)
        look_up(5)

@pytest.fixture
def bad():
    look_up(6)

def test_setup(bad, detsan_report):
    pass

@pytest.mark.detsan(strikt=True)
def test_typo():
    pass

def test_last(detsan_report):
    train()
"""


@pytest.fixture
def run(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    # torch imports parts of itself late, and cannot do so twice.
    monkeypatch.setattr("_pytest.pytester.SysModulesSnapshot.restore", lambda _: None)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    torch.set_num_threads(1)

    def run(source):
        pytester.makepyfile(HEAD + source)
        before = set(pytester.path.rglob("*"))
        options = "-p detsan.pytest_plugin -p no:cacheprovider --strict-markers"
        recorder = pytester.inline_run(*options.split(), no_reraise_ctrlc=True)
        assert set(pytester.path.rglob("*")) == before
        assert Session.active is None
        return recorder

    return run


def test_tests_that_pass(run, capsys):
    run(PASSING).assertoutcome(passed=11)
    summary = capsys.readouterr().out.partition("warnings summary")[2]
    assert summary.count("UserWarning") == 1
    assert "TestMarkers::test_a_warning" in summary
    assert "suite_kit.py:25: UserWarning: detsan[loss-broadcast]" in summary


def test_tests_that_fail(run):
    recorder = run(FAILING)
    failed = {report.head_line: report for report in recorder.getfailures()}
    expected = {
        "test_error": "error[index-out-of-bounds]: index 3",
        "test_swallowed": "error[non-finite-value]: log makes infinity from 0",
        "test_strict": "a warning fails this test, because it is strict",
        "test_missing": "expected box-format, and found loss-broadcast",
        "test_own_exception": "ValueError: the loss is not finite",
        "test_inside_a_module": "RuntimeError",
        "test_after_an_expected_one": "index 4",
        "TestCase.test_case": "index 5",
        "test_setup": "index 6",
        "test_typo": "no option 'strikt'. Did you mean strict?",
    }
    assert list(failed) == list(expected)
    for name, text in expected.items():
        assert text in failed[name].longreprtext
        assert "src/detsan" not in failed[name].longreprtext
        assert failed[name].when == ("setup" if name in ("test_setup", "test_typo") else "call")
    assert "in test_error" in failed["test_error"].longreprtext.splitlines()[-1]
    sections = dict(failed["test_own_exception"].sections)
    assert "log makes infinity from 0" in sections["Captured detsan call"]


def test_the_projects_settings_apply(run, pytester):
    pytester.makepyprojecttoml("[tool.detsan]\nstrict = true")
    run("def test_warning(detsan_report):\n    broadcast()").assertoutcome(failed=1)


def test_ctrl_c_leaves_no_hook(run):
    assert run("def test_it(detsan_report):\n    raise KeyboardInterrupt").ret == 2


def test_the_entry_point_imports_nothing_else():
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    declared = project.partition("[project.entry-points.pytest11]\n")[2].partition("\n")[0]
    name, _, value = declared.replace('"', "").partition(" = ")
    assert hasattr(EntryPoint(name, value, "pytest11").load(), "detsan_report")
    probe = f"import sys, pytest; old = set(sys.modules); import {value}; "
    probe += "print(sorted(set(sys.modules) - old))"
    done = subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True)
    assert done.stdout.strip() == "['detsan', 'detsan.pytest_plugin']"
