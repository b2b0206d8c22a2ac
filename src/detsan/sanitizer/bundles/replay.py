"""Reproducing a bundle's finding on the CPU.

A bundle is untrusted input. Its operator is never run if it takes an index, a stride or a file name
that could reach other memory. For such operators, only our check is run again.
"""

import json
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from detsan.detection.boxes import BoxConvention
from detsan.detection.targets import Classes
from detsan.detection.targets.batch import check_batch
from detsan.detection.targets.objects import Contract
from detsan.errors import DetsanError
from detsan.findings import Finding
from detsan.sanitizer import internals
from detsan.sanitizer.bundles.saving import CAP_BYTES, MANIFEST, PICTURE, TENSORS, VERSION, unpack
from detsan.sanitizer.checks.nonfinite.origin import Origin, is_finite
from detsan.sanitizer.checks.operators import table
from detsan.sanitizer.checks.operators.op_call import OpCall, Sink, Violation
from detsan.sanitizer.recording.readback import TorchArrays
from detsan.sanitizer.recording.trees import tensors_in
from detsan.sanitizer.runtime.shared_folder import find_bundle

# Safe to run, in addition to the operators that torch tags as pointwise.
_ARITHMETIC = """_to_copy sum mean prod std var std_mean var_mean linalg_vector_norm cumsum mm bmm
    addmm convolution _softmax _log_softmax logsumexp mse_loss smooth_l1_loss huber_loss
    binary_cross_entropy_with_logits native_batch_norm native_layer_norm""".split()


@dataclass(frozen=True)
class Replay:
    """A saved error, and the result of running it again."""

    finding: Finding
    reproduced: bool
    outcome: str  # one sentence on what was run, and what it gave
    batch: Any = None  # as the loader served it, with tuples as lists
    inputs: Any = None  # the operator's (args, kwargs), or the model's (images, targets)
    picture: Path | None = None
    versions: dict[str, Any] = field(default_factory=dict)


def replay_bundle(folder: Path) -> Replay:
    folder = find_bundle(folder.parent if folder.name == MANIFEST else folder)
    if not (folder / MANIFEST).is_file():
        inside = sorted(folder.glob(f"**/{MANIFEST}")) if folder.is_dir() else []
        hint = f"; did you mean {inside[-1].parent}?" if inside else ""
        raise DetsanError(f"{folder} is not a bundle: it has no {MANIFEST}{hint}")
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format"] > VERSION:
            raise DetsanError(f"{folder} was saved by a later detsan; upgrade to replay it")
        arrays = _read_arrays(folder / TENSORS)
        finding, repro = Finding.from_dict(manifest["finding"]), manifest.get("exhibit")
        inputs = unpack(repro["inputs"], arrays) if repro else None
        batch = unpack(manifest.get("batch"), arrays)
        result = _run(repro, inputs, finding) if repro else None
        versions = dict(manifest["versions"])
    except (
        OSError,
        EOFError,
        ValueError,
        LookupError,
        TypeError,
        RuntimeError,
        zipfile.BadZipFile,
    ) as error:
        raise DetsanError(f"{folder} is damaged: {type(error).__name__}: {error}") from error
    reproduced, outcome = result or (False, "it holds the batch, but no operator to run again")
    picture = folder / PICTURE if (folder / PICTURE).is_file() else None
    return Replay(finding, reproduced, outcome, batch, inputs, picture, versions)


def _read_arrays(path: Path) -> dict[str, Any]:
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > 2 * CAP_BYTES:
            raise ValueError("its tensors are over the size limit for a bundle")
    with np.load(path, allow_pickle=False) as archive:
        return dict(archive)


def _run(repro: dict[str, Any], inputs: Any, saved: Finding) -> tuple[bool, str]:
    name = repro["details"].get("operator", "")
    if repro["kind"] == "non-finite" and not _is_arithmetic(name):
        return False, f"replay runs only plain arithmetic, and not {name}"
    again = _KINDS[repro["kind"]](repro, inputs, saved)
    if again:
        return True, again
    if not repro["complete"]:
        return False, "some of its tensors did not fit under the size cap"
    return False, "the saved values do not reproduce the fault on this CPU"


def _check_operator(repro: dict[str, Any], inputs: Any, saved: Finding) -> str | None:
    name, (args, kwargs) = repro["details"]["operator"], inputs
    seen: list[Violation] = []

    def collect(violation: Violation) -> bool:
        seen.append(violation)
        return True

    (table.ATEN | table.TORCHVISION | table.BACKWARD)[name](
        OpCall(name, args, kwargs, Sink(collect))
    )
    rule = repro["details"].get("rule", saved.rule)  # the finding may name this violation's cause
    return next((v.finding.message for v in seen if v.finding.rule == rule), None)


def _check_contract(repro: dict[str, Any], inputs: Any, saved: Finding) -> str | None:
    details, (images, targets) = repro["details"], inputs
    parts = {
        "convention": BoxConvention(**details["convention"]),
        "classes": Classes(**details["classes"]),
    }
    result = check_batch(images, targets, Contract(**details | parts), TorchArrays(deferred=False))
    return next((found.message for found, _ in result.findings if found.rule == saved.rule), None)


def _is_arithmetic(name: str) -> bool:
    operator = internals.find_operator(name) if name.startswith("aten::") else None
    if operator is None:
        return False
    return torch.Tag.pointwise in operator.tags or name[6:].partition(".")[0] in _ARITHMETIC


def _run_arithmetic(repro: dict[str, Any], inputs: Any, saved: Finding) -> str | None:
    name, (args, kwargs) = repro["details"]["operator"], inputs
    if not repro["complete"]:
        return None
    operator: Any = internals.find_operator(name)
    result = next((t for t in tensors_in(operator(*args, **kwargs)) if not is_finite(t)), None)
    return None if result is None else Origin(result, operator, tuple(args), kwargs).describe()


_KINDS: dict[str, Callable[[dict[str, Any], Any, Finding], str | None]] = {
    "operator": _check_operator,
    "contract": _check_contract,
    "non-finite": _run_arithmetic,
}
