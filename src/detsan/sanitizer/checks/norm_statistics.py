"""NaN in the running statistics of norm layers, which no loss shows while the model trains."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from detsan.findings import Finding, counted
from detsan.sanitizer.engine.check import Check, sampled
from detsan.sanitizer.engine.events import Backward, Forward
from detsan.sanitizer.engine.pending import PendingFinding
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.timeline import Job, StepInfo
from detsan.sanitizer.recording.weights import is_plain, parameters_of

_MAX_WAITING = 16  # copies of statistics that wait for the engine's next transfer
_WHY = (
    "Training uses each batch's own statistics, so its loss stays finite. In eval mode the layer "
    "outputs NaN, and a running average never recovers from it."
)
_HELP = (
    "Call model.eval() before a call that only logs or profiles, and give it torch.zeros, not "
    "torch.empty. When you skip a step whose loss is NaN, restore the statistics too."
)
_NOT_SEEN = "An earlier call, a load or an average of weights has put it there."


@dataclass(frozen=True)
class _Moment:
    """The start or the end of a model call."""

    stack: stacks.Stack
    step_info: StepInfo
    job: Job
    is_end: bool = False


@dataclass
class _Damage:
    """What is known about one model whose statistics hold NaN."""

    names: list[str]  # of the layers
    origin: _Moment  # at which it was first seen
    stop_watching: Callable[[], None]
    is_in_use: bool = False  # the model is trained or evaluated, and is no copy for profiling


class NormStatisticsCheck(Check):
    """Reads the statistics around sampled calls in training mode, and as an evaluation begins.

    NaN there does no harm yet, as the script may reset it or drop the model. It is an error once
    such a layer runs in eval mode, and otherwise a warning at the end of the run.
    """

    runs_under_trainer = False

    def init_state(self) -> None:
        self._waiting: list[tuple[list[Tensor], Callable[[list[Any]], None]]] = []
        self._damaged = weakref.WeakKeyDictionary[nn.Module, _Damage]()
        self._evaluated_at = weakref.WeakKeyDictionary[nn.Module, tuple[int, int]]()
        self._unreported: _Damage | None = None  # of a model in use. It outlives that model
        self._has_reported = False
        self.pause_hooks(self.on_inner_forward, self.after_step)

    @sampled
    def on_forward(self, forward: Forward) -> None:
        model, engine = forward.module, self.engine
        if forward.call.is_training:
            self._inspect(model, self._moment(forward))
        elif forward.phase == "evaluation":
            progress = engine.states.totals.steps, engine.origins.loads
            if self._evaluated_at.get(model) != progress:
                self._evaluated_at[model] = progress
                self._inspect(model, self._moment(forward))
                self._read_waiting()

    @sampled
    def on_output(self, forward: Forward, output: Any) -> None:
        if forward.call.is_training:
            self._evaluated_at.pop(forward.module, None)
            self._inspect(forward.module, replace(self._moment(forward), is_end=True))

    @sampled
    def after_backward(self, backward: Backward) -> None:
        self._read_waiting()

    @sampled
    def after_step(self, optimizer: Optimizer) -> None:
        trained = set(map(id, parameters_of(optimizer)))
        for model, damage in self._damaged.items():
            if not trained.isdisjoint(map(id, model.parameters())):
                damage.is_in_use, self._unreported = True, damage

    def on_inner_forward(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        state = self.engine.state
        if module.training or not (call := state.calls.running) or not _statistics(module):
            return
        model = call.module()
        if model is None or (damage := self._damaged.get(model)) is None:
            return
        if damage.is_in_use or state.timeline.running_pass:
            values = torch.cat(_statistics(module))  # the script may have reset them since
            self.read([values], partial(self._after_use, damage, call.stack))

    def finish(self) -> None:
        if self.engine.stopper.cause or self.engine.is_device_dead:
            return
        for model, damage in self._damaged.items():
            self._inspect(model, damage.origin)
        self._read_waiting()
        self.engine.flush()
        if self._unreported:
            self._report(self._unreported, None)

    def _moment(self, forward: Forward) -> _Moment:
        timeline = self.engine.state.timeline
        return _Moment(forward.call.stack, timeline.step_info(), timeline.job)

    def _inspect(self, model: nn.Module, moment: _Moment) -> None:
        """Copy the statistics on their devices. They are read later, with other values."""
        layers = {name: found for name, m in model.named_modules() if (found := _statistics(m))}
        if not layers or self._has_reported:
            return
        tensors = (tensor for pair in layers.values() for tensor in pair)
        copies = [torch.cat(list(group)) for _, group in groupby(tensors, lambda t: t.device)]
        sizes = {name: 2 * len(mean) for name, (mean, _) in layers.items()}
        self._waiting.append((copies, partial(self._judge, weakref.ref(model), sizes, moment)))
        if len(self._waiting) >= _MAX_WAITING:
            self._read_waiting()

    def _read_waiting(self) -> None:
        waiting, self._waiting = self._waiting, []
        for copies, then in waiting:
            self.read(copies, then)

    def _judge(
        self,
        reference: weakref.ref[nn.Module],
        sizes: dict[str, int],
        moment: _Moment,
        read: list[Any],
    ) -> None:
        if (model := reference()) is None:
            return
        values, names = np.concatenate(read), []
        if not np.isfinite(values).all():
            parts = np.split(values, np.cumsum(list(sizes.values()))[:-1])
            names = [name for name, part in zip(sizes, parts, strict=True) if _gives_nan(part)]
        if names and model not in self._damaged:
            self._add_damage(model, names, moment)
        elif not names and (damage := self._damaged.pop(model, None)):
            damage.stop_watching()
            self._unreported = None if self._unreported is damage else self._unreported

    def _add_damage(self, model: nn.Module, names: list[str], moment: _Moment) -> None:
        # An average of the weights, or a copy, has it from the model that is trained.
        source = self._unreported
        source = None if source and source.origin.job.is_lost else source
        is_inherited = source and not moment.is_end and names[0].endswith(source.names[0])
        layers = [layer for name, layer in model.named_modules() if name in names]
        origin = source.origin if source and is_inherited else moment
        damage = self._damaged[model] = _Damage(names, origin, self.engine.watch_inner(*layers))
        if not moment.is_end and any(map(self.engine.origins.knows, layers)):
            self._unreported = source or damage
        self.resume_hooks(self.on_inner_forward, self.after_step)

    def _after_use(self, damage: _Damage, stack: stacks.Stack, read: list[Any]) -> None:
        if _gives_nan(read[0]):
            self._report(damage, stack)

    def _report(self, damage: _Damage, evaluated_at: stacks.Stack | None) -> None:
        if self._has_reported or damage.origin.job.is_lost:  # its divergence is reported
            return
        self._has_reported = True
        self.pause_hooks()
        for each in self._damaged.values():
            each.stop_watching()
        origin, names = damage.origin, damage.names
        what = f"the running statistics of {counted(len(names), 'norm layer')}"
        what = f"this call puts NaN into {what}" if origin.is_end else f"NaN is in {what}"
        notes = [] if origin.is_end else [_NOT_SEEN]
        if evaluated_at and (place := stacks.place_of(evaluated_at)):
            notes.append(f"The model then used them in eval mode, at {place.nearby()}.")
        finding = Finding(
            "non-finite-value",
            f"{what}, first in {names[0] or 'the model'}",
            "error" if evaluated_at and not self.engine.sweep() else "warning",
            why=_WHY,
            help=_HELP,
            notes=tuple(notes),
            evidence={"layers": names},
        )
        self.engine.submit(PendingFinding(finding, origin.stack, step_info=origin.step_info))


def _statistics(layer: nn.Module) -> list[Tensor]:
    """Return a norm layer's running mean and variance, or nothing for any other layer."""
    buffers = vars(layer).get("_buffers", {})
    if "running_var" not in buffers:
        return []
    mean, variance = buffers.get("running_mean"), buffers["running_var"]
    if not all(isinstance(t, Tensor) and is_plain(t) and t.dim() == 1 for t in (mean, variance)):
        return []
    return [mean.detach(), variance.detach()] if mean.shape == variance.shape else []


def _gives_nan(statistics: Any) -> bool:
    """Judge a mean followed by its variance. An infinite variance gives a finite output."""
    mean, variance = np.split(statistics, 2)
    return bool(np.isnan(variance).any() or not np.isfinite(mean).all())
