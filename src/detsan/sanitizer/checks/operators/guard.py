"""Running the table's checks at the dispatcher.

Eager checking reads each range at once, and stops before the kernel. Deferred checking, for
accelerators, leaves the values on the device and hands the kernel a clamped copy, so that the CUDA
context survives. The engine later reads them all in one transfer.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from types import FrameType, ModuleType
from typing import Any

import torch
from torch import Tensor

from detsan.errors import SanitizerError
from detsan.sanitizer import internals
from detsan.sanitizer.checks.operators import table
from detsan.sanitizer.checks.operators.deferred import CAPACITY, DeferredChecks
from detsan.sanitizer.checks.operators.op_call import OpCall, RangeCheck, Sink, Violation
from detsan.sanitizer.engine.engine import Engine
from detsan.sanitizer.engine.state import Read, StepState
from detsan.sanitizer.internals import Arguments
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.readback import read_values
from detsan.sanitizer.runtime.imports import when_imported

# torchvision's functions whose indices are in range whatever the targets are. They index with what
# `where`, `topk`, `max` or `nms` has just returned for the same tensors, which is two thirds of a
# Mask R-CNN's indexing. What depends on labels or on `randperm` is not listed.
_DETECTION = "torchvision.models.detection"
_SAFE_READS = {
    f"{_DETECTION}._utils": {"set_low_quality_matches_"},
    f"{_DETECTION}.rpn": {"assign_targets_to_anchors", "filter_proposals", "compute_loss"},
    f"{_DETECTION}.roi_heads": {"select_training_samples", "postprocess_detections", "forward"},
    "torchvision.ops.boxes": {"_batched_nms_vanilla"},
    "torchvision.ops.poolers": {"_multiscale_roi_align"},
}
_SAFE_WRITES = _SAFE_READS | {
    f"{_DETECTION}._utils": {"set_low_quality_matches_", "__call__"},
    f"{_DETECTION}.roi_heads": {"assign_targets_to_proposals"},
}
_READ, _WRITE = "aten::index.Tensor", "aten::_index_put_impl_"
_ROI_ALIGN = "torchvision::roi_align"
_CHECK_DEPTH = 7  # the minimum number of our frames above `_locate`; skipped for speed


class Guard:
    def __init__(self, engine: Engine, violated: Callable[[Violation], bool]) -> None:
        """`violated` returns whether the operator should get safe values."""
        self._engine, self._violated = engine, violated
        # The debugger needs the failing frame to be alive.
        self._mode = "eager" if engine.stopper.debugs else engine.settings.checks
        self._sink = Sink(self._on_violation, self._defers, self._defer)
        self._thread = engine.states.thread
        self._guards_backward = False
        self.may_be_in_backward = False  # in any thread. It saves asking torch at each operator
        self.skips_safe_callers = False

    def install(self) -> None:
        kernels, patches = self._engine.kernels, self._engine.patches
        kernels.probe()
        self._guard(table.ATEN)
        check_read = partial(self._check_if_needed, _READ, table.ATEN[_READ])
        # The CPU kernel checks its bounds itself.
        kernels.rescue(_READ, check_read, skips_cpu=self._mode != "deferred")
        patches.callback(when_imported("torchvision", lambda _: self._guard(table.TORCHVISION)))
        patches.callback(when_imported("torchvision.ops.roi_align", self._guard_python_roi_align))

    def guard_backward_too(self) -> None:
        if not self._guards_backward:
            self._guards_backward = True
            self._guard(table.BACKWARD)

    def take_deferred(self) -> Read | None:
        """The ranges recorded so far, and the function that checks them once they are read."""
        taken = self._engine.state.scratch(DeferredChecks).take()
        if taken is None:
            return None
        if taken.lost:
            self._engine.reporter.cannot_see("an index that was overwritten before it was read")

        def check(values: list[Any]) -> None:
            for violation in taken.violations(values):
                self._violated(violation)

        return taken.tensors, check

    def check(
        self, name: str, check: table.Validator, args: Arguments, kwargs: Any
    ) -> Sequence[Any]:
        """Return the arguments that the operator may safely run with."""
        op = OpCall(name, args, kwargs, self._sink)
        try:
            check(op)
        except SanitizerError:
            raise
        except (IndexError, ValueError):
            return args  # a wrong number of axes, for which the kernel has its own message
        except Exception as error:
            self._engine.own_failure(error)
            return args
        safe, op.args = op.args, []
        return safe

    def _guard(self, rows: dict[str, table.Validator]) -> None:
        for name, check in rows.items():
            is_hot = name in (_READ, _WRITE)
            hook = self._check_indexing if is_hot else self._check_if_needed
            self._engine.kernels.before(name, partial(hook, name, check))

    def _guard_python_roi_align(self, module: ModuleType) -> None:
        """In deterministic mode on a GPU, torchvision runs a compiled function, not its kernel."""
        function: Any = getattr(module, "_roi_align", None)
        if function is None:
            return

        def guarded(*args: Any) -> Any:
            nonlocal function
            if not (internals.is_compiling() or self._engine.is_closed):
                args = self._check_if_needed(_ROI_ALIGN, table.TORCHVISION[_ROI_ALIGN], args, {})
            try:
                return function(*args)
            finally:  # at its first call, it replaces itself with the compiled version
                if module._roi_align is not guarded:
                    function, vars(module)["_roi_align"] = module._roi_align, guarded

        self._engine.patches.set(module, "_roi_align", guarded)

    def _check_indexing(
        self, name: str, check: table.Validator, args: Arguments, kwargs: Any
    ) -> Any:
        """Check an indexing call. Nine in ten calls are indexing, so safe ones return early."""
        caller = sys._getframe(1).f_back  # past the kernel. A native thread has none
        if self.skips_safe_callers and caller and _is_safe_caller(caller, name == _WRITE):
            self._engine.kernels.trust(name, caller.f_code)
            return args
        indices = args[1]
        if len(indices) == 1 and indices[0] is not None and indices[0].dtype is torch.bool:
            return args
        return self._check_if_needed(name, check, args, kwargs)

    def _check_if_needed(
        self, name: str, check: table.Validator, args: Arguments, kwargs: Any
    ) -> Any:
        # Torch's own gradients use only the arguments that were checked in the forward pass.
        if (
            self.may_be_in_backward
            and not self._guards_backward
            and internals.in_builtin_gradient()
        ):
            return args
        return self.check(name, check, args, kwargs) if internals.has_values(args[0]) else args

    def _defers(self, values: Tensor) -> bool:
        # A dataset's own code runs on the CPU in either mode, and in a worker no read would come.
        if values.is_cpu and (self._mode != "deferred" or self._thread.is_loading):
            return False
        state = self._thread.state or self._engine.state
        return self._mode != "eager" and state.rerun_findings is None

    def _defer(self, check: RangeCheck, values: Tensor, clamps: bool) -> Tensor:
        state = self._thread.state or self._engine.state
        deferred = state.scratch(DeferredChecks)
        if not (op := check.op).own_stack:
            _locate(op, state)
            op.release_arguments()
        safe = deferred.record(check, values, clamps)
        state.has_deferred = True
        # Some loops never come to a safe point.
        if len(deferred.entries) >= CAPACITY and (read := self.take_deferred()):
            with internals.waits_allowed():
                read[1](read_values(read[0], deferred=True))
        return safe

    def _on_violation(self, violation: Violation) -> bool:
        if not violation.range_check.op.own_stack:
            _locate(violation.range_check.op, self._engine.state)
        violation.in_kernel = True
        with internals.waits_allowed():
            return self._violated(violation)


def _locate(op: OpCall, state: StepState) -> None:
    call = op.call = state.calls.running
    op.own_stack = stacks.capture(_CHECK_DEPTH, until=call.frame if call else None)
    op.in_backward = state.in_backward


def _is_safe_caller(frame: FrameType, writes: bool) -> bool:
    functions = (_SAFE_WRITES if writes else _SAFE_READS).get(
        frame.f_globals.get("__name__", ""), ()
    )
    return frame.f_code.co_name in functions
