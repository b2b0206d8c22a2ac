"""Running the table's checks at the dispatcher.

Eager checking reads each range at once, and stops before the kernel. Deferred checking, for
accelerators, leaves the range on the device and hands the kernel clamped values, so that the CUDA
context survives; `flush` then reads all the ranges in one transfer.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from detsan.errors import SanitizerError
from detsan.runtime.import_hooks import when_imported
from detsan.runtime.patches import Patches
from detsan.runtime.settings import Checks
from detsan.sanitizer import internals
from detsan.sanitizer.checks.operators import table
from detsan.sanitizer.checks.operators.deferred import DeferredChecks
from detsan.sanitizer.checks.operators.op_call import OpCall, RangeCheck, Sink, Violation
from detsan.sanitizer.internals import Arguments
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.calls import Call

_READ, _WRITE = "aten::index.Tensor", "aten::_index_put_impl_"
_CHECK_DEPTH = 7  # our own frames above `_locate`, at the least; each one visited costs time


class Guard:
    def __init__(
        self,
        kernels: internals.Kernels,
        checks: Checks,
        violated: Callable[[Violation], bool],
        failed: Callable[[Exception], None],
        current_call: Callable[[], Call | None],
    ) -> None:
        self._kernels, self.checks = kernels, checks
        self._violated, self._failed, self._current_call = violated, failed, current_call
        self._sink = Sink(self._on_violation, self.defers, self._defer)
        self._deferred = DeferredChecks()
        self._guards_backward = False
        self.in_dataset = self.in_backward = False

    def install(self, patches: Patches) -> None:
        self._kernels.probe()
        self._guard(table.ATEN)
        self._kernels.rescue(_READ, partial(self._check_if_needed, _READ, table.ATEN[_READ]))
        patches.callback(when_imported("torchvision", lambda _: self._guard(table.TORCHVISION)))

    def guard_backward_too(self) -> None:
        if not self._guards_backward:
            self._guards_backward = True
            self._guard(table.BACKWARD)

    def defers(self, values: Tensor) -> bool:
        if not values.is_cpu:
            return self.checks != "eager"
        # A dataset's own code runs on the CPU in either mode, and in a worker no flush would come.
        return self.checks == "deferred" and not self.in_dataset

    def flush(self, also: Sequence[Tensor] = ()) -> list[Any]:
        """Judge every range recorded so far, in order. The one read brings back `also` too."""
        violations, values = self._deferred.settle(also)
        for violation in violations:
            self._violated(violation)
        return values

    def forget(self) -> None:
        self._deferred = DeferredChecks()

    @contextmanager
    def probing(self) -> Iterator[list[Violation]]:
        """Check eagerly and report nothing. An error ends the block's work by raising."""
        seen: list[Violation] = []

        def collect(violation: Violation) -> bool:
            violation.range_check.op.own_stack = stacks.capture()
            seen.append(violation)
            if violation.finding.severity == "error":
                raise SanitizerError(str(violation.finding))
            return False

        usual, self._sink = self._sink, Sink(collect)
        try:
            yield seen
        finally:
            self._sink = usual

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
            self._failed(error)
            return args
        safe, op.args = op.args, []
        return safe

    def _guard(self, rows: dict[str, table.Validator]) -> None:
        for name, check in rows.items():
            is_hot = name in (_READ, _WRITE)
            hook = self._check_indexing if is_hot else self._check_if_needed
            self._kernels.before(name, partial(hook, name, check))

    def _check_indexing(
        self, name: str, check: table.Validator, args: Arguments, kwargs: Any
    ) -> Any:
        """Indexing is nine calls in ten, so those that need no check leave at once."""
        if name == _READ and self.checks != "deferred" and args[0].is_cpu:
            return args  # a CPU checks a read safely, and `rescue` looks into a failure
        indices = args[1]
        if len(indices) == 1 and indices[0] is not None and indices[0].dtype is torch.bool:
            return args
        return self._check_if_needed(name, check, args, kwargs)

    def _check_if_needed(
        self, name: str, check: table.Validator, args: Arguments, kwargs: Any
    ) -> Any:
        # Torch's own gradients use only the arguments that were checked on the way forward.
        if self.in_backward and not self._guards_backward and internals.in_builtin_gradient():
            return args
        return self.check(name, check, args, kwargs) if internals.has_values(args[0]) else args

    def _defer(self, range_check: RangeCheck, values: Tensor) -> None:
        if self._deferred.record(range_check, values) and not range_check.op.own_stack:
            self._locate(range_check.op)
            range_check.op.drop_bulk()
            if self._deferred.is_nearly_full:  # a loop that never comes to a safe point
                self.flush()

    def _on_violation(self, violation: Violation) -> bool:
        if not violation.range_check.op.own_stack:
            self._locate(violation.range_check.op)
        violation.in_kernel = True
        return self._violated(violation)

    def _locate(self, op: OpCall) -> None:
        call = op.call = self._current_call()
        op.own_stack = stacks.capture(_CHECK_DEPTH, until=call.frame_id if call else 0)
        op.in_backward = self.in_backward
