"""`detsan demo`: a crash caught in an ordinary script, and then a guarded training."""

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
_FAULT = "target-count-mismatch"
_EPOCHS = 5


def demo() -> Path:
    """Show a catch and a guarded training, offline. Returns the new folder that holds both."""
    require_train_extra("the demo")
    terminal = Terminal(sys.stderr)
    folder = _new_folder()
    cells, run, predictions = folder / "cells", folder / "run", folder / "predictions"
    write_cells(cells)
    terminal.status(f"drew some cells under a microscope, in {cells}")

    _announce(
        "1. An ordinary Lightning script, which gives all of an image's cells one mask",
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
    _announce("3. What it learned", f"detsan predict {run} {images} --out {predictions}")
    predict(run, images, out=predictions)
    return folder


def catch_merged_masks(folder: Path) -> None:
    """Run the faulty script on `folder`/cells, as its author would."""
    (folder / _SCRIPT).write_bytes((files(__name__) / _SCRIPT).read_bytes())
    report = folder / "report.json"
    # The project round the demo's folder may have a [tool.detsan] that hides this very finding.
    (folder / "pyproject.toml").write_text("[tool.detsan]\n")
    command = [sys.executable, "-m", "detsan", "run", "--report", report.name, _SCRIPT]
    subprocess.run(command, cwd=folder, check=False)
    if not report.exists() or _FAULT not in {error.rule for error in Report.read(report).errors}:
        raise DetsanError(f"{_SCRIPT} did not get as far as its fault; its output is above")


def _new_folder() -> Path:
    names = (f"detsan-demo-{number}" for number in itertools.count(2))
    folder = next(p for p in map(Path, itertools.chain(["detsan-demo"], names)) if not p.exists())
    try:
        folder.mkdir()
    except OSError as error:
        raise DetsanError(f"cannot make {folder} here: {error.strerror}") from error
    return folder


def _announce(title: str, command: str) -> None:
    print(f"\n{title}\n\n    $ {command}\n", file=sys.stderr, flush=True)
