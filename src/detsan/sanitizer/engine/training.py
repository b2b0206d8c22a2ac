"""Turning module calls, backward passes and optimizer steps into the hooks of checks."""

import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from detsan.sanitizer import internals
from detsan.sanitizer.engine.engine import Engine
from detsan.sanitizer.engine.events import Backward, Forward
from detsan.sanitizer.engine.state import StepState
from detsan.sanitizer.internals import Arguments
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.runtime.patches import Function

if TYPE_CHECKING:
    from detsan.sanitizer.rehearsal.loops import Rehearsal

_WARMUP_STEPS = 3


class _Scaling:
    loss: Tensor | None = None  # what GradScaler has just scaled


class TrainingEvents:
    def __init__(self, engine: Engine, rehearsal: "Rehearsal | None") -> None:
        self._engine, self._rehearsal = engine, rehearsal
        self._on_deletion: Callable[[Any], None] = lambda _: engine.after_deletion()

    def watch_modules(self) -> None:
        engine, is_compiling = self._engine, internals.is_compiling
        thread, inner = engine.states.thread, engine.inner_modules

        def watching(original: Function) -> Function:
            def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
                if is_compiling():
                    return original(module, *args, **kwargs)
                state = thread.state
                if state and state.calls.running and not (inner and id(module) in inner):
                    return original(module, *args, **kwargs)  # nearly every call leaves here
                forward = self._begin_call(module, args, kwargs)
                if forward is None:
                    output = original(module, *args, **kwargs)
                    if engine.watches_helpers:
                        self._helper_returned(output)
                    return output
                try:
                    forward.call.frame = sys._getframe()
                    output = original(module, *args, **kwargs)
                except Exception as error:
                    forward.call.raised = id(error)
                    self._end_call(forward, None)
                    raise
                finally:
                    forward.call.frame = None
                    self._leave_call()
                self._end_call(forward, output)
                return output

            return internals.hide_from_compiler(call, with_callees=False)

        internals.wrap_module_calls(engine.patches, watching)
        engine.patches.wrap(nn.parallel.DistributedDataParallel, "__init__", self._noting_wrapper)

    def _noting_wrapper(self, original: Function) -> Function:
        def build(wrapper: nn.Module, /, *args: Any, **kwargs: Any) -> None:
            original(wrapper, *args, **kwargs)
            if self._engine.is_watching:
                self._engine.emit("on_wrap", wrapper)

        return build

    def watch_backward(self) -> None:
        engine = self._engine

        def watching(original: Function) -> Function:
            def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
                began = None if internals.is_compiling() else self._begin_backward(tensors)
                if began is None:
                    original(tensors, *args, **kwargs)
                    return
                state, event = began
                try:
                    original(tensors, *args, **kwargs)
                except Exception:
                    self._backward_failed(state)
                    raise
                finally:
                    state.in_backward = False
                self._after_backward(state, event)

            return internals.hide_from_compiler(backward, with_callees=False)

        def noting_loss(original: Function) -> Function:
            def scale(scaler: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
                if (
                    not internals.is_compiling()
                    and scaler.is_enabled()
                    and isinstance(outputs, Tensor)
                ):
                    with internals.unobserved():
                        engine.state.scratch(_Scaling).loss = outputs.detach()
                return original(scaler, outputs, *args, **kwargs)

            return internals.hide_from_compiler(scale)

        def checking_first(original: Function) -> Function:
            def grad(outputs: Any, *args: Any, **kwargs: Any) -> Any:
                if not internals.is_compiling():
                    self._before_grad(outputs)
                return original(outputs, *args, **kwargs)

            return internals.hide_from_compiler(grad, with_callees=False)

        engine.patches.wrap(torch.autograd, "backward", watching)
        engine.patches.wrap(torch.autograd, "grad", checking_first)
        scaler = getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)
        engine.patches.wrap(scaler, "scale", noting_loss)

    def watch_optimizers(self) -> None:
        engine, hooks = self._engine, internals.optimizer_hooks()

        def noting(original: Function) -> Function:
            def build(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
                original(optimizer, *args, **kwargs)
                if engine.is_watching:
                    self._optimizer_built(optimizer)

            return build

        engine.patches.callback(hooks.register_optimizer_step_pre_hook(self._on_step).remove)
        engine.patches.callback(hooks.register_optimizer_step_post_hook(self._after_step).remove)
        engine.patches.wrap(Optimizer, "__init__", noting)

    @internals.hide_from_compiler
    def _begin_call(self, module: nn.Module, args: Arguments, kwargs: Any) -> Forward | None:
        """None for a call that is not the outermost of a model or a loss module."""
        engine = self._engine
        if engine.is_loading or not engine.is_watching or internals.is_tracing():
            return None
        state = engine.states.for_call()
        if state.is_busy:
            if state.calls.running and id(module) in engine.inner_modules:
                engine.emit("on_inner_forward", module, args, kwargs)
                engine.stopper.stop_if_due()
            return None
        if len(engine.states.by_thread) > 1:
            engine.drain_other_threads(only_ended=True)
        if state.later:
            engine.run_later()
        forward, begins_step, timeline = None, state.calls.is_expired, state.timeline
        with engine.shield():
            if call := state.calls.begin(module, args, kwargs, self._on_deletion):
                phase = timeline.phase_of(
                    call.is_training, call.grad_enabled, state.calls.awaits_backward
                )
                forward = Forward(module, args, kwargs, call, phase, timeline.running_pass)
        if forward is None:
            return None
        engine.stopper.stop_if_due()
        if begins_step:
            state.failed = False
            state.rules.clear()
            state.begin_step()
        timeline.model_called(module, forward.call.grad_enabled and module.training)
        state.streams.note_step()
        engine.emit("on_forward", forward)
        engine.safe_point()
        state.calls.running = forward.call
        return forward

    @internals.hide_from_compiler
    def _helper_returned(self, output: Any) -> None:
        engine = self._engine
        if engine.is_watching and not (engine.is_loading or engine.state.is_busy):
            engine.emit("on_helper_output", output)

    @internals.hide_from_compiler
    def _leave_call(self) -> None:
        self._engine.state.calls.running = None

    @internals.hide_from_compiler
    def _end_call(self, forward: Forward, output: Any) -> None:
        engine, call = self._engine, forward.call
        engine.state.calls.running = None
        # In training, reading waits for the backward pass. Otherwise none is coming.
        engine.safe_point(flush=not call.grad_enabled or call.raised is not None)
        if output is not None:
            engine.emit("on_output", forward, output)
            engine.safe_point(flush=not call.grad_enabled)
            if not call.grad_enabled:
                engine.release(engine.state)

    @internals.hide_from_compiler
    def _before_grad(self, outputs: Any) -> None:
        """Autograd has saved the indices unclamped, so deferred checks cannot wait past here."""
        first = outputs[0] if isinstance(outputs, list | tuple) and outputs else outputs
        with internals.unobserved():
            has_values = internals.has_values(first)
        if has_values and self._engine.is_watching and not internals.is_tracing():
            self._engine.safe_point(flush=True)

    @internals.hide_from_compiler
    def _begin_backward(self, tensors: Any) -> tuple[StepState, Backward] | None:
        """None for a backward pass inside another, as a checkpoint has."""
        engine = self._engine
        if internals.in_backward() or not engine.is_watching:
            return None
        state = engine.states.for_backward()
        backward = _describe_backward(tensors, state)
        if state.calls.is_expired or not state.calls.latest:  # no module call has begun the step
            state.begin_step()
        state.timeline.backward_began()
        engine.emit("before_backward", backward)
        engine.safe_point(flush=True)
        state.in_backward = True
        return state, backward

    @internals.hide_from_compiler
    def _backward_failed(self, state: StepState) -> None:
        state.in_backward = False
        self._engine.safe_point(flush=True)

    @internals.hide_from_compiler
    def _after_backward(self, state: StepState, backward: Backward) -> None:
        engine = self._engine
        engine.run_later()
        if state.is_sampled:
            with engine.shield():
                engine.origins.note_training(state.calls.learning_modules())
        engine.emit("after_backward", backward)
        engine.flush()
        engine.run_later()
        self._end_backward(state)

    def _end_backward(self, state: StepState) -> None:
        engine, timeline = self._engine, state.timeline
        timeline.backward_ended()
        state.calls.is_expired = True
        if state.is_sampled or timeline.current is None:
            with engine.shield():
                if timeline.steps == _WARMUP_STEPS:
                    engine.emit("after_warmup")
                engine.kernels.uninstall_unused()
                if timeline.current is None or timeline.steps == 1:
                    engine.write_progress()
        engine.stopper.stop_if_due()
        if self._rehearsal:
            self._rehearsal.after_backward()

    def _optimizer_built(self, optimizer: Optimizer) -> None:
        engine, stack = self._engine, stacks.capture()
        thread = engine.states.thread
        if state := thread.state:  # a new thread must not end another one's job
            with engine.shield():
                has_failed = bool(engine.stopper.cause or state.later)
                begins_job = state.timeline.begins_job(optimizer, stack, has_failed)
                if begins_job and not state.is_busy and engine.sweep():
                    engine.end_trial()
                state.timeline.optimizer_built(optimizer, stack, begins_job)
            engine.emit("on_optimizer", optimizer)
        else:
            thread.first_optimizer = thread.first_optimizer or stack
        if self._rehearsal:
            self._rehearsal.optimizer_built()

    @internals.hide_from_compiler
    def _on_step(
        self, optimizer: Optimizer, args: Arguments, kwargs: dict[str, Any]
    ) -> tuple[Arguments, dict[str, Any]] | None:
        if internals.is_compiling() or not self._engine.is_watching:
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._before_step(optimizer, None)
            return None

        def checked(*args: Any, **kwargs: Any) -> Any:  # under Lightning, the whole step is in here
            result = closure(*args, **kwargs)
            self._before_step(optimizer, partial(closure, *args, **kwargs))
            return result

        internals.hide_from_compiler(checked, with_callees=False)
        if len(args) > 1:
            return (args[0], checked, *args[2:]), kwargs
        return args, kwargs | {"closure": checked}

    @internals.hide_from_compiler
    def _before_step(self, optimizer: Optimizer, closure: Callable[[], Any] | None) -> None:
        engine, state = self._engine, self._engine.state
        engine.safe_point(flush=True)
        state.closure = closure
        state.is_sampled |= state.samples_update
        try:
            engine.emit("before_step", optimizer)
        finally:
            state.closure = None
        engine.safe_point()

    @internals.hide_from_compiler
    def _after_step(self, optimizer: Optimizer, args: Arguments, kwargs: dict[str, Any]) -> None:
        if not internals.is_compiling() and self._engine.is_watching:
            self._optimizer_stepped(optimizer)

    def _optimizer_stepped(self, optimizer: Optimizer) -> None:
        engine, state = self._engine, self._engine.state
        with engine.shield():
            state.timeline.optimizer_stepped(optimizer, state.calls.learning_modules)
        if self._rehearsal:
            self._rehearsal.optimizer_stepped()
        engine.emit("after_step", optimizer)
        state.samples_update = False
        engine.release(state)


def _describe_backward(tensors: Any, state: StepState) -> Backward:
    root = tensors[0] if isinstance(tensors, list | tuple) and len(tensors) == 1 else tensors
    if not (isinstance(root, Tensor) and root.numel() == 1 and internals.has_values(root)):
        root = None
    scaling = state.scratch(_Scaling)
    unscaled, scaling.loss = scaling.loss, None
    is_scaled = root is not None and unscaled is not None and unscaled.numel() == 1
    return Backward(root, unscaled if is_scaled else root, stacks.capture())
