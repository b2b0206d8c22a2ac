"""Deferred checks: the values stay on the device until all of them are read at once.

A GPU pays for each kernel launch, so recording a check usually launches none. It keeps the small
tensor itself, and one `cat` later joins them all. That is safe only where the script does not
change the tensor in place, so each line of code gets a copy until it has shown that it does not.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from detsan.sanitizer import internals
from detsan.sanitizer.checks.operators.op_call import (
    MAX_KEPT_ELEMENTS,
    RangeCheck,
    Violation,
    clamp,
)

CAPACITY = 1024
_MAX_READ = 4096  # elements. Of a larger tensor, only the minimum and the maximum are read

_OFFSET = itemgetter(1)

Site = tuple[int, ...]  # the instruction offsets of a stack


@dataclass(slots=True)
class _Entry:
    check: RangeCheck
    to_read: Tensor  # the script's own tensor, a copy of it, or its range
    # For a small tensor: the script's own, with what is needed to tell whether it has changed.
    given: Tensor | None = None
    version: int = 0
    safe: Tensor | None = None
    site: Site = ()


class DeferredChecks:
    def __init__(self) -> None:
        self.entries: list[_Entry] = []
        self._streams = internals.Streams()
        self._is_unchanged: dict[Site, bool] = {}

    def record(self, check: RangeCheck, values: Tensor, clamps: bool) -> Tensor:
        """Record the check of `values`, and return the values to run the operator with."""
        given = check.values = values.detach() if values.requires_grad else values
        safe = clamp(given, check.low, check.high) if clamps else None
        if not given.is_cpu:
            self._streams.note((given,))
        if given.numel() > _MAX_READ:
            check.values = given if given.numel() <= MAX_KEPT_ELEMENTS else None
            self.entries.append(_Entry(check, internals.value_range(given)))
        elif given.is_inference():  # it has no version
            check.values = given.clone()
            self.entries.append(_Entry(check, check.values))
        else:
            site = tuple(map(_OFFSET, check.op.own_stack))
            version = internals.version_counter(given)
            check.values = given if self._is_unchanged.get(site) else given.clone()
            self.entries.append(_Entry(check, check.values, given, version, safe, site))
        return values if safe is None else safe

    def take(self) -> "TakenChecks | None":
        """Take the checks that are recorded so far. Another thread may be adding more."""
        if not self.entries:
            return None
        entries = self.entries[:]
        del self.entries[: len(entries)]
        self._streams.wait()
        readable, is_unchanged = [], self._is_unchanged
        for entry in entries:
            if entry.given is None:
                readable.append(entry)
            elif internals.version_counter(entry.given) == entry.version:
                is_unchanged.setdefault(entry.site, True)
                readable.append(entry)
            else:
                is_unchanged[entry.site] = False
                if entry.to_read is not entry.given:  # we have a copy
                    readable.append(entry)
        return TakenChecks(readable, lost=len(entries) - len(readable))


class TakenChecks:
    def __init__(self, entries: list[_Entry], lost: int) -> None:
        self.lost = lost  # the checks whose values the script has overwritten
        self._entries = entries
        # For each device and dtype: the entries' numbers, their lengths, and their values.
        groups: dict[Any, tuple[list[int], list[int], list[Tensor]]] = defaultdict(
            lambda: ([], [], [])
        )
        for number, entry in enumerate(entries):
            values = entry.to_read
            numbers, lengths, parts = groups[values.get_device(), values.dtype]
            numbers.append(number)
            lengths.append(values.numel())
            parts.append(values if values.dim() == 1 else values.reshape(-1))
        self._groups = [(numbers, lengths) for numbers, lengths, _ in groups.values()]
        self.tensors = [torch.cat(parts) for _, _, parts in groups.values()]

    def violations(self, values: Sequence[NDArray[Any]]) -> Iterator[Violation]:
        """The violations, in the order they happened. `values` holds the values of `tensors`."""
        ranges: dict[int, tuple[float, float]] = {}
        for (numbers, lengths), joined in zip(self._groups, values, strict=True):
            starts = list(accumulate(lengths[:-1], initial=0))
            with np.errstate(invalid="ignore"):
                lows, highs = (
                    np.minimum.reduceat(joined, starts),
                    np.maximum.reduceat(joined, starts),
                )
            ranges.update(
                zip(numbers, zip(lows.tolist(), highs.tolist(), strict=True), strict=True)
            )
        for number, entry in enumerate(self._entries):
            (lowest, highest), check = ranges[number], entry.check
            if lowest >= 0 and check.low <= lowest and highest <= check.high:
                continue
            if (violation := check.evaluate(lowest, highest)) and _is_as_it_was(entry):
                yield violation


def _is_as_it_was(entry: _Entry) -> bool:
    """A write through `.data` changes no version, but shows against the clamped values."""
    if entry.to_read is not entry.given or entry.safe is None:
        return True
    return torch.equal(clamp(entry.to_read, entry.check.low, entry.check.high), entry.safe)
