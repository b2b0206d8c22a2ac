"""The ranges that deferred checks leave on the device, until one read brings them all back."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from detsan.sanitizer import internals
from detsan.sanitizer.checks.operators.op_call import RangeCheck, Violation
from detsan.sanitizer.recording.readback import read_arrays

CAPACITY = 1024


class _Page:
    """Slots for one device and dtype. They are used again each step, so nothing is allocated."""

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
        """False for a repeat: one index often selects from several tensors of one length."""
        if values is range_check.values and not (range_check.written or values.is_inference()):
            key = id(values), internals.version_of(values), range_check.low, range_check.high
            if key in self._known:
                return False
            self._known.add(key)
        kind = values.device, values.dtype
        page = self._pages.get(kind) or self._pages.setdefault(kind, _Page(values))
        number = self._free.pop()
        torch.aminmax(values, out=page.slots.get(number) or page.new_slot(number))
        self._entries[number] = range_check, page
        return True

    def settle(self, also: Sequence[Tensor]) -> tuple[list[Violation], list[Any]]:
        """The breaches in the order they happened, and the values of the tensors in `also`."""
        if not self._entries and not also:
            return [], []
        entries, self._entries = self._entries, {}
        self._known.clear()
        self._free += reversed(entries)
        pages = list({page: None for _, page in entries.values()})
        used = max(entries, default=0) + 1
        tensors = [*also, *(page.ranges[:used] for page in pages)]
        values = [array.tolist() for array in read_arrays(tensors, together=len(tensors) > 1)]
        ranges = dict(zip(pages, values[len(also) :], strict=True))
        return list(_judge(entries, ranges)), values[: len(also)]


def _judge(
    entries: dict[int, tuple[RangeCheck, _Page]], ranges: dict[_Page, list[list[float]]]
) -> Iterator[Violation]:
    for number, (range_check, page) in entries.items():
        lowest, highest = ranges[page][number]
        is_plain = lowest >= 0 and range_check.low <= lowest and highest <= range_check.high
        if not is_plain and (violation := range_check.evaluate(lowest, highest)):
            yield violation
