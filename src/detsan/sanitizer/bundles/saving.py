"""Writes a bundle: the finding, what reproduces it, its batch, and a picture of its sample.

Nested tensors are stored as JSON and NumPy arrays, so that reading a bundle runs no code.
"""

import json
import math
import os
import platform
import shutil
import sys
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import detsan
from detsan.detection.adapters import DetectionBatch, parse_batch
from detsan.detection.arrays import to_numpy
from detsan.detection.images import channels_first, find_images
from detsan.detection.targets import check_objects
from detsan.detection.targets.batch import target_to_numpy
from detsan.detection.targets.conventions import ConventionInference
from detsan.findings import Finding, Location
from detsan.findings.finding import json_safe
from detsan.pages.picture import Picture
from detsan.sanitizer.attribution.batches import ServedBatch
from detsan.sanitizer.attribution.finder import Attribution
from detsan.sanitizer.attribution.naming import layers_of
from detsan.sanitizer.engine.pending import PendingFinding
from detsan.sanitizer.recording.readback import plain
from detsan.sanitizer.recording.trees import children
from detsan.sanitizer.recording.variables import attributes
from detsan.sanitizer.runtime.journal import Journal
from detsan.sanitizer.runtime.shared_folder import SharedFolder, new_bundle_folder
from detsan.sanitizer.runtime.signals import suppress_own

VERSION = 1
MANIFEST, TENSORS, PICTURE = "bundle.json", "tensors.npz", "sample.png"
CAP_BYTES = 64 * 2**20

_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_MAX_DEPTH = 8
_MAX_BUNDLES = 8  # per process
_MIN_SIDE_PX = 512


class BundleSaver:
    """Saves in the run's shared folder, and gives the path that the bundle has after the run."""

    def __init__(self, journal: Journal | None) -> None:
        self._folder = journal.folder if journal and journal.has_launcher else None
        self._saved = 0
        self._is_outside = False

    def save(self, finding: Finding, pending: PendingFinding, blame: Attribution) -> str | None:
        """Save a bundle and return its folder, or None if there is nothing to save or it fails."""
        if self._saved >= _MAX_BUNDLES or not (pending.repro or blame.batch):
            return None
        self._saved += 1
        folder = self._folder_for(blame)
        parent = folder.path / f"rank-{finding.rank or 0}"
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
        return Location(str(folder.destination / parent.name / path.name)).nearby().file

    def _folder_for(self, blame: Attribution) -> SharedFolder:
        if not self._is_outside and _has_folders_as_classes(blame.batch):
            self._folder, self._is_outside = SharedFolder.create(), True
            shutil.rmtree(self._folder.live)  # it has no run, so its bundles stay where they are
        self._folder = self._folder or SharedFolder(new_bundle_folder())
        return self._folder


def _has_folders_as_classes(batch: ServedBatch | None) -> bool:
    """Whether the dataset lists the working folder's subfolders, as `ImageFolder(".")` does.

    In the next run, `.detsan/` would be one of its classes.
    """
    with suppress_own(Exception):
        if batch is not None:
            folders = {entry.name for entry in os.scandir() if entry.is_dir()}
            layers = layers_of(batch.loader_pass.dataset, 0)
            return len(folders) > 1 and any(
                type(names) in (list, dict)
                and len(names) == len(folders)
                and {name for name in names if type(name) is str} == folders
                for dataset, _ in layers
                for names in attributes(dataset).values()
            )
    return False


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
    if blame.shown and (picture := _picture_of(*blame.shown, blame.inference)):
        with suppress(ImportError):  # the script's interpreter may lack Pillow
            from detsan.pages.raster import draw

            draw(picture, _MIN_SIDE_PX).save(folder / PICTURE)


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


class Packer:
    """Packs nested tensors. Once the size limit is reached, only shapes and dtypes are kept."""

    def __init__(self, cap_bytes: int) -> None:
        self.arrays: dict[str, NDArray[Any]] = {}
        self.left_out = 0
        self._room = cap_bytes
        self._names: dict[tuple[Any, ...], str] = {}
        self._alive: list[Tensor] = []  # kept so that no memory address is reused

    def pack(self, node: Any, depth: int = 0) -> Any:
        if isinstance(node, np.ndarray) and node.dtype.kind in "biuf":
            return self._pack_tensor(torch.from_numpy(node.copy())) | {"numpy": True}
        if isinstance(node, Tensor):
            return self._pack_tensor(node)
        if isinstance(node, float) and not math.isfinite(node):
            return {"float": str(node)}
        if node is None or isinstance(node, bool | int | float | str):
            return node
        if isinstance(node, _CONSTANTS):
            return {"torch": str(node).removeprefix("torch.")}
        if isinstance(node, torch.device):
            return {"device": str(node)}
        if depth < _MAX_DEPTH and isinstance(node, list | tuple):
            return [self.pack(item, depth + 1) for item in node]
        if depth < _MAX_DEPTH and (isinstance(node, Mapping) or children(node)):
            return {"dict": {str(k): self.pack(v, depth + 1) for k, v in children(node).items()}}
        return {"unsaved": type(node).__name__}

    def _pack_tensor(self, tensor: Tensor) -> dict[str, Any]:
        record = {"shape": list(tensor.shape), "dtype": str(tensor.dtype).removeprefix("torch.")}
        return record | {"tensor": self._store(plain(tensor))}

    def _store(self, tensor: Tensor) -> str | None:
        readable = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized)
        identity = (
            (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype) if readable else ()
        )
        if identity not in self._names:
            values = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
            size = values.numel() * values.element_size()
            if not readable or size > self._room:
                self.left_out += 1
                return None
            self._room -= size
            self._alive.append(tensor)
            self._names[identity] = str(len(self.arrays))
            self.arrays[self._names[identity]] = values.cpu().numpy()
        return self._names[identity]


def unpack(node: Any, arrays: Mapping[str, NDArray[Any]]) -> Any:
    """Rebuild packed data on the CPU. A tensor that was left out becomes zeros, using no memory."""
    if isinstance(node, list):
        return [unpack(item, arrays) for item in node]
    if not isinstance(node, dict):
        return node
    if "dict" in node:
        return {key: unpack(value, arrays) for key, value in node["dict"].items()}
    if "tensor" in node:
        dtype = _constant(node["dtype"])
        if node["tensor"] is None:
            return torch.zeros((), dtype=dtype).expand(node["shape"])
        array = arrays[node["tensor"]]
        return array if node.get("numpy") else torch.from_numpy(array).to(dtype)
    if "float" in node:
        return float(node["float"])
    if "torch" in node:
        return _constant(node["torch"])
    return torch.device("cpu") if "device" in node else None


def _constant(name: str) -> Any:
    value = vars(torch).get(name)
    if not isinstance(value, _CONSTANTS):
        raise ValueError(f"{name!r} is not a dtype, layout or memory format")
    return value


def _picture_of(data: Any, position: int, inference: ConventionInference | None) -> Picture | None:
    """Return the picture of the sample at `position`, or None if the batch has no image there."""
    found = parse_batch(data)
    batch = found and found.on_host()
    images = batch.images if batch else find_images(data)
    if position >= len(images) or getattr(images[position], "is_meta", False):
        return None
    image = to_numpy(images[position])
    if not batch or position >= len(batch.targets):
        return Picture.of_sample(image, {}, None)
    target = target_to_numpy(batch.targets[position])
    objects = DetectionBatch([channels_first(image)], [target]).objects(batch.inference(inference))
    defects = (defect for defect in check_objects(objects) if defect.severity != "note")
    return Picture.of_sample(image, target, objects, [row for d in defects for row in d.rows])
