"""Deferred checks: each minimum and maximum stays on the device until all are read at once."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from detsan.sanitizer import internals
from detsan.sanitizer.checks.operators.op_call import RangeCheck, Violation

CAPACITY = 1024


class _Page:
    """Slots for one device and dtype. They are reused in each step, to avoid allocations."""

    def __init__(self, like: Tensor) -> None:
        with torch.inference_mode(False):
            self.ranges = torch.zeros(CAPACITY, 2, dtype=like.dtype, device=like.device)
        self.slots: dict[int, tuple[Tensor, ...]] = {}

    def new_slot(self, number: int) -> tuple[Tensor, ...]:
        with torch.inference_mode(False):
            return self.slots.setdefault(number, self.ranges[number].unbind())


class DeferredChecks:
    def __init__(self) -> None:
        self._pages: dict[tuple[torch.device, torch.dtype], _Page] = {}
        self._entries: dict[int, tuple[RangeCheck, _Page]] = {}
        self._free = list(reversed(range(CAPACITY)))  # popping is safe in any thread
        self._known: set[tuple[Any, ...]] = set()

    @property
    def is_nearly_full(self) -> bool:
        return len(self._free) < CAPACITY // 8

    def record(self, range_check: RangeCheck, values: Tensor) -> bool:
        """Store the minimum and maximum of `values`. Returns False if this check is a repeat.

        Repeats are common: one index often selects from several tensors of the same length.
        """
        if values is range_check.values and not (range_check.written or values.is_inference()):
            key = id(values), internals.version_of(values), range_check.low, range_check.high
            if key in self._known:
                return False
            self._known.add(key)
        kind = values.device, values.dtype
        page = self._pages.get(kind) or self._pages.setdefault(kind, _Page(values))
        number = self._free.pop()
        try:
            values = values.detach() if values.requires_grad else values
            torch.aminmax(values, out=page.slots.get(number) or page.new_slot(number))
        except Exception:
            self._free.append(number)  # or repeated failures would use up all the slots
            raise
        self._entries[number] = range_check, page
        return True

    def take(self) -> "TakenChecks | None":
        """Take the checks recorded so far. Their slots will be reused, so read them at once."""
        if not self._entries:
            return None
        entries, self._entries = self._entries, {}
        self._known.clear()
        self._free += reversed(entries)
        return TakenChecks(entries)


class TakenChecks:
    def __init__(self, entries: dict[int, tuple[RangeCheck, _Page]]) -> None:
        self._entries = entries
        self._pages = list({page: None for _, page in entries.values()})
        self.tensors = [page.ranges[: max(entries) + 1] for page in self._pages]

    def violations(self, values: Sequence[NDArray[Any]]) -> Iterator[Violation]:
        """The violations, in the order they happened. `values` holds the values of `tensors`."""
        ranges = {page: own.tolist() for page, own in zip(self._pages, values, strict=True)}
        for number, (range_check, page) in self._entries.items():
            lowest, highest = ranges[page][number]
            is_valid = lowest >= 0 and range_check.low <= lowest and highest <= range_check.high
            if not is_valid and (violation := range_check.evaluate(lowest, highest)):
                yield violation
