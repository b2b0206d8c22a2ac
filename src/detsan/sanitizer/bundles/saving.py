"""Writing a bundle: the finding, what reproduces it, its batch, and a picture of its sample."""

import json
import os
import platform
import shutil
import sys
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch

import detsan
from detsan.findings import Finding, Location
from detsan.findings.finding import json_safe
from detsan.sanitizer.attribution.result import Attribution
from detsan.sanitizer.bundles.format import MANIFEST, PICTURE, TENSORS, VERSION, Packer
from detsan.sanitizer.engine.pending import PendingFinding
from detsan.sanitizer.runtime.journal import Journal
from detsan.sanitizer.runtime.shared_folder import SharedFolder

CAP_BYTES = 64 * 2**20
_MAX_BUNDLES = 8  # per process


class BundleSaver:
    def __init__(self, journal: Journal | None) -> None:
        self._home = journal.folder.path if journal else None
        self._saved = 0

    def save(self, finding: Finding, pending: PendingFinding, blame: Attribution) -> str | None:
        """Save a bundle and return its folder, or None if there is nothing to save or it fails."""
        if self._saved >= _MAX_BUNDLES or not (pending.repro or blame.batch):
            return None
        self._saved += 1
        if self._home is None:
            folder = SharedFolder.create()
            folder.live.rmdir()
            folder.remove_old_runs()
            self._home = folder.path
        parent = self._home / f"rank-{finding.rank or 0}"
        names = (f"step-{finding.step or 0}" + (f"-{n}" if n > 1 else "") for n in count(1))
        path = next(parent / name for name in names if not (parent / name).exists())
        partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
        try:
            partial.mkdir(parents=True)
            _write(partial, finding, pending, blame)
            partial.rename(path)
        except OSError:
            return None
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        return Location(str(path)).nearby().file


def _write(folder: Path, finding: Finding, pending: PendingFinding, blame: Attribution) -> None:
    packer, repro, batch = Packer(CAP_BYTES), pending.repro, blame.batch
    manifest: dict[str, Any] = {"format": VERSION, "finding": finding.to_dict()}
    manifest["versions"] = _versions()
    # The most important data comes first, since later data may not fit under the size limit.
    if batch:
        manifest["random"] = packer.pack({"cpu": batch.random.cpu, "cuda": batch.random.cuda})
    if repro:
        inputs = packer.pack(repro.inputs)
        manifest["exhibit"] = {"kind": repro.kind, "details": json_safe(repro.details)}
        manifest["exhibit"] |= {"inputs": inputs, "complete": not packer.left_out}
    if batch:
        manifest["batch"] = packer.pack(batch.data.tree)
    manifest["tensors_left_out"] = packer.left_out
    np.savez_compressed(folder / TENSORS, **packer.arrays)  # type: ignore[arg-type]
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1), encoding="ascii")
    if blame.shown:
        with suppress(ImportError):  # the script's interpreter may lack Pillow
            from detsan.sanitizer.bundles.picture import draw_sample

            if picture := draw_sample(*blame.shown):
                picture.save(folder / PICTURE)


def _versions() -> dict[str, str | None]:
    libraries = [
        name for name in ("torch", "torchvision", "lightning", "numpy") if name in sys.modules
    ]
    return {
        "detsan": detsan.__version__,
        "python": platform.python_version(),
        **{name: str(getattr(sys.modules[name], "__version__", "")) for name in libraries},
        "cuda": torch.version.cuda,
    }
