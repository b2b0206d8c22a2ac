"""The example plugin, found through its entry points by real processes."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from scripts import BIN, ENVIRONMENT, indices, only, run_script

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).parent.parent
PLUGIN = ROOT / "examples" / "plugin"
SCRIPT = """
    import sys
    from types import SimpleNamespace as Scene
    import torch

    sign, kind = map(int, sys.argv[1:])

    class Model(torch.nn.Conv2d):
        def forward(self, images, scenes):
            return sign * super().forward(images).square().mean()

    def sample(n):
        boxes, kinds = torch.tensor([[2.0 + n, 4, 8, 8]]), torch.tensor([kind if n == 3 else 0])
        return torch.rand(3, 32, 32), Scene(rectangles=boxes, kinds=kinds)

    def collate(samples):
        return torch.stack([image for image, _ in samples]), [scene for _, scene in samples]

    model = Model(3, 1, 1)
    for batch in torch.utils.data.DataLoader(list(map(sample, range(6))), 2, collate_fn=collate):
        model(*batch).backward()
"""


@pytest.fixture
def installed(tmp_path):
    """The environment of a process that has the plugin, laid out as pip would install it."""
    site = tmp_path / "site"
    (metadata := site / "detsan_example-1.dist-info").mkdir(parents=True)
    shutil.copy(PLUGIN / "detsan_example.py", site)
    (metadata / "METADATA").write_text("Name: detsan-example\nVersion: 1\n")
    groups = tomllib.loads((PLUGIN / "pyproject.toml").read_text())["project"]["entry-points"]
    lines = [f"[{g}]\n{name} = {to}\n" for g, own in groups.items() for name, to in own.items()]
    (metadata / "entry_points.txt").write_text("".join(lines))
    return ENVIRONMENT | {"PYTHONPATH": str(site)}


def run(folder, environment, sign=1, kind=4, options=()):
    command = ("train.py", str(sign), str(kind))
    return run_script(folder, SCRIPT, *options, command=command, env=environment).report


@pytest.mark.slow
def test_a_healthy_run_is_silent(tmp_path, installed):
    report = run(tmp_path, installed)
    assert (report.findings, report.summary["not_seen"]) == ([], [])


@pytest.mark.slow
def test_the_check_reports_its_rule_at_the_users_line(tmp_path, installed):
    finding = only(run(tmp_path, installed, sign=-1).findings, "loss-negative", "warning")
    assert (finding.location.file, finding.step, finding.count) == ("train.py", 0, 3)
    assert "1 - IoU" in finding.help


@pytest.mark.slow
def test_the_rule_can_be_ignored_and_explained_without_torch(tmp_path, installed):
    assert run(tmp_path, installed, sign=-1, options=("--ignore", "loss-negative")).findings == []
    (tmp_path / "site" / "torch.py").write_text("raise ImportError")
    command = [BIN / "detsan", "explain", "loss-negative"]
    done = subprocess.run(command, env=installed, capture_output=True, text=True, check=True)
    assert "The loss is below zero." in done.stdout


@pytest.mark.slow
def test_the_adapter_brings_the_target_rules(tmp_path, installed):
    finding = only(run(tmp_path, installed, kind=5).findings, "label-out-of-range", "error")
    assert indices(finding) == [3]


@pytest.mark.slow
def test_a_broken_plugin_is_named_and_ends_no_run(tmp_path, installed):
    (tmp_path / "site" / "detsan_example.py").write_text("import missing_package")
    report = run(tmp_path, installed)
    assert report.summary["exit_status"] == 0
    assert "detsan_example:NegativeLossCheck, which failed" in " ".join(report.summary["not_seen"])


def test_the_docs_show_the_example_as_it_is():
    page = (ROOT / "docs" / "extending.md").read_text()
    assert all(file.read_text() in page for file in PLUGIN.glob("*.*") if file.is_file())
