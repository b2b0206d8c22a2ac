"""The files of a training run."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from detsan.errors import DetsanError
from detsan.files import write_atomically
from detsan.training.options import Options

if TYPE_CHECKING:
    from detsan.training.settings import RunSettings

FORMAT = 1


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings = path / "settings.json"
        self.findings = path / "findings.json"
        self.metrics = path / "metrics.json"
        self.history = path / "metrics.csv"
        self.tensorboard = path / "tensorboard"
        self.results = path / "results.html"
        self.best = path / "best.ckpt"
        self.last = path / "last.ckpt"

    def require_unused(self) -> None:
        """Refuse a folder with any file that a run writes. Others, such as logs, are fine."""
        if self.path.exists() and not self.path.is_dir():
            raise DetsanError(f"{self.path} is a file; the run needs a folder")
        # Not findings.json, which a run leaves even if its rehearsal fails.
        outputs = [self.settings, self.best, self.last, self.metrics]
        outputs += [self.history, self.tensorboard, self.results]
        if existing := next((path for path in outputs if path.exists()), None):
            raise DetsanError(
                f"{self.path} already holds a run ({existing.name}), and a run is never "
                "overwritten: choose another folder, or add --resume"
            )

    def start(self, settings: "RunSettings") -> None:
        _write_json(self.settings, msgspec.to_builtins(settings))

    def read_options(self) -> Options:
        return msgspec.convert(_read_json(self.settings)["options"], Options)

    def read_metrics(self) -> dict[str, float]:
        """Read metrics.json. The result is empty on a node that does not share rank 0's disk."""
        return _read_json(self.metrics) if self.metrics.exists() else {}

    def write_metrics(self, metrics: Mapping[str, float]) -> None:
        _write_json(self.metrics, metrics)


def find_checkpoint(run: Path) -> Path:
    """Return the best checkpoint of a run folder, or `run` itself if it is a file."""
    if run.is_file():
        return run
    if not run.exists():
        raise DetsanError(f"there is no run at {run}")
    folder = RunFolder(run)
    if folder.best.is_file():
        return folder.best
    if folder.last.is_file():
        raise DetsanError(f"{run} has not been validated yet; to use it anyway, pass {folder.last}")
    raise DetsanError(f"{run} holds no checkpoint: pass the folder that `detsan train` wrote")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        values: dict[str, Any] = json.loads(path.read_bytes())
        is_newer = values.pop("format") > FORMAT
    except (OSError, ValueError, KeyError) as error:
        raise DetsanError(f"cannot read {path}: {error}") from error
    if is_newer:
        raise DetsanError(f"{path} was written by a newer detsan; upgrade to read it")
    return values


def _write_json(path: Path, values: Mapping[str, Any]) -> None:
    try:
        write_atomically(path, json.dumps({"format": FORMAT, **values}, indent=2) + "\n")
    except OSError as error:
        raise DetsanError(f"cannot write {path}: {error.strerror}") from error
