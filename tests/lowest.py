"""Run each command at both ends of what pyproject.toml allows: `make lowest`.

Each extra is installed with exactly its lower bounds, on the oldest Python. "newest" is all of them
in their latest versions, on the newest Python. This script needs uv and tomli, and builds each
environment inside the one that it runs in.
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
NEWEST_PYTHON = os.environ.get("NEWEST_PYTHON", "3.14")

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
# A rehearsal replaces functions of pathlib and glob, whose internals change with Python.
GLOB = """
from pathlib import Path

Path("cells/new.txt").touch()
assert Path("cells/new.txt") in Path("cells").glob("*.txt")
assert len(list(Path("cells/val/images").rglob("*.png"))) == 2
"""
CRASH = "RuntimeError: CUDA error: device-side assert triggered\n"
FILES = {"bad_label.py": BAD_LABEL, "glob_files.py": GLOB, "crash.log": CRASH, "empty.py": ""}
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
        "run --rehearse glob_files.py": 0,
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


def install(name: str, python: str, extra: str, versions: list[str]) -> Path:
    """Build a new environment with an extra, and return its Python."""
    print(f"{name}: Python {python}", *versions, flush=True)
    venv, uv = Path(sys.prefix, name), [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "venv", "--clear", "--python", python, venv], check=True)
    project = ["--editable", str(ROOT) if extra == "base" else f"{ROOT}[{extra}]"]
    subprocess.run([*uv, "pip", "install", "--python", venv, *project, *versions], check=True)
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


def all_pass(name: str) -> bool:
    if name == "newest":
        python = install(name, NEWEST_PYTHON, "export", [])
        commands = dict(case for each in COMMANDS.values() for case in each.items())
        del commands[YOLO]  # an earlier command trains that run, on two ranks
    else:
        python, commands = install(name, OLDEST_PYTHON, name, pins(name)), COMMANDS[name]
    with tempfile.TemporaryDirectory(prefix="detsan-lowest-") as scratch:
        folder = Path(scratch)
        subprocess.run([python, "-c", WRITE_CELLS], cwd=folder, check=True)
        for file, text in FILES.items():
            (folder / file).write_text(text)
        results = [passes(python, *case, folder) for case in commands.items()]
    return all(results)


if __name__ == "__main__":
    results = [all_pass(name) for name in sys.argv[1:] or [*COMMANDS, "newest"]]
    sys.exit(0 if all(results) else 1)
