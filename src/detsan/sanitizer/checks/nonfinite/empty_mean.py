"""A mean over no values. It is a defect only if the script goes on to use the NaN."""

import linecache
import sys
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor

from detsan.findings import Finding
from detsan.sanitizer import internals
from detsan.sanitizer.attribution.finder import Attribution
from detsan.sanitizer.attribution.owners import without_objects
from detsan.sanitizer.engine.engine import Engine
from detsan.sanitizer.engine.pending import PendingFinding
from detsan.sanitizer.internals import Arguments, Operator
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.timeline import StepInfo
from detsan.sanitizer.runtime.ownership import Owner, owner_of
from detsan.sanitizer.runtime.patches import Function

_MEANS = """mean mean.dim mse_loss smooth_l1_loss huber_loss nll_loss_forward nll_loss2d_forward
    binary_cross_entropy""".split()  # the other losses call `mean`
_NAN_HANDLERS = ["isnan", "isfinite", "nan_to_num", "nan_to_num_", "nansum"]
_NAN_HANDLERS_BY_NAME = {*_NAN_HANDLERS, "nanmean", "nanmedian", "isna", "dropna"}
_MAY_BE_HANDLED = "The function that reads this value seems to test for NaN."


class _Step:
    empty: PendingFinding | None = None


class EmptyMeans:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._follows_nans = False
        for name in _MEANS:
            engine.kernels.after(f"aten::{name}", self._on_mean)

    def forget(self) -> None:
        """The NaN has been accounted for."""
        self._take()

    def of_this_step(self) -> PendingFinding | None:
        """This step's mean over no values, if the script has not dealt with it."""
        state = self._engine.state
        empty = state.scratch(_Step).empty
        return empty if empty and empty.step_info == state.timeline.step_info() else None

    def _take(self) -> PendingFinding | None:
        step = self._engine.state.scratch(_Step)
        empty, step.empty = step.empty, None
        return empty

    def _attribute(self, step_info: StepInfo) -> Attribution:
        state = self._engine.state
        if step_info != state.timeline.step_info():
            return Attribution()  # the script reads the NaN after its batch has gone
        finder, calls = state.finder, state.calls
        found = finder.in_one_batch(calls.of_step(), without_objects, "having no objects")
        return found or finder.unknown(finder.batch_of(calls.latest))

    def _on_mean(self, operator: Operator, args: Arguments, result: Any) -> None:
        """Only note it: correct code may take such a mean, and then test for NaN."""
        if not internals.has_values(args[0]) or args[0].numel() or not self._engine.is_watching:
            return
        mean = result[0] if isinstance(result, tuple) else result
        if not mean.numel() or not mean.isnan().any():  # a sum, or no reduction at all
            return
        name = internals.operator_name(operator)[6:].partition(".")[0].removesuffix("_forward")
        message = f"{name} over no values, of shape {tuple(args[0].shape)}, gives NaN"
        state = self._engine.state
        step_info = state.timeline.step_info()
        state.scratch(_Step).empty = PendingFinding(
            Finding("empty-reduction", message),
            stacks.capture(),
            partial(self._attribute, step_info),
            step_info,
        )
        if not self._follows_nans:
            self._follow_nans()

    def _follow_nans(self) -> None:
        self._follows_nans = True
        for handler in _NAN_HANDLERS:
            self._engine.kernels.after(f"aten::{handler}", self._on_handled)
        self._engine.kernels.after("aten::_local_scalar_dense", self._on_read)
        for method in ("tolist", "numpy"):  # these pass no operator
            self._engine.patches.wrap(Tensor, method, self._noting_read)

    def _noting_read(self, original: Function) -> Function:
        def read(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            values = original(tensor, *args, **kwargs)
            if tensor.dim() <= 1 and self._engine.state.scratch(_Step).empty:
                self._check_read(tensor, values, owner_of(sys._getframe(1).f_code.co_filename))
            return values

        return read

    def _on_handled(self, operator: Operator, args: Arguments, result: Any) -> None:
        # Printing a tensor tests for NaN too, and handles nothing.
        if args[0].dim() <= 1 and stacks.operator_caller() in ("user", "library"):
            self.forget()

    def _on_read(self, operator: Operator, args: Arguments, values: Any) -> None:
        if self._engine.state.scratch(_Step).empty:
            self._check_read(args[0], values, stacks.operator_caller())

    def _check_read(self, tensor: Tensor, values: Any, reader: Owner) -> None:
        if not (self._engine.is_watching and tensor.is_floating_point()):
            return
        if reader != "sanitizer" and np.isnan(values).any():
            pending = self._take()
            if pending and (pending := _unless_tested(pending)):
                self._engine.submit(pending)


def _unless_tested(pending: PendingFinding) -> PendingFinding | None:
    """The finding, lowered to a note if the reader may test for NaN. None if its line does.

    What `math` and NumPy do with a number passes no operator, and shows only in the code.
    """
    frames = filter(stacks.is_foreign, stacks.live_frames())
    reader = next((f for f in islice(frames, 3) if not f.f_code.co_name.endswith("comp>")), None)
    if reader is None or _NAN_HANDLERS_BY_NAME.isdisjoint(reader.f_code.co_names):
        return pending
    line = linecache.getline(reader.f_code.co_filename, reader.f_lineno)
    if any(f"{name}(" in line for name in _NAN_HANDLERS_BY_NAME):
        return None
    return pending.changed(_MAY_BE_HANDLED, severity="note", certainty="likely")
