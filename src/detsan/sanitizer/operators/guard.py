"""Running the table's checks at the dispatcher.

Eager checking reads each range at once, and stops before the kernel. Deferred checking, for
accelerators, leaves the range on the device and hands the kernel clamped values, so that the CUDA
context survives; `flush` then reads all the ranges in one transfer.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from detsan.errors import SanitizerError
from detsan.launcher.import_hooks import when_imported
from detsan.launcher.patches import Patches
from detsan.launcher.settings import Checks
from detsan.sanitizer import internals, stacks
from detsan.sanitizer.calls import Call
from detsan.sanitizer.internals import Arguments
from detsan.sanitizer.operators import table
from detsan.sanitizer.operators.launch import Demand, Launch, Sink, Violation
from detsan.sanitizer.readback import read_scalars

_MOST_DEFERRED = 4096  # a loop that never reaches a flush must not grow without bound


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
        self._deferred: deque[tuple[Demand, Tensor, Tensor]] = deque()
        self._recorded: set[tuple[Any, ...]] = set()
        self._guards_backward = False
        self.in_dataset = self.in_backward = False

    def install(self, patches: Patches) -> None:
        self._kernels.probe()
        self._guard(table.ATEN)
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
        if not self._deferred and not also:
            return []
        self._recorded.clear()
        waiting = [self._deferred.popleft() for _ in range(len(self._deferred))]
        values = read_scalars([*also, *(bound for _, *bounds in waiting for bound in bounds)])
        lows, highs = values[len(also) :: 2], values[len(also) + 1 :: 2]
        for (demand, _, _), lowest, highest in zip(waiting, lows, highs, strict=True):
            if violation := demand.judge(lowest, highest):
                self._violated(violation)
        return values[: len(also)]

    def forget(self) -> None:
        self._deferred.clear()
        self._recorded.clear()

    @contextmanager
    def probing(self) -> Iterator[list[Violation]]:
        """Check eagerly and report nothing. An error ends the block's work by raising."""
        seen: list[Violation] = []

        def collect(violation: Violation) -> bool:
            violation.demand.launch.own_stack = stacks.capture()
            seen.append(violation)
            if violation.finding.severity == "error":
                raise SanitizerError(str(violation.finding))
            return False

        usual, self._sink = self._sink, Sink(collect)
        try:
            yield seen
        finally:
            self._sink = usual

    def check(self, name: str, check: table.Check, args: Arguments, kwargs: Any) -> Sequence[Any]:
        """Return the arguments that the operator may safely run with."""
        launch = Launch(name, args, kwargs, self._sink)
        try:
            check(launch)
        except SanitizerError:
            raise
        except (IndexError, ValueError):
            return args  # a wrong number of axes, for which the kernel has its own message
        except Exception as error:
            self._failed(error)
            return args
        return launch.args

    def _guard(self, rows: dict[str, table.Check]) -> None:
        for name, check in rows.items():
            self._kernels.before(name, partial(self._check_if_needed, name, check))

    def _check_if_needed(self, name: str, check: table.Check, args: Arguments, kwargs: Any) -> Any:
        if not internals.has_values(args[0]):
            return args
        # Torch's own gradients use only the arguments that were checked on the way forward.
        if self.in_backward and not self._guards_backward and internals.in_builtin_gradient():
            return args
        return self.check(name, check, args, kwargs)

    def _defer(self, demand: Demand, values: Tensor) -> None:
        # One index often selects from several tensors of one length.
        if values is demand.values and not values.is_inference():
            key = id(values), internals.version_of(values), demand.low, demand.high, demand.written
            if key in self._recorded:
                return
            self._recorded.add(key)
        self._locate(demand.launch)
        self._deferred.append((demand, *values.aminmax()))
        if len(self._deferred) > _MOST_DEFERRED:
            self.flush()

    def _on_violation(self, violation: Violation) -> bool:
        self._locate(violation.demand.launch)
        violation.in_kernel = True
        return self._violated(violation)

    def _locate(self, launch: Launch) -> None:
        if not launch.own_stack:
            call = launch.call = self._current_call()
            launch.own_stack = stacks.capture(until=call.frame_id if call else 0)
            launch.in_backward = self.in_backward
