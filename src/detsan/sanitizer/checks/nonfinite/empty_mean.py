"""Mistakes in a loss that its shapes show: broadcasting, and a mean over nothing."""

import sys
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor

from detsan.findings import Finding
from detsan.runtime.ownership import Owner, owner_of
from detsan.runtime.patches import Function, Patches
from detsan.sanitizer import internals
from detsan.sanitizer.attribution.heuristics import without_objects
from detsan.sanitizer.attribution.result import Attribution
from detsan.sanitizer.engine.engine import Context
from detsan.sanitizer.engine.pending import PendingFinding
from detsan.sanitizer.internals import Arguments, Operator
from detsan.sanitizer.recording import stacks

_MEANS = """mean mean.dim mse_loss smooth_l1_loss huber_loss nll_loss_forward nll_loss2d_forward
    binary_cross_entropy""".split()  # the other losses call `mean`
_NAN_HANDLERS = ["isnan", "isfinite", "nan_to_num", "nan_to_num_", "nansum"]
_NAN_HANDLERS_BY_NAME = {*_NAN_HANDLERS, "nanmean", "nanmedian", "isna", "dropna"}
_FRAMES_TO_LOSS = 9


class ShapeWatch:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._empty: PendingFinding | None = None
        self._follows_nans = False

    def install(self, patches: Patches) -> None:
        self._patches = patches
        self._context.kernels.after("aten::broadcast_tensors", self._on_broadcast)
        for name in _MEANS:
            self._context.kernels.after(f"aten::{name}", self._on_mean)

    def forget(self) -> None:
        """The NaN has been accounted for."""
        self._empty = None

    def empty_mean(self) -> PendingFinding | None:
        """This step's mean over nothing, if the script has not dealt with it."""
        finder, calls = self._context.finder, self._context.calls
        if self._empty is None or self._empty.step_info != self._context.timeline.step_info():
            return None

        def blame() -> Attribution:
            found = finder.in_one_batch(calls.of_step(), without_objects, "having no objects")
            return found or finder.unknown(finder.batch_of(calls.latest))

        return replace(self._empty, blame=blame)

    def _on_broadcast(self, operator: Operator, args: Arguments, result: Any) -> None:
        """PyTorch's losses broadcast here, before their own operator sees the shapes."""
        tensors = args[0]
        if len(tensors) != 2 or not (internals.has_values(tensors[0]) and self._context.watching):
            return
        # A single number is a constant to aim at, and an axis of length 1 repeats nothing.
        repeated = any(t.dim() and t.numel() != result[0].numel() for t in tensors)
        if repeated and result[0].numel() and (loss := _calling_loss()):
            first, second = (tuple(tensor.shape) for tensor in tensors)
            finding = Finding("loss-broadcast", f"{loss} compares shape {first} with {second}")
            self._context.reporter.submit(PendingFinding(finding, stacks.capture()))

    def _on_mean(self, operator: Operator, args: Arguments, result: Any) -> None:
        """It is no fault yet: sound code takes such a mean, and then tests for NaN."""
        if not internals.has_values(args[0]) or args[0].numel() or not self._context.watching:
            return
        mean = result[0] if isinstance(result, tuple) else result
        if not mean.numel() or not mean.isnan().any():  # a sum, or no reduction at all
            return
        name = internals.operator_name(operator)[6:].partition(".")[0].removesuffix("_forward")
        message = f"{name} over no values, of shape {tuple(args[0].shape)}, gives NaN"
        step_info = self._context.timeline.step_info()
        self._empty = PendingFinding(
            Finding("empty-reduction", message), stacks.capture(), step_info=step_info
        )
        if not self._follows_nans:
            self._follow_nans()

    def _follow_nans(self) -> None:
        self._follows_nans = True
        for handler in _NAN_HANDLERS:
            self._context.kernels.after(f"aten::{handler}", self._on_handled)
        self._context.kernels.after("aten::_local_scalar_dense", self._on_read)
        for method in ("tolist", "numpy"):  # these pass no operator
            self._patches.wrap(Tensor, method, self._noting_read)

    def _noting_read(self, original: Function) -> Function:
        def read(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            values = original(tensor, *args, **kwargs)
            if self._empty and tensor.dim() <= 1:
                self._judge_read(tensor, values, owner_of(sys._getframe(1).f_code.co_filename))
            return values

        return read

    def _on_handled(self, operator: Operator, args: Arguments, result: Any) -> None:
        # Printing a tensor tests for NaN too, and handles nothing.
        if args[0].dim() <= 1 and stacks.operator_caller() in ("user", "library"):
            self._empty = None

    def _on_read(self, operator: Operator, args: Arguments, values: Any) -> None:
        if self._empty:
            self._judge_read(args[0], values, stacks.operator_caller())

    def _judge_read(self, tensor: Tensor, values: Any, reader: Owner) -> None:
        if not (self._empty and self._context.watching and tensor.is_floating_point()):
            return
        if reader != "sanitizer" and np.isnan(values).any():
            pending, self._empty = self._empty, None
            if not _reader_expects_nan():
                self._context.reporter.submit(pending)


def _reader_expects_nan() -> bool:
    """What `math` and NumPy do with a number passes no operator, but shows in the code's names."""
    frames = filter(stacks.is_foreign, stacks.live_frames())
    named = next((f for f in islice(frames, 3) if not f.f_code.co_name.endswith("comp>")), None)
    return named is not None and not _NAN_HANDLERS_BY_NAME.isdisjoint(named.f_code.co_names)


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
