"""Each example gives the finding that its README promises, and none when it is fixed."""

import re
import runpy
import sys
from pathlib import Path

import pytest

import detsan

EXAMPLES = Path(__file__).parent.parent / "examples"
PROMISED = dict(
    re.findall(r"\| `(\w+\.py)` .* `([\w-]+)` \|", (EXAMPLES / "README.md").read_text())
)
SCRIPTS = sorted(path.name for path in EXAMPLES.glob("*.py") if path.name != "common.py")


@pytest.fixture
def run(monkeypatch):
    def script(name, *arguments):
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        with detsan.sanitize(bundles=False) as report:
            runpy.run_path(str(EXAMPLES / name))
        return report

    return script


@pytest.mark.parametrize("name", SCRIPTS)
def test_faulty(run, name):
    with pytest.raises(detsan.SanitizerError, match=PROMISED[name]):
        run(name)


@pytest.mark.parametrize("name", SCRIPTS)
def test_fixed(run, name):
    assert run(name, "--fixed").findings == []
