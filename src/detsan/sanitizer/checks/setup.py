"""Mistakes in how the model and the loaders are set up. Each is checked once."""

import os
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from detsan.findings import Finding, counted
from detsan.sanitizer import internals
from detsan.sanitizer.attribution.layout import Layout
from detsan.sanitizer.engine.check import Check, sampled
from detsan.sanitizer.engine.events import Backward, Forward, Served
from detsan.sanitizer.recording import stacks, user_names
from detsan.sanitizer.recording.trees import tensors_in
from detsan.sanitizer.runtime.imports import own_imports

_SHARED_MEMORY = "/dev/shm"
_MB = 2**20


class SetupCheck(Check):
    """Checks DataParallel's inputs, frozen normalization layers and the workers' resources."""

    def start(self) -> None:
        self._called: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._trained: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    @sampled
    def on_forward(self, forward: Forward) -> None:
        module = forward.module
        if isinstance(module, nn.DataParallel) and module not in self._called:
            self._called.add(module)
            for finding in _scatter(module, forward.call.inputs.tree):
                self.report(finding)

    @sampled
    def before_backward(self, backward: Backward) -> None:
        for call in self.engine.state.calls.learning:
            module = call.module()
            if module is not None and module not in self._trained:
                self._trained.add(module)
                self._check_frozen_norms(module, call.stack)

    @sampled
    def on_batch(self, served: Served) -> None:
        if served.record.number == 0 and (in_flight := served.loader_pass.prefetched):
            tensors = list(tensors_in(served.data))
            for finding in (*_shared_memory(tensors, in_flight), *_descriptors(tensors, in_flight)):
                self.report(finding)

    def _check_frozen_norms(self, model: nn.Module, stack: stacks.Stack) -> None:
        frozen = {
            n: _has_initial_values(norm) for n, norm in model.named_modules() if _is_frozen(norm)
        }

        def report(flags: list[Any]) -> None:
            if names := [name for name, flag in zip(frozen, flags, strict=True) if flag]:
                layers = counted(len(names), "frozen normalization layer")
                message = (
                    f"initial statistics (mean 0, variance 1) in {layers}, first in {names[0]}"
                )
                finding = Finding("frozen-norm-untrained", message, evidence={"layers": names})
                self.engine.report(finding, stack)

        if frozen:
            self.read(list(frozen.values()), report)


def _scatter(wrapper: "nn.DataParallel[Any]", inputs: Any) -> Iterator[Finding]:
    devices = len(wrapper.device_ids)
    layout = Layout(inputs)
    if devices == 1 or not layout.size:
        return
    if layout.lists:
        what = "each tensor of a per-sample list, instead of the list"
    elif any(not rows.stacked for rows in layout.rows):
        what = "a flat target table evenly, ignoring which image each row belongs to"
    else:
        return
    condition = "" if devices else "on two GPUs or more, "
    yield Finding("data-parallel-scatter", f"{condition}DataParallel splits {what}")


def _is_frozen(module: nn.Module) -> bool:
    """Whether it is a normalization layer that does not update its statistics."""
    statistics = getattr(module, "running_var", None)
    if not isinstance(statistics, Tensor) or not internals.has_values(statistics):
        return False
    is_custom = not str(getattr(type(module).forward, "__module__", "")).startswith("torch.")
    is_fixed = is_custom and not any(weight.requires_grad for weight in module.parameters())
    return is_fixed or not module.training or user_names.suggests_frozen(type(module).__name__)


def _has_initial_values(norm: Any) -> Tensor:
    """Whether a normalization layer still has its initial statistics, weight and bias.

    Weight and bias count too, because weights from Caffe have the statistics folded into them.
    """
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
    with own_imports():
        import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    needed = in_flight * sum(tensor.numel() > 0 for tensor in tensors)
    if 0 < limit < needed:
        message = (
            f"the workers may hold {in_flight} batches, or {needed:,} tensors with one file "
            f"descriptor each, and the limit is {limit:,}"
        )
        yield Finding("loader-resources", message, certainty="likely")
