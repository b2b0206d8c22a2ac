"""One operator call that is about to run, and its eager or deferred range checks."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from detsan.findings import Finding
from detsan.sanitizer import internals
from detsan.sanitizer.checks.operators.preconditions import WRAPPED_WRITE, Precondition
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.calls import Call

MAX_KEPT_ELEMENTS = 2**16  # elements; a deferred check does not keep a larger tensor alive
_MAX_LIST_LENGTH = 128  # up to this many values, Python's min and max are faster than a kernel


@dataclass(slots=True)
class RangeCheck:
    """The condition that the values lie from `low` to `high`, inclusive."""

    op: "OpCall"
    values: Tensor | None
    low: float
    high: float
    precondition: Precondition
    axis: int | None
    written: bool  # whether it is the index of a write, where mixed signs are a mistake

    def evaluate(self, lowest: float, highest: float) -> "Violation | None":
        if not (self.low <= lowest and highest <= self.high):  # NaN fails both
            value = highest if lowest >= self.low else lowest
            precondition = self.precondition
            if precondition.if_not_finite and not math.isfinite(value):
                precondition = precondition.if_not_finite
            return Violation(replace(self, precondition=precondition), value)
        if self.written and lowest < 0 <= highest:
            return Violation(replace(self, precondition=WRAPPED_WRITE, low=0), lowest)
        return None


@dataclass
class Violation:
    range_check: RangeCheck
    value: float
    in_kernel: bool = False  # True if the operator has not run yet

    @property
    def finding(self) -> Finding:
        range_check, op = self.range_check, self.range_check.op
        value = self.value if isinstance(self.value, int) else f"{self.value:.6g}"
        facts: dict[str, Any] = {"operator": op.display_name, "value": value}
        facts |= {
            "axis": range_check.axis,
            "low": range_check.low,
            "high": range_check.high,
            "size": range_check.high + 1,
        }
        message = range_check.precondition.message.format(**facts)
        evidence = {
            "operator": op.name,
            "value": self.value,
            "valid": [range_check.low, range_check.high],
        }
        return Finding(
            range_check.precondition.rule,
            message,
            help=range_check.precondition.help,
            evidence=evidence,
        )

    def offending(self) -> Tensor | None:
        """Which of the values are out of range."""
        values = self.range_check.values
        if values is None:
            return None
        return ~((values >= self.range_check.low) & (values <= self.range_check.high))


class OpCall:
    """One call of an operator. A check replaces items of `args` with what `require` returns."""

    __slots__ = ("_given", "args", "call", "in_backward", "kwargs", "name", "own_stack", "sink")

    def __init__(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], sink: "Sink"
    ) -> None:
        self.name, self._given, self.args, self.kwargs = name, args, list(args), kwargs
        self.sink = sink
        self.own_stack: stacks.Stack = []  # only the frames inside its module call
        self.call: Call | None = None  # the module call that it is part of
        self.in_backward = False

    @property
    def given(self) -> tuple[Any, ...]:
        """The arguments as they came. A large tensor that was released is a meta tensor."""
        return tuple(map(_restored, self._given))

    @property
    def stack(self) -> stacks.Stack:
        return self.own_stack + self.call.stack if self.call else self.own_stack

    @property
    def display_name(self) -> str:
        name = self.name.partition("::")[2].partition(".")[0].strip("_")
        spelled = {"index": "an indexed read", "index_put_impl": "an indexed write"}
        return spelled.get(name, name.removesuffix("_forward").removesuffix("_forward_only"))

    def require(
        self,
        values: Tensor,
        low: float,
        high: float,
        precondition: Precondition,
        axis: int | None = None,
        written: bool = False,
    ) -> Tensor:
        """Check the range of `values`. Returns the same tensor, or a clamped copy to run with."""
        if not values.numel():
            return values
        compact = values if values.is_contiguous() else _compact(values)
        if self.sink.defers(values) and low <= high:  # an empty range has no value to clamp to
            check = RangeCheck(self, compact, low, high, precondition, axis, written)
            safe = self.sink.defer(check, compact, precondition.repairs)
        elif self._is_violated(values, compact, low, high, precondition, axis, written):
            safe = clamp(compact, low, high)
        else:
            return values
        return safe if compact is values else values if safe is compact else safe.expand_as(values)

    def needs_clamp(
        self, values: Tensor, low: float, high: float, precondition: Precondition
    ) -> bool:
        """As `require`, for a caller that clamps several ranges at once, with fewer kernels."""
        if not values.numel():
            return False
        if self.sink.defers(values) and low <= high:
            self.sink.defer(
                RangeCheck(self, values, low, high, precondition, None, False), values, False
            )
            return True
        return self._is_violated(values, values, low, high, precondition, None, False)

    def _is_violated(
        self,
        values: Tensor,
        compact: Tensor,
        low: float,
        high: float,
        precondition: Precondition,
        axis: int | None,
        written: bool,
    ) -> bool:
        """Read the range now. True if it is violated, and the operator should get safe values."""
        if values.is_cpu:
            lowest, highest = _range_of(compact)
        else:
            with internals.waits_allowed():
                lowest, highest = _range_of(compact)
        if low <= lowest and highest <= high and not (written and lowest < 0):
            return False
        check = RangeCheck(self, values, low, high, precondition, axis, written)
        violation = check.evaluate(lowest, highest)
        is_wanted = violation is not None and self.sink.violated(violation)
        return is_wanted and precondition.repairs and low <= high

    def release_arguments(self) -> None:
        """A deferred check is kept for most of a step. It must hold no graph or large tensor."""
        self._given = tuple(map(_released, self._given))

    def refuse(self, value: int, high: int, precondition: Precondition) -> None:
        """Report a violation that the shapes alone show."""
        self.sink.violated(
            Violation(RangeCheck(self, None, 0, high, precondition, None, False), value)
        )


@dataclass(frozen=True)
class Sink:
    """Where the results of checks go."""

    violated: Callable[[Violation], bool]  # returns whether to clamp the operator's values
    defers: Callable[[Tensor], bool] = lambda values: False
    defer: Callable[[RangeCheck, Tensor, bool], Tensor] = lambda check, values, clamps: values


def _range_of(values: Tensor) -> tuple[float, float]:
    if values.numel() <= _MAX_LIST_LENGTH and values.dtype is not torch.bool:
        listed = (values if values.dim() == 1 else values.flatten()).tolist()
        if not math.isnan(sum(listed)):  # which Python's min and max would skip
            return min(listed), max(listed)
    lowest, highest = torch.aminmax(values.detach() if values.requires_grad else values)
    return lowest.item(), highest.item()


class _Shape(NamedTuple):
    """All that is kept of a tensor whose values no finding needs."""

    shape: torch.Size
    dtype: torch.dtype


def _released(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return list(map(_released, value)) if type(value) is list else value
    if value.numel() > MAX_KEPT_ELEMENTS:
        return _Shape(value.shape, value.dtype)
    return value.detach() if value.requires_grad else value


def _restored(value: Any) -> Any:
    if type(value) is _Shape:
        return torch.empty(value.shape, dtype=value.dtype, device="meta")
    return list(map(_restored, value)) if type(value) is list else value


def _compact(values: Tensor) -> Tensor:
    """A view with each axis from `expand` reduced to length 1, to skip the repeated values."""
    strides = values.stride()
    if 0 not in strides:
        return values
    shape = [1 if stride == 0 else size for size, stride in zip(values.shape, strides, strict=True)]
    return values.as_strided(shape, strides)


def clamp(values: Tensor, low: float, high: float) -> Tensor:
    """A copy that is in range. The values that already are keep every bit."""
    if values.dtype is torch.int64:
        return values.clamp(low, high)
    if not values.is_floating_point():
        return values.clamp(low, min(high, torch.iinfo(values.dtype).max))
    largest = torch.finfo(values.dtype).max
    safe = values.nan_to_num(max(low, 0))
    if low > -largest or high < largest:
        safe.clamp_(max(low, -largest), min(high, largest))
    return safe
