"""Following the script's training loop, and calling each check at its point in it."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from detsan.runtime.patches import Function, Patches
from detsan.sanitizer import internals
from detsan.sanitizer.attribution.batches import ServedBatch
from detsan.sanitizer.engine.engine import Context
from detsan.sanitizer.engine.hooks import Checks
from detsan.sanitizer.engine.loaders import LoadFailure
from detsan.sanitizer.engine.rehearsal import Rehearsal
from detsan.sanitizer.engine.safe_point import SafePoint
from detsan.sanitizer.internals import Arguments
from detsan.sanitizer.recording.calls import Call, is_worth_keeping
from detsan.sanitizer.recording.timeline import LoaderPass

_STEPS_TO_LEARN = 3  # after these, hooks that the script has had no use for are removed


class Loop:
    def __init__(self, context: Context, checks: Checks, rehearsal: Rehearsal | None) -> None:
        self._context, self._checks, self._rehearsal = context, checks, rehearsal
        self._safe_point = SafePoint(context, checks.violations, checks.stopper)
        self._unscaled: Tensor | None = None
        self._training_thread: int | None = None

    def watch_modules(self, patches: Patches) -> None:
        context, calls, is_compiling = self._context, self._context.calls, internals.is_compiling

        def watching(original: Function) -> Function:
            def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
                if (
                    is_compiling()
                    or calls.running
                    or context.guard.in_backward
                    or not context.watching
                ):
                    return original(module, *args, **kwargs)
                began = self._begin_call(module, args, kwargs)
                if began is None:
                    return original(module, *args, **kwargs)
                began.frame_id = id(sys._getframe())
                try:
                    output = original(module, *args, **kwargs)
                except Exception as error:
                    began.raised = id(error)
                    self._end_call(began, None)
                    raise
                finally:
                    calls.running = None
                self._end_call(began, output)
                return output

            return internals.hide_from_compiler(call, with_callees=False)

        internals.wrap_module_calls(patches, watching)

    def watch_backward(self, patches: Patches) -> None:
        def watching(original: Function) -> Function:
            def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
                if (
                    internals.is_compiling()
                    or self._context.guard.in_backward
                    or not self._context.watching
                ):
                    original(tensors, *args, **kwargs)
                    return
                with self._backward_pass(tensors):
                    original(tensors, *args, **kwargs)

            return internals.hide_from_compiler(backward, with_callees=False)

        def noting_loss(original: Function) -> Function:
            def scale(scaler: Any, outputs: Any) -> Any:
                if scaler.is_enabled() and isinstance(outputs, Tensor):
                    self._unscaled = outputs.detach()
                return original(scaler, outputs)

            return scale

        patches.wrap(torch.autograd, "backward", watching)
        patches.wrap(
            getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler), "scale", noting_loss
        )

    def watch_optimizers(self, patches: Patches) -> None:
        def noting(original: Function) -> Function:
            def build(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
                original(optimizer, *args, **kwargs)
                self._checks.numerics.optimizer_built(optimizer)

            return build

        hook = internals.optimizer_hooks().register_optimizer_step_pre_hook(self._before_step)
        patches.callback(hook.remove)
        patches.wrap(Optimizer, "__init__", noting)

    # What the loaders' watch calls

    def draw(self, loader_pass: LoaderPass, draw: Callable[[], Any]) -> Any:
        return self._rehearsal.draw(loader_pass, draw) if self._rehearsal else draw()

    def before_batch(self, loader_pass: LoaderPass) -> ServedBatch | None:
        again = None
        if self._training_thread not in (None, threading.get_ident()) and not self._rehearsal:
            return None  # a prefetcher's own thread, which may ask at any point of a step
        with self._safe_point.after_flush():
            self._checks.before_batch()
            again = self._checks.numerics.before_batch(loader_pass)
            self._context.calls.expire()
        if self._rehearsal and self._rehearsal.is_over(loader_pass):
            raise SystemExit(0)
        return again

    def after_batch(self, batch: ServedBatch) -> None:
        self._checks.batch_served(batch)
        self.write_progress()

    def load_failed(self, error: Exception, failure: LoadFailure, loader_pass: LoaderPass) -> None:
        self._checks.violations.settle()
        if self._context.reporter.stopping is None:
            self._checks.failures.load_failed(error, failure, loader_pass)

    def write_progress(self) -> None:
        """For the launcher, which is all that is left after a crash or a kill."""
        timeline, journal = self._context.timeline, self._context.reporter.journal
        if journal:
            batch = self._context.finder.batches.newest
            indices = [key for key in batch.keys[:64] if type(key) is int] if batch else []
            counts = timeline.counts() | {"validated": timeline.validated}
            journal.progress({**counts, **timeline.step_info(), "batch": indices})

    # The points themselves

    @internals.hide_from_compiler
    def _begin_call(self, module: nn.Module, args: Arguments, kwargs: Any) -> Call | None:
        context, call = self._context, None
        if context.loading or internals.is_tracing() or not is_worth_keeping(module, args):
            return None
        with self._safe_point:
            call = context.calls.begin(module, args, kwargs)
            context.timeline.model_called(call.grad_enabled and module.training)
            self._checks.model_called(call)
        context.calls.running = call
        return call

    @internals.hide_from_compiler
    def _end_call(self, call: Call, output: Any) -> None:
        self._context.calls.running = None
        # In training, deferred checks wait for the backward pass; here none is coming.
        waits = call.grad_enabled and call.raised is None
        with self._safe_point if waits else self._safe_point.after_flush():
            if output is not None:
                self._checks.model_returned(call, output)

    @contextmanager
    def _backward_pass(self, tensors: Any) -> Iterator[None]:
        context, checks = self._context, self._checks
        loss = tensors[0] if isinstance(tensors, list | tuple) and len(tensors) == 1 else tensors
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and internals.has_values(loss)):
            loss = None
        unscaled, self._unscaled = self._unscaled, None
        scaled = loss is not None and unscaled is not None and unscaled.numel() == 1
        value = unscaled if scaled else loss
        context.timeline.backward_began()
        self._training_thread = threading.get_ident()
        # Autograd has saved the indices as they were, so deferred checks cannot wait past here.
        with self._safe_point.after_flush():
            checks.before_backward(loss, value)
        self._context.guard.in_backward = True
        try:
            yield
        except Exception:
            self._context.guard.in_backward = False
            with self._safe_point.after_flush():
                pass
            raise
        finally:
            self._context.guard.in_backward = False
        with self._safe_point:
            checks.after_backward(value, scaled)
            context.timeline.backward_ended()
            context.calls.expire()
            if context.timeline.steps == _STEPS_TO_LEARN:
                checks.narrow()
            if context.timeline.current is None or context.timeline.steps == 1:
                self.write_progress()
        if self._rehearsal:
            self._rehearsal.trained()
            if self._rehearsal.is_over():
                raise SystemExit(0)

    def _before_step(
        self, optimizer: Optimizer, args: Arguments, kwargs: dict[str, Any]
    ) -> tuple[Arguments, dict[str, Any]] | None:
        if internals.is_compiling() or not self._context.watching:
            return None
        self._checks.numerics.optimizers.add(optimizer)
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._before_update(optimizer, None)
            return None

        def checked() -> Any:  # under Lightning, the whole step runs in here
            result = closure()
            self._before_update(optimizer, closure)
            return result

        if len(args) > 1:
            return (args[0], checked, *args[2:]), kwargs
        return args, kwargs | {"closure": checked}

    @internals.hide_from_compiler
    def _before_update(self, optimizer: Optimizer, again: Callable[[], Any] | None) -> None:
        with self._safe_point.after_flush():
            self._checks.numerics.before_update(optimizer, again)
