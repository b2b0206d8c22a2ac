"""Libraries with known bugs, simulated by packages of the same name and version."""

import os
import sys
from pathlib import Path

import pytest
from scripts import ENVIRONMENT, only, run_command, run_script, watch

from detsan.sanitizer.runtime.versions import bugs_installed

PYENV = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
OLD_PYTHONS = sorted(PYENV.glob("versions/3.[6-9].*/bin/python"))


def install(folder, name, version):
    (folder / f"{name}.py").touch()
    (folder / f"{name}-{version}.dist-info").mkdir()
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    (folder / f"{name}-{version}.dist-info" / "METADATA").write_text(metadata)


@pytest.mark.parametrize(
    ("name", "bad", "good"),
    [
        ("torch", "1.8.0+cu111", "1.8.0+cu102"),
        ("torch", "1.8.1+cu111", "1.8.2+cu111"),
        ("torchvision", "0.8.2+cu110", "0.18.1"),
        ("torchvision", "0.2.2.post3", "0.9.0"),
        ("pycocotools", "2.0.10", "2.0.11"),
        ("pycocotools", "2.0.9", "2.0.1"),
        ("supervision", "0.26.0", "0.26.1"),
        ("gluoncv", "0.9.1", "0.9.2"),
        ("torchmetrics", "0.9.3", "1.9.0"),
        ("albumentations", "0.5.2", "2.0.5"),
    ],
)
def test_a_bad_version_and_its_neighbour(tmp_path, name, bad, good):
    for version in (bad, good):
        (tmp_path / version).mkdir()
        install(tmp_path / version, name, version)
    finding = only(list(bugs_installed([str(tmp_path / bad)])), "library-bug")
    assert finding.message.startswith(f"{name} {bad} ")
    assert not list(bugs_installed([str(tmp_path / good)]))


def test_a_bug_is_reported_once_at_the_import_and_stops_nothing(tmp_path):
    install(tmp_path, "pycocotools", "2.0.10")
    (tmp_path / "train.py").write_text("import os, pycocotools; os.write(2, b'training')")
    outcome = run_command(tmp_path, "--", "sh", "-c", "python train.py; python train.py")
    only(outcome.report.findings, "library-bug", "warning")
    assert outcome.status == 0
    assert outcome.err.count("2.0.10 fails") == 2  # and in the summary
    assert outcome.err.index("2.0.10 fails") < outcome.err.index("training")


def test_a_library_that_is_never_imported_does_no_harm(tmp_path):
    install(tmp_path, "pycocotools", "2.0.10")
    assert run_script(tmp_path, "import json").report.findings == []


def test_the_warning_can_be_silenced(tmp_path):
    install(tmp_path, "pycocotools", "2.0.10")
    assert "2.0.10" not in run_script(tmp_path, "import pycocotools", "--ignore", "library").err


def test_a_watched_block_reports_each_library(tmp_path, monkeypatch):
    install(tmp_path, "supervision", "0.26.0")
    install(tmp_path, "gluoncv", "0.8.0")
    monkeypatch.syspath_prepend(tmp_path)
    finders = len([f for f in sys.meta_path if "detsan" in type(f).__module__])
    findings = watch(lambda: exec("import supervision, gluoncv"))
    del sys.modules["supervision"], sys.modules["gluoncv"]
    assert [finding.evidence["library"] for finding in findings] == ["supervision", "gluoncv"]
    assert len([f for f in sys.meta_path if "detsan" in type(f).__module__]) == finders


@pytest.mark.skipif(not OLD_PYTHONS, reason="needs a Python before 3.10, from pyenv")
def test_a_python_that_is_too_old_to_watch_has_its_libraries_looked_up(tmp_path):
    install(tmp_path, "torch", "1.8.1+cu111")
    environment = ENVIRONMENT | {"PYTHONPATH": str(tmp_path)}
    outcome = run_command(tmp_path, "--", OLD_PYTHONS[0], "-c", "print(1)", env=environment)
    assert "randperm" in only(outcome.report.findings, "library-bug").message
    assert (outcome.status, outcome.out) == (2, "1\n")
    assert "anything inside Python 3." in outcome.report.summary["not_seen"][0]
