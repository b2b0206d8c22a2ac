"""Mistakes in how the model and the loaders are set up. Each is looked for once."""

import os
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from detsan.findings import Finding, counted
from detsan.sanitizer import internals
from detsan.sanitizer.attribution.batches import ServedBatch
from detsan.sanitizer.attribution.layout import Layout
from detsan.sanitizer.engine.engine import Context
from detsan.sanitizer.engine.pending import PendingFinding
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.calls import Call
from detsan.sanitizer.recording.readback import read_scalars
from detsan.sanitizer.recording.trees import tensors_in

_SHARED_MEMORY = "/dev/shm"
_MB = 2**20


class SetupCheck:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._called: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._trained: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def model_called(self, call: Call) -> None:
        if call.module in self._called:
            return
        self._called.add(call.module)
        if isinstance(call.module, nn.DataParallel):
            self._submit(_scatter(call.module, call.inputs.tree), call.stack)

    def model_trained(self, call: Call) -> None:
        if call.module not in self._trained:
            self._trained.add(call.module)
            self._submit(_frozen_norms(call.module), call.stack)

    def batch_served(self, batch: ServedBatch) -> None:
        loader = batch.loader_pass.loader
        if batch.number == 0 and loader.num_workers:
            tensors = list(tensors_in(batch.data.tree))
            in_flight = loader.num_workers * (loader.prefetch_factor or 2)
            self._submit(_shared_memory(tensors, in_flight), stacks.capture())
            self._submit(_descriptors(tensors, in_flight), stacks.capture())

    def _submit(self, findings: Iterator[Finding], stack: stacks.Stack) -> None:
        for finding in findings:
            self._context.reporter.submit(PendingFinding(finding, stack))


def _scatter(wrapper: "nn.DataParallel[Any]", inputs: Any) -> Iterator[Finding]:
    devices = len(wrapper.device_ids)
    layout = Layout(inputs)
    if devices == 1 or not layout.size:
        return
    if layout.lists:
        what = "each tensor of a per-sample list, instead of the list"
    elif any(not rows.stacked for rows in layout.rows):
        what = "a flat target table evenly, whichever image each row belongs to"
    else:
        return
    if devices:
        yield Finding("data-parallel-scatter", f"DataParallel splits {what}")
    else:
        yield Finding("data-parallel-scatter", f"on two GPUs or more, DataParallel splits {what}")


def _frozen_norms(model: nn.Module) -> Iterator[Finding]:
    frozen = {name: module for name, module in model.named_modules() if _is_frozen_norm(module)}
    untouched = read_scalars([_is_as_built(module) for module in frozen.values()])
    if names := [name for name, flag in zip(frozen, untouched, strict=True) if flag]:
        layers = counted(len(names), "frozen normalisation layer")
        message = f"mean 0 and variance 1, as built, in {layers}, from {names[0]} on"
        yield Finding("frozen-norm-untrained", message, evidence={"layers": names})


def _is_frozen_norm(module: nn.Module) -> bool:
    statistics = getattr(module, "running_var", None)
    if not isinstance(statistics, Tensor) or not internals.has_values(statistics):
        return False
    return "Frozen" in type(module).__name__ or not module.training


def _is_as_built(norm: Any) -> Tensor:
    """Weights from Caffe have the statistics folded into scale and shift, so those count too."""
    defaults = ((norm.running_mean, 0), (norm.running_var, 1), (norm.weight, 1), (norm.bias, 0))
    with torch.no_grad():
        gaps = [
            (values - default).abs().max() for values, default in defaults if values is not None
        ]
        return torch.stack([gap.float() for gap in gaps]).max() < 1e-4


def _shared_memory(tensors: list[Tensor], in_flight: int) -> Iterator[Finding]:
    if not os.path.isdir(_SHARED_MEMORY):
        return
    space = os.statvfs(_SHARED_MEMORY)
    available = space.f_blocks * space.f_frsize
    needed = in_flight * sum(tensor.numel() * tensor.element_size() for tensor in tensors)
    if 0 < available < needed:
        message = (
            f"the workers may hold {in_flight} batches, or {needed / _MB:,.0f} MB, "
            f"and {_SHARED_MEMORY} has {available / _MB:,.0f} MB"
        )
        yield Finding("loader-resources", message, certainty="likely")


def _descriptors(tensors: list[Tensor], in_flight: int) -> Iterator[Finding]:
    if torch.multiprocessing.get_sharing_strategy() != "file_descriptor":
        return
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    needed = in_flight * sum(tensor.numel() > 0 for tensor in tensors)
    if 0 < limit < needed:
        message = (
            f"the workers may hold {in_flight} batches, or {needed:,} tensors with a descriptor "
            f"each, and the limit is {limit:,}"
        )
        yield Finding("loader-resources", message, certainty="likely")
