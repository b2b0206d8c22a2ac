"""The risky arithmetic of a step that lies outside its module calls.

We cannot call such code again. If the training loop does not repeat the step either, these
references are all that is left to search.
"""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from detsan.sanitizer import internals
from detsan.sanitizer.checks.nonfinite.origin import Origin, is_finite
from detsan.sanitizer.engine.engine import Engine
from detsan.sanitizer.internals import Arguments, Operator
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.trees import tensors_in

_RISKY = """log log2 log10 log1p logit sqrt rsqrt exp reciprocal acos asin atanh div.Tensor
    pow.Tensor_Scalar pow.Tensor_Tensor""".split()
_RISKY_IN_HALF = """mul.Tensor add.Tensor sub.Tensor sum.dim_IntList prod.dim_int cumsum mm bmm
    mean.dim mse_loss smooth_l1_loss linalg_vector_norm""".split()
_MAX_LENGTH = 512
_MAX_BYTES = 64 * 2**20


class _Entries(deque[tuple[Origin, int]]):
    """Each operator call with the bytes that it keeps alive."""

    nbytes = 0


class Tape:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._used: set[str] = set()
        self._names = [f"aten::{name}" for name in (*_RISKY, *_RISKY_IN_HALF)]
        self._half_only = {internals.find_operator(f"aten::{name}") for name in _RISKY_IN_HALF}
        for name in self._names:
            engine.kernels.after(name, self._record)

    def remove_unused_hooks(self) -> None:
        for name in set(self._names) - self._used:
            self._engine.kernels.remove(name, self._record)

    def clear(self) -> None:
        entries = self._engine.state.scratch(_Entries)
        entries.clear()
        entries.nbytes = 0

    def release(self) -> None:
        """Clear the tape if it holds a device's memory."""
        if any(not entry.result.is_cpu for entry in self._origins()):
            self.clear()

    def search(self) -> Origin | None:
        """The last operator that made finite values non-finite. Earlier ones may be masked."""
        origins = [
            entry
            for entry in self._origins()
            if not is_finite(entry.result) and all(map(is_finite, tensors_in(entry.args)))
        ]
        overflows = [entry for entry in origins if entry.overflows_half()]
        return next(iter(overflows or reversed(origins)), None)

    def first_half_infinity(self) -> Origin | None:
        """The first operator that got a float16 infinity. Casts are not on the tape."""
        for entry in self._origins():
            if any(t.dtype == torch.float16 and t.isinf().any() for t in tensors_in(entry.args)):
                return entry
        return None

    def _origins(self) -> list[Origin]:
        return [entry for entry, _ in list(self._engine.state.scratch(_Entries))]

    def _record(self, operator: Operator, args: Arguments, result: Any) -> None:
        if operator in self._half_only and result.dtype != torch.float16:
            return
        engine, state = self._engine, self._engine.state
        if state.is_busy or engine.is_loading or not torch.is_grad_enabled():
            return
        if state.timeline.has_begun and internals.has_values(result):
            self._used.add(internals.operator_name(operator))
            kept = tuple(arg.detach() if isinstance(arg, Tensor) else arg for arg in args)
            origin = Origin(result.detach(), operator, kept, stack=stacks.capture())
            origin.of_weights = isinstance(args[0], Tensor) and args[0].requires_grad
            nbytes = sum(t.numel() * t.element_size() for t in tensors_in((result, kept)))
            entries = state.scratch(_Entries)
            entries.append((origin, nbytes))
            entries.nbytes += nbytes
            while entries and (len(entries) > _MAX_LENGTH or entries.nbytes > _MAX_BYTES):
                entries.nbytes -= entries.popleft()[1]
