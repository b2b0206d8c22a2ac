"""The risky arithmetic of a step that lies outside its module calls.

Such code cannot be run again at will. Where the training loop does not come round again either,
these references are all that is left to search.
"""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from detsan.sanitizer import internals
from detsan.sanitizer.checks.nonfinite.origin import Origin, is_finite
from detsan.sanitizer.engine.engine import Context
from detsan.sanitizer.internals import Arguments, Operator
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.trees import tensors_in

_RISKY = """log log2 log10 log1p logit sqrt rsqrt exp reciprocal acos asin atanh div.Tensor
    pow.Tensor_Scalar pow.Tensor_Tensor""".split()
_RISKY_IN_HALF = ["mul.Tensor", "add.Tensor", "sum.dim_IntList", "prod.dim_int"]
_MAX_LENGTH = 512


class Tape:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._entries: deque[Origin] = deque(maxlen=_MAX_LENGTH)
        self._used: set[str] = set()
        self._names = [f"aten::{name}" for name in (*_RISKY, *_RISKY_IN_HALF)]
        self._half_only = {internals.find_operator(f"aten::{name}") for name in _RISKY_IN_HALF}

    def install(self) -> None:
        for name in self._names:
            self._context.kernels.after(name, self._record)

    def narrow(self) -> None:
        """Stop watching the operators that this script's own code has had no use for."""
        for name in set(self._names) - self._used:
            self._context.kernels.remove(name, self._record)

    def clear(self) -> None:
        self._entries.clear()

    def search(self) -> Origin | None:
        """The latest operator to turn finite values into others; earlier ones may be masked."""
        births = [
            entry
            for entry in self._entries
            if not is_finite(entry.result) and all(map(is_finite, tensors_in(entry.args)))
        ]
        overflows = [entry for entry in births if entry.overflows_half()]
        return next(iter(overflows or reversed(births)), None)

    def _record(self, operator: Operator, args: Arguments, result: Any) -> None:
        context = self._context
        if context.calls.running or context.loading or not torch.is_grad_enabled():
            return
        if operator in self._half_only and result.dtype != torch.float16:
            return
        if context.watching and context.timeline.has_begun and internals.has_values(result):
            self._used.add(internals.operator_name(operator))
            kept = tuple(arg.detach() if isinstance(arg, Tensor) else arg for arg in args)
            origin = Origin(result.detach(), operator, kept, stack=stacks.capture())
            origin.of_weights = isinstance(args[0], Tensor) and args[0].requires_grad
            self._entries.append(origin)
