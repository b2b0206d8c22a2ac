"""Install exactly the lower bounds of pyproject.toml, and run each command once: `make lowest`.

It needs uv and tomli, and builds each environment inside the one that it runs in.
"""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import tomli

ROOT = Path(__file__).resolve().parents[1]
OLDEST_PYTHON = os.environ.get("LOWEST_PYTHON", "3.10")

WRITE_CELLS = """
from pathlib import Path
from detsan.api.demo.cells import write_cells

write_cells(Path("cells"), train=4, val=2)
"""
BAD_LABEL = """
import torch

logits = torch.nn.Linear(4, 3)(torch.rand(2, 4))
torch.nn.functional.cross_entropy(logits, torch.tensor([0, 3]))
"""
CRASH = "RuntimeError: CUDA error: device-side assert triggered\n"
QUICK = "cells --backbone-weights none --epochs 1"
MASKS = f"train {QUICK} --model mask-rcnn --backbone resnet10t --out masks"
YOLO = f"train {QUICK} --model yolov3 --cfg yolov3-tiny --out yolo"

# The commands of each extra, with their exit status. An extra includes those before it.
COMMANDS = {
    "base": {
        "--help": 0,
        "train --help": 0,
        "explain box-unmatched": 0,
        "explain crash.log": 1,
        "check cells --html check.html --report check.json": 0,
        "fix cells --diff": 0,
        "run empty.py": 0,
    },
    "train": {
        "run bad_label.py": 1,
        "replay BUNDLE": 1,
        MASKS: 0,
        f"{YOLO} --devices 2 --workers 1": 0,
        "evaluate masks cells": 0,
        "predict masks cells/val/images --out found": 0,
        "export masks --format state-dict": 0,
        "export yolo --format darknet": 0,
        "demo": 0,
    },
    "export": {MASKS: 0, YOLO: 0, "export masks": 0, "export yolo": 0},
}


def pins(extra: str) -> list[str]:
    """Turn each lower bound into an exact version. A resolver's "lowest" may choose a later one."""
    project = tomli.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = {"base": project["dependencies"], **project["optional-dependencies"]}
    versions = {}
    for name in list(COMMANDS)[: list(COMMANDS).index(extra) + 1]:
        versions |= dict(re.findall(r"^([\w-]+)>=([\d.]+)", "\n".join(declared[name]), re.M))
    return [f"{package}=={version}" for package, version in sorted(versions.items())]


def install(extra: str) -> Path:
    """Build a new environment for an extra, and return its Python."""
    venv, uv = Path(sys.prefix, extra), [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "venv", "--clear", "--python", OLDEST_PYTHON, venv], check=True)
    project = ["--editable", str(ROOT) if extra == "base" else f"{ROOT}[{extra}]"]
    subprocess.run([*uv, "pip", "install", "--python", venv, *project, *pins(extra)], check=True)
    return venv / "bin" / "python"


def passes(python: Path, command: str, status: int, folder: Path) -> bool:
    if bundle := next(folder.glob(".detsan/*/rank-0/*"), None):
        command = command.replace("BUNDLE", str(bundle.relative_to(folder)))
    done = subprocess.run(
        [python, "-m", "detsan", *shlex.split(command)],
        cwd=folder,
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    is_right = done.returncode == status and "[check-failed]" not in done.stdout
    print(f"{'ok' if is_right else 'FAILED':6} detsan {command}", flush=True)
    if not is_right:
        print(f"{done.stdout}\nexit status {done.returncode}, expected {status}", flush=True)
    return is_right


def all_pass(extra: str) -> bool:
    print(f"{extra}: {' '.join(pins(extra))}", flush=True)
    python = install(extra)
    with tempfile.TemporaryDirectory(prefix="detsan-lowest-") as scratch:
        folder = Path(scratch)
        subprocess.run([python, "-c", WRITE_CELLS], cwd=folder, check=True)
        for name, text in {"bad_label.py": BAD_LABEL, "crash.log": CRASH, "empty.py": ""}.items():
            (folder / name).write_text(text)
        results = [passes(python, *case, folder) for case in COMMANDS[extra].items()]
    return all(results)


if __name__ == "__main__":
    results = [all_pass(extra) for extra in sys.argv[1:] or COMMANDS]
    sys.exit(0 if all(results) else 1)
