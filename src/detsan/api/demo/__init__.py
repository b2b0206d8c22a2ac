"""`detsan demo`: catch a bug in an ordinary script, and then train on the same data."""

import itertools
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

from detsan.api.demo.cells import write_cells
from detsan.api.extras import require_train_extra
from detsan.api.predict import predict
from detsan.api.train import train
from detsan.errors import DetsanError
from detsan.findings import Report
from detsan.findings.terminal import Terminal

_SCRIPT = "train_cells.py"
_EXPECTED_RULE = "target-count-mismatch"
_EPOCHS = 5


def demo() -> Path:
    """Catch a bug and train a detector, offline. Returns the new folder with the results."""
    require_train_extra("the demo")
    terminal = Terminal(sys.stderr)
    folder = _new_folder()
    cells, run, predictions = folder / "cells", folder / "run", folder / "predictions"
    write_cells(cells)
    terminal.status(f"generated microscope images of cells in {cells}")

    _announce(
        "1. An ordinary Lightning script, which wrongly puts all cells of an image in one mask",
        f"cd {folder} && detsan run {_SCRIPT}",
    )
    catch_merged_masks(folder)

    _announce(
        "2. The same data, trained by detsan from random weights",
        f"detsan train {cells} --model mask-rcnn --backbone-weights none "
        f"--epochs {_EPOCHS} --out {run}",
    )
    train(cells, model="mask-rcnn", backbone_weights="none", epochs=_EPOCHS, out=run)

    images = cells / "val" / "images"
    _announce(
        "3. The trained model's predictions", f"detsan predict {run} {images} --out {predictions}"
    )
    predict(run, images, out=predictions)
    return folder


def catch_merged_masks(folder: Path) -> None:
    """Run the buggy script on `folder`/cells under `detsan run`, which must find the bug."""
    (folder / _SCRIPT).write_bytes((files(__name__) / _SCRIPT).read_bytes())
    report = folder / "report.json"
    # A pyproject.toml in a parent folder may have a [tool.detsan] that ignores this rule.
    (folder / "pyproject.toml").write_text("[tool.detsan]\n")
    command = [sys.executable, "-m", "detsan", "run", "--report", report.name, _SCRIPT]
    subprocess.run(command, cwd=folder, check=False)
    if not report.exists() or _EXPECTED_RULE not in {
        error.rule for error in Report.read(report).errors
    }:
        raise DetsanError(f"{_SCRIPT} ended before it reached its bug; see its output above")


def _new_folder() -> Path:
    names = (f"detsan-demo-{number}" for number in itertools.count(2))
    folder = next(p for p in map(Path, itertools.chain(["detsan-demo"], names)) if not p.exists())
    try:
        folder.mkdir()
    except OSError as error:
        raise DetsanError(f"cannot create {folder}: {error.strerror}") from error
    return folder


def _announce(title: str, command: str) -> None:
    print(f"\n{title}\n\n    $ {command}\n", file=sys.stderr, flush=True)
