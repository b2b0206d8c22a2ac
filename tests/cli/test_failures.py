"""How a command ends when it raises, and what differs on Windows."""

import os
import sys
from types import SimpleNamespace

import pytest
import torch
import typer.core

from detsan import DetsanError, Report, cli
from detsan.api import export, prediction, training, watching
from detsan.sanitizer.launcher.crashes import crash_entry
from detsan.sanitizer.launcher.merge import merge_entries
from detsan.sanitizer.runtime.journal import ProcessRecord
from detsan.sanitizer.runtime.ownership import owner_of

COMMANDS = {
    "evaluate run data --report report.json": (training, "evaluate"),
    "predict run images --out found": (prediction, "predict"),
    "export run": (export, "export"),
}
NO_MEMORY = RuntimeError(
    "DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes"
)


@pytest.fixture
def fail(monkeypatch, capsys, tmp_path):
    def run(error, words="export run"):
        def raising(*args, **kwargs):
            raise error

        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(*COMMANDS[words], raising)
        monkeypatch.setattr(sys, "argv", ["detsan", *words.split()])
        with pytest.raises(SystemExit) as leaving:
            cli.main()
        return leaving.value.code, capsys.readouterr().err

    return run


def corrupt_because(cause):
    error = DetsanError("best.ckpt is corrupt")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize("words", COMMANDS)
@pytest.mark.parametrize(
    ("error", "rule"),
    [
        (
            torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB"),
            "out-of-memory",
        ),
        (MemoryError(), "out-of-memory"),
        (NO_MEMORY, "out-of-memory"),
        (corrupt_because(NO_MEMORY), "out-of-memory"),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), "device-error"),
    ],
)
def test_a_failure_of_the_machine_is_a_finding(fail, words, error, rule):
    status, printed = fail(error, words)
    assert (status, printed.count(f"error[{rule}]")) == (1, 1)
    assert "bug" not in printed
    if "--report" in words:
        assert [finding.rule for finding in Report.read("report.json").findings] == [rule]


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (KeyError("memory"), "this is a bug in detsan"),
        (corrupt_because(RuntimeError("bad zip archive")), "error: best.ckpt is corrupt"),
    ],
)
def test_other_failures_exit_with_2(fail, error, words):
    status, printed = fail(error)
    assert status == 2
    assert words in printed


def test_losing_another_rank_is_no_bug(fail):
    status, printed = fail(RuntimeError("Connection closed by peer"))
    assert status == 1
    assert printed.startswith("error: another process of this job has ended")


def test_windows_does_not_expand_a_scripts_arguments(monkeypatch, tmp_path):
    def run(command, **options):
        sys.exit(list(command))

    (tmp_path / "train.py").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(typer.core, "os", SimpleNamespace(**vars(os) | {"name": "nt"}))
    monkeypatch.setattr(watching, "run", run)
    monkeypatch.setattr(sys, "argv", ["detsan", "run", "train.py", "*.py", "~", "$PATH"])
    with pytest.raises(SystemExit) as leaving:
        cli.main()
    assert leaving.value.code == ["train.py", "*.py", "~", "$PATH"]


def windows_record(cause, line):
    thread = f'Current thread 0x00cc (most recent call first):\n  File "a.py", line {line} in fit\n'
    return f"Windows fatal exception: {cause}\n\n{thread}"


@pytest.mark.parametrize("cause", ["access violation", "stack overflow", "code 0xc000001d"])
def test_a_crash_on_windows_is_told_from_an_exception_that_was_handled(cause):
    handled = windows_record("code 0x8001010d", 1) + windows_record("code 0xc0000139", 2)
    assert crash_entry(ProcessRecord(crash=handled), []) is None
    finding = crash_entry(ProcessRecord(crash=handled + windows_record(cause, 3)), []).finding
    assert finding.message == f"the process crashed in native code: {cause}"
    assert finding.location.line == 3


@pytest.mark.parametrize(
    ("file", "owner"),
    [
        ("/env/bin/yolo", "runtime"),
        ("/env/Scripts/yolo.exe/__main__.py", "runtime"),
        ("/env/Scripts/yolo-script.py", "runtime"),
        ("/project/Scripts/train.py", "user"),
        ("/project/trainer/__main__.py", "user"),
    ],
)
def test_a_console_script_is_not_the_users_code(file, owner):
    assert owner_of(file) == owner


def test_an_access_violation_that_windows_lets_the_script_handle_is_no_crash():
    process = ProcessRecord(crash="Windows fatal exception: access violation\n\n")
    assert not merge_entries([process], 0)
    assert len(merge_entries([process], 0xC0000005)) == 1
