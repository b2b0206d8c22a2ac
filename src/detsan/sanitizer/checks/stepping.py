"""Training loops in which backward passes follow each other, and no weight changes."""

import weakref
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from detsan.findings import Finding
from detsan.sanitizer import internals
from detsan.sanitizer.engine.check import Check, sampled
from detsan.sanitizer.engine.events import Backward, Failure
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.weights import checksums, is_plain, parameters_of
from detsan.sanitizer.runtime.patches import Function

_WEIGHTS_COMPARED = 4
_MIN_PASSES = 4  # backward passes
_MAX_ACCUMULATED = 256  # more passes than anyone sums for one step
_LONG_EPOCH = 2048  # passes after which we do not wait for the epoch's end
_EPOCHS = 2  # one pass without steps may be for gradient statistics, as in pruning


@dataclass
class _Idle:
    """The backward passes since an optimizer last stepped."""

    first_pass: int
    passes: int = 0
    epochs: set[int | None] = field(default_factory=set)  # in which they ran
    was_cleared: bool = False  # gradients were thrown away, and so are not being accumulated
    sums: list[int] | None = None
    unchanged: int = 0  # passes, since the first checksums
    first_compared: int = 0
    stack: stacks.Stack = field(default_factory=list)
    is_over: bool = False

    @property
    def epochs_ended(self) -> int:
        return max(len(self.epochs) - 1, 0)


class SteppingCheck(Check):
    """Compares checksums of the weights while no optimizer steps between two sampled steps."""

    def init_state(self) -> None:
        self._idle: _Idle | None = None
        self._has_stepped = False  # since the latest optimizer was built
        self._scaler_steps = self._steps_seen = 0

    def start(self) -> None:
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        scaler = getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)
        self.engine.patches.wrap(scaler, "step", self._counting)

    def take_over(self, earlier: "SteppingCheck") -> None:
        self._optimizers = earlier._optimizers

    def on_optimizer(self, optimizer: Optimizer) -> None:
        self._optimizers.add(optimizer)
        self._note_steps()
        self._idle, self._has_stepped = None, False

    @sampled
    def before_backward(self, backward: Backward) -> None:
        state, passes = self.engine.state, self.engine.states.totals.steps
        if self._note_steps() or not any(call.is_training for call in state.calls.learning):
            return
        idle = self._idle = self._idle or _Idle(passes)
        idle.passes = passes - idle.first_pass + 1
        if running := state.timeline.running_pass:
            idle.epochs.add(running.epoch)
        # Once an optimizer has stepped, a few passes without a step are accumulation.
        is_usual = self._has_stepped and not idle.epochs_ended and idle.passes < _MAX_ACCUMULATED
        if not (is_usual or idle.is_over):
            self._compare_weights(idle, backward.stack)

    def on_failure(self, failure: Failure) -> None:
        self._idle = None

    def finish(self) -> None:
        self._note_steps()
        idle, timeline = self._idle, self.engine.state.timeline
        is_cut_short = self.engine.settings.scratch or self.engine.stopper.cause
        if idle is None or idle.is_over or self._has_stepped or is_cut_short:
            return
        has_ended_epoch = idle.epochs_ended or timeline.current is not timeline.running_pass
        is_discarding = idle.was_cleared and idle.passes >= 2 * _MIN_PASSES
        if idle.unchanged >= _MIN_PASSES and (has_ended_epoch or is_discarding):
            self._report(idle)

    def _counting(self, original: Function) -> Function:
        """Count GradScaler's steps: one that it skips is not forgotten."""

        def step(*args: Any, **kwargs: Any) -> Any:
            self._scaler_steps += 1
            return original(*args, **kwargs)

        return internals.hide_from_compiler(step, with_callees=False)

    def _note_steps(self) -> bool:
        """Return whether an optimizer has stepped since the last call, and if so start again."""
        steps = self.engine.states.totals.optimizer_steps + self._scaler_steps
        if steps == self._steps_seen:
            return False
        self._idle, self._has_stepped, self._steps_seen = None, True, steps
        return True

    def _compare_weights(self, idle: _Idle, stack: stacks.Stack) -> None:
        """Read their checksums, since they may change by hand or in a compiled step."""
        weights = self._trainable()
        if not weights:
            return
        idle.stack = stack
        idle.was_cleared |= idle.passes > 1 and all(weight.grad is None for weight in weights)
        chosen = weights[:: len(weights) // _WEIGHTS_COMPARED + 1] + weights[-1:]
        self.read(checksums(chosen), partial(self._compared, idle))

    def _compared(self, idle: _Idle, values: list[Any]) -> None:
        sums = [int(value) for value in values]
        if idle.sums is None:
            idle.sums, idle.first_compared = sums, idle.passes
        idle.is_over |= sums != idle.sums
        idle.unchanged = idle.passes - idle.first_compared + 1
        is_long = idle.epochs_ended >= _EPOCHS or idle.passes >= _LONG_EPOCH
        is_accumulating = not idle.was_cleared and idle.passes < _MAX_ACCUMULATED
        if is_long and idle.unchanged >= _MIN_PASSES and not (is_accumulating or idle.is_over):
            self._report(idle)

    def _trainable(self) -> list[Tensor]:
        """The optimizers' weights in the models of this step."""
        models = self.engine.state.calls.learning_modules()
        called = {id(weight) for model in models for weight in model.parameters()}
        held = {id(w): w for optimizer in self._optimizers for w in parameters_of(optimizer)}
        return [w for key, w in held.items() if key in called and w.requires_grad and is_plain(w)]

    def _report(self, idle: _Idle) -> None:
        idle.is_over = True
        message = f"{idle.passes:,} backward passes in a row were followed by no optimizer step"
        self.engine.report(Finding("optimizer-not-stepped", message), idle.stack)
