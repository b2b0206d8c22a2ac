"""Losses that compare tensors of different shapes, and so repeat one of them."""

import sys
from typing import Any

from detsan.findings import Finding
from detsan.sanitizer import internals
from detsan.sanitizer.engine.check import Check
from detsan.sanitizer.internals import Arguments, Operator

_FRAMES_TO_LOSS = 9


class BroadcastCheck(Check):
    """Compares the shapes that PyTorch's loss functions are about to broadcast."""

    def start(self) -> None:
        # PyTorch's losses broadcast here, before their own operator sees the shapes.
        self.engine.kernels.after("aten::broadcast_tensors", self._on_broadcast)

    def _on_broadcast(self, operator: Operator, args: Arguments, result: Any) -> None:
        tensors = args[0]
        if len(tensors) != 2 or not internals.has_values(tensors[0]):
            return
        # A scalar target is intended, and an axis of length 1 may broadcast without repeating.
        repeated = any(t.dim() and t.numel() != result[0].numel() for t in tensors)
        if repeated and result[0].numel() and self.engine.is_watching and (loss := _calling_loss()):
            first, second = (tuple(tensor.shape) for tensor in tensors)
            self.report(Finding("loss-broadcast", f"{loss} compares shape {first} with {second}"))


def _calling_loss() -> str | None:
    frame = sys._getframe()
    for _ in range(_FRAMES_TO_LOSS):
        if frame.f_back is None:
            break
        frame = frame.f_back
        name = frame.f_code.co_name
        if name.endswith("_loss") and frame.f_globals.get("__name__") == "torch.nn.functional":
            return name
    return None
