"""What the check for NaN keeps of one training loop, and what it reads at each step."""

import weakref
from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from detsan.sanitizer import internals
from detsan.sanitizer.attribution.batches import ServedBatch
from detsan.sanitizer.checks.nonfinite.optimizers import TrialStep
from detsan.sanitizer.checks.nonfinite.step_rerun import StepRerun
from detsan.sanitizer.engine.pending import PendingFinding
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.readback import plain
from detsan.sanitizer.runtime.signals import suppress_own


@dataclass
class Suspect:
    """A non-finite loss or gradient that no optimizer has used yet."""

    pending: PendingFinding
    is_explained: bool
    loss_is_finite: bool
    batch: ServedBatch | None
    is_latest: bool = True  # no other backward pass has come since
    modules: list["weakref.ref[nn.Module]"] = field(default_factory=list)  # if it has no optimizer


@dataclass
class Loop:
    optimizers: weakref.WeakSet[Optimizer] = field(default_factory=weakref.WeakSet)
    suspect: Suspect | None = None
    rerun: StepRerun | None = None
    trial: TrialStep | None = None  # an optimizer is running that may skip the suspect's step
    plain_gradients: int | None = None  # their number, if all were dense and on one device
    skips: int = 0  # steps in a row with non-finite gradients
    accumulates_bad: bool = False  # this backward pass adds to gradients that are not finite
    # The loss terms that a model returned, until a backward pass follows.
    terms: tuple[list[Tensor], stacks.Stack] | None = None
    loss: float | None = None  # the sum of the finite losses since the last optimizer step
    loss_stack: stacks.Stack = field(default_factory=list)
    has_stepped: bool = False  # since the last backward pass
    is_probing: bool = False  # an optimizer is calling its closure again, on weights that it tries


def are_plain(gradients: list[Tensor]) -> bool:
    """Whether all are dense, whole and on one device, so that they need no sorting."""
    devices = {gradient.device for gradient in gradients}
    is_one_device = len(devices) == 1 and devices.pop().type != "meta"
    return is_one_device and all(internals.local_values(g) is g for g in gradients)


def loss_and_norms(loss: Tensor | None, gradients: list[Tensor], were_plain: bool) -> list[Tensor]:
    """One vector per device. The loss comes first, or 0 in its place."""
    first = torch.zeros(()) if loss is None else plain(internals.local_values(loss))
    first = first.reshape(()) if first.dim() else first
    with torch.no_grad():
        if were_plain:
            with suppress_own(RuntimeError):  # the script has moved some since
                return [torch.stack([first, *internals.norms(gradients)])]
        groups: dict[torch.device, list[Tensor]] = defaultdict(list)
        for gradient in map(internals.local_values, gradients):
            groups[gradient.device].append(gradient)
        norms = {device: list(internals.norms(group)) for device, group in groups.items()}
        beside_loss = norms.pop(first.device, [])
        return [torch.stack(each) for each in ([first, *beside_loss], *norms.values())]
