"""Running one training script, offline and on one thread, in a folder of its own."""

import multiprocessing
import os
import runpy
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from shapes import write_shapes

import detsan

_HERE = Path(__file__).resolve().parent
_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "OMP_NUM_THREADS": "1",
    "YOLO_AUTOINSTALL": "false",
    "YOLO_OFFLINE": "true",
}
# Imports take longer than the training. Ultralytics is left out, since it patches torch and OpenCV.
_PRELOADED = [
    "detsan.sanitizer.session",
    "matplotlib.pyplot",
    "mmengine.runner",
    "rfdetr.training",
    "transformers.models.detr.modeling_detr",
    "transformers.trainer",
]
_TIMEOUT_S = 900
_FORKS = multiprocessing.get_context("forkserver")


def prepare(out: Path) -> None:
    """Set up this process for its runs. The frameworks keep their settings under `out`."""
    out.mkdir(parents=True, exist_ok=True)
    os.environ.update(_ENVIRONMENT, YOLO_CONFIG_DIR=str(out), RF_HOME=str(out))
    _FORKS.set_forkserver_preload(_PRELOADED)


@dataclass
class Run:
    script: list[str]  # its name, and any arguments of its own
    folder: Path
    fault: str = "none"

    def __post_init__(self) -> None:
        write_shapes(self.folder / "data")  # a copy of its own: Ultralytics writes caches into it
        (self.folder / "cwd").mkdir()

    @property
    def output(self) -> str:
        return (self.folder / "output.txt").read_text()

    @property
    def report(self) -> detsan.Report:
        return detsan.Report.read(self.folder / "report.json")

    def as_command(self, *options: str) -> int:
        """Run it under `detsan run`, and return the exit status."""
        launcher = [sys.executable, "-m", "detsan", "run", "--report", self.folder / "report.json"]
        with (self.folder / "output.txt").open("w") as output:
            command, cwd = [*launcher, *options, *self._argv], self.folder / "cwd"
            return subprocess.call(
                command, cwd=cwd, stdout=output, stderr=output, timeout=_TIMEOUT_S
            )

    def in_fork(self, is_watched: bool) -> None:
        """Run it with the libraries already imported, plainly or under `detsan.sanitize()`."""
        process = _FORKS.Process(target=self._run_here, args=(is_watched,))
        process.start()
        process.join(_TIMEOUT_S)
        process.kill()  # if it hangs. The trial then fails for lack of a report

    @property
    def _argv(self) -> list[str]:
        name, *arguments = self.script
        return [str(_HERE / name), str(self.folder / "data"), self.fault, *arguments]

    def _run_here(self, is_watched: bool) -> None:
        with (self.folder / "output.txt").open("w") as output:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(output.fileno(), stream.fileno())
        multiprocessing.set_start_method(None, force=True)  # DataLoader workers start as usual
        os.chdir(self.folder / "cwd")
        sys.argv = self._argv
        if not is_watched:
            runpy.run_path(sys.argv[0], run_name="__main__")
            return
        try:
            with detsan.sanitize() as report:
                runpy.run_path(sys.argv[0], run_name="__main__")
        finally:
            report.write(self.folder / "report.json")
