"""Explaining a NaN or an infinity: where it arose, what kind of defect it is, and which sample."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from detsan.findings import Finding
from detsan.sanitizer import internals
from detsan.sanitizer.attribution.finder import Attribution
from detsan.sanitizer.attribution.layout import Layout
from detsan.sanitizer.attribution.owners import (
    has_extreme_values,
    owners_by_position,
    with_flat_boxes,
    with_non_finite_values,
    without_objects,
)
from detsan.sanitizer.checks.nonfinite.boxes import with_cause_in_boxes
from detsan.sanitizer.checks.nonfinite.optimizers import TrainingHistory
from detsan.sanitizer.checks.nonfinite.origin import Origin, Trace, is_finite
from detsan.sanitizer.checks.nonfinite.tape import Tape
from detsan.sanitizer.engine.engine import Engine
from detsan.sanitizer.engine.pending import PendingFinding, Repro
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.calls import Call
from detsan.sanitizer.recording.rerun import NotRepeatableError, as_first_run, rerun, undisturbed
from detsan.sanitizer.recording.trees import tensors_in
from detsan.sanitizer.runtime.signals import suppress_own

FROM_WEIGHTS = "from_weights"  # in the evidence: the failing operator got what the model computed
_DATA_RULES = ("box", "label", "mask", "target", "image")
_FRAMES_SEARCHED = 4
_UNSEEN = "Look at each loss term of this step, and at the targets that it gets."
_IN_INPUT = "Look for NaN or infinity in this sample's files, and in what its transforms compute."


class _Loop:
    def __init__(self) -> None:
        self.history = TrainingHistory()


class Diagnosis:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.tape = Tape(engine)

    @property
    def history(self) -> TrainingHistory:
        """The history of the optimizer that this thread stepped last."""
        return self._engine.state.scratch(_Loop).history

    @history.setter
    def history(self, history: TrainingHistory) -> None:
        self._engine.state.scratch(_Loop).history = history

    def by_rerunning(
        self, backward: bool = False, calls: Sequence[Call] = ()
    ) -> PendingFinding | None:
        """Run the step's module calls again, traced. None if it arose in none of them."""
        for call in calls or self._engine.state.calls.of_step():
            with suppress(NotRepeatableError):
                origin = self._trace(call, backward, call.inputs.fresh())
                if origin and (pending := self.explain(origin, call, inside=True)):
                    return pending
        return None

    def from_tape(self) -> PendingFinding | None:
        origin = self.tape.search()
        pending = self.explain(origin, self._engine.state.calls.latest) if origin else None
        if origin is None and not self.history.has_exploded:
            pending = self._from_a_cast()
        return pending and pending.changed(certainty="likely")

    def behind(self, symptom: PendingFinding) -> PendingFinding | None:
        """The origin of a NaN that has reached an operator."""
        pending = self.by_rerunning() or self.from_tape()
        place = stacks.place_of(symptom.stack)
        note = f"It was caught at {place and place.nearby()}: {symptom.finding.message}."
        return pending and pending.changed(note, severity="error")

    def unexplained(self, what: str, rule: str, stack: stacks.Stack) -> PendingFinding:
        """The finding for a value whose origin was not found."""
        finder = self._engine.state.finder
        batch = finder.batch_of(self._engine.state.calls.latest)
        if self.history.has_exploded:
            return PendingFinding(self._divergence(what), stack, partial(self._blame_nobody, None))
        note = "detsan could not find where it came from; this line is where it was seen."
        finding = Finding(rule, what, notes=(note,), help=_UNSEEN)
        return self._with_boxes(PendingFinding(finding, stack, partial(finder.unknown, batch)))

    def explain(
        self, origin: Origin, call: Call | None, inside: bool = False
    ) -> PendingFinding | None:
        """Make the finding. `inside` says that it came out of `call`, which may be run again."""
        if origin.operator is None:
            return self._from_outside(origin, call) or self._from_elsewhere(origin, call)
        what = origin.describe()
        details = {"operator": internals.operator_name(origin.operator)}
        repro = Repro("non-finite", details, (origin.args, origin.kwargs))
        blame = cache(partial(self._blame, origin, call, inside))
        if origin.is_empty_mean:
            finding = Finding("empty-reduction", f"{origin.name} over no values makes the loss NaN")
        elif self.history.has_exploded:
            finding, blame = self._divergence(what), cache(partial(self._blame_nobody, call))
        elif origin.overflows_half() or (
            inside and call and self._is_finite_in_float32(origin, call)
        ):
            finding = Finding("half-overflow", f"{what}, in half precision only")
        elif origin.is_from_large_weights and self._has_outgrown(call, blame()):
            finding = replace(self._divergence(what), certainty="likely")
            blame = cache(partial(self._blame_nobody, call))
        elif origin.gradient_of:
            finding = Finding("non-finite-gradient", what)
        elif self.history.trend.is_rising and not blame().samples:
            finding = replace(self._divergence(what), certainty="likely")
        else:
            finding = Finding("non-finite-value", what)
        finding = replace(finding, evidence={**details, FROM_WEIGHTS: origin.of_weights})
        return self._with_boxes(PendingFinding(finding, origin.stack, blame, repro=repro), origin)

    def _with_boxes(self, pending: PendingFinding, origin: Origin | None = None) -> PendingFinding:
        """Name the boxes, unless the user's settings treat the two rules differently."""
        if pending.finding.rule == "non-finite-value":
            with self._engine.shield():
                cause = with_cause_in_boxes(pending, origin, self._engine.state.finder)
                if self._severity_for_user(cause) == self._severity_for_user(pending):
                    return cause
        return pending

    def _severity_for_user(self, pending: PendingFinding) -> str | None:
        placed = self._engine.reporter.place(pending.finding, pending.stack)
        return placed.severity if placed else None

    def _trace(self, call: Call, backward: bool, inputs: Any) -> Origin | None:
        trace = Trace(alone=True)

        def search(output: Any) -> Origin | None:
            results = sorted(tensors_in(output), key=Tensor.numel)
            origin = trace.origin_among(t for t in results if t.is_floating_point())
            if origin or not backward:
                return origin
            return trace.origin_among(_gradients(call, inputs, results))

        with self._engine.rerunning() as violations:
            try:
                found: Origin | None = rerun(call, inputs, trace, search)
            except NotRepeatableError:
                raise
            except Exception as error:
                stopped = [seen.repro.inputs[0] for seen in violations[-1:] if seen.repro]
                nearby = nan_locals(stacks.frames_of(error.__traceback__))
                found = trace.origin_among([*tensors_in(stopped), *nearby])
        if found:
            found.stack = as_first_run(call, found.stack)
            given = {internals.storage_key(t) for t in tensors_in(inputs) if not t.is_sparse}
            found.is_foreign = (
                found.operator is None and internals.storage_key(found.result) not in given
            )
        return found

    def _has_outgrown(self, call: Call | None, blame: Attribution) -> bool:
        """Whether trained weights overflow on ordinary samples, as one large step can make them."""
        if not self.history.recent:
            return False
        places = [sample.position for sample in blame.samples if sample.position is not None]
        layout = (
            blame.batch.layout()
            if blame.batch
            else next(iter(self._engine.state.finder.layouts(call)), None)
        )
        if layout is None or layout.size == 1:
            return self.history.trend.is_rising or not blame.samples
        return not any(has_extreme_values(layout, n) for n in places or range(layout.size))

    def _is_finite_in_float32(self, origin: Origin, call: Call) -> bool:
        """Run the call without autocast, which shows an epsilon that half rounds to zero."""
        in_half = any(tensor.dtype == torch.float16 for tensor in tensors_in(origin.args))
        if not (in_half and call.autocast):
            return False
        backward = origin.gradient_of is not None
        return self._trace(replace(call, autocast=[]), backward, call.inputs.fresh()) is None

    def _from_a_cast(self) -> PendingFinding | None:
        if (user := self.tape.first_half_infinity()) is None:
            return None
        message = f"a value is too large for half precision, and reaches {user.name} as infinity"
        attribute = partial(self._blame, user, self._engine.state.calls.latest, inside=False)
        return PendingFinding(Finding("half-overflow", message), user.stack, attribute)

    def _from_outside(self, origin: Origin, call: Call | None) -> PendingFinding | None:
        """The finding for a value that was in the weights or in the batch before the step."""
        if call is None or (module := call.module()) is None:
            return None
        for name, weight in (*module.named_parameters(), *module.named_buffers()):
            if internals.storage_key(weight) == internals.storage_key(origin.result):
                return self._in_weights(f"the weight {name} holds {origin.value}", call)
        finder = self._engine.state.finder
        batch = finder.batch_of(call)
        # The script may have corrupted a valid batch itself, and then its own line is the answer.
        layout = batch.layout() if batch else next(iter(finder.layouts(call)), None)
        positions = sorted(with_non_finite_values(layout)) if layout else []
        if layout is None or not positions:
            return None
        blame = partial(finder.at_positions, layout, positions, "the offending value")
        if batch and (
            made := self._in_dataset(batch.loader_pass.dataset, batch.keys[positions[0]])
        ):
            finding = Finding("non-finite-value", made.describe())
            return self._with_boxes(PendingFinding(finding, made.stack, blame), made)
        message = f"{origin.value} arrives in the model's input"
        finding = Finding("non-finite-value", message, help=_IN_INPUT)
        return self._with_boxes(PendingFinding(finding, call.stack, blame))

    def _from_elsewhere(self, origin: Origin, call: Call | None) -> PendingFinding | None:
        if not origin.is_foreign:
            return None
        message = f"{origin.value} is first used here, and no operator of this call made it"
        remedy = "Look at what NumPy or plain Python computes for this line."
        finding = Finding("non-finite-value", message, help=remedy)
        blame = cache(partial(self._blame, origin, call, inside=True))
        return self._with_boxes(PendingFinding(finding, origin.stack, blame, is_provisional=True))

    def _in_weights(self, what: str, call: Call) -> PendingFinding:
        if self.history.has_exploded or self.history.trend.is_rising:
            return PendingFinding(
                self._divergence(what), call.stack, partial(self._blame_nobody, call)
            )
        remedy = "Check the checkpoint that was loaded, and whatever else writes to the weights."
        finder = self._engine.state.finder
        blame = partial(finder.nobody, finder.batch_of(call), "it was there before this batch")
        return PendingFinding(Finding("non-finite-value", what, help=remedy), call.stack, blame)

    def _in_dataset(self, dataset: Any, key: Any) -> Origin | None:
        """Load the sample again, traced, in case its own transforms made the value."""
        trace = Trace(alone=True)
        with suppress_own(Exception), self._engine.rerunning(), undisturbed(), trace:
            origin = trace.origin_among(tensors_in(dataset[key]))
            return origin if origin and origin.operator is not None else None
        return None

    def _divergence(self, what: str) -> Finding:
        message = f"training has diverged: {what}"
        return Finding("loss-diverged", message, notes=(self.history.describe(),))

    def _blame_nobody(self, call: Call | None) -> Attribution:
        finder, earlier = self._engine.state.finder, self._engine.reporter.report.findings
        batch = finder.batch_of(call)
        warned = [
            f.rule for f in earlier if f.rule.startswith(_DATA_RULES) and f.severity != "note"
        ]
        if not warned:
            return finder.nobody(batch, "the weights had blown up before this batch")
        note = f"The data may be the cause: see {warned[0]}, reported earlier."
        return replace(finder.unknown(batch), notes=(note,))

    def _blame(self, origin: Origin, call: Call | None, inside: bool) -> Attribution:
        finder = self._engine.state.finder

        def recurs(inputs: Any) -> bool:
            assert call is not None
            return self._trace(call, origin.gradient_of is not None, inputs) is not None

        def by_position(layout: Layout) -> set[int]:
            owners = owners_by_position(layout, ~origin.result.isfinite())
            return owners if len(owners) < layout.size or layout.size == 1 else set()

        def by_content(layout: Layout) -> set[int]:
            if origin.operator is None:
                return set()
            if origin.is_empty_mean or (origin.name == "div" and origin.result.numel() == 1):
                return without_objects(layout) or by_flatness(layout)
            return by_flatness(layout)

        def by_flatness(layout: Layout) -> set[int]:
            return with_flat_boxes(layout) if origin.meets_zero else set()

        def by_both(layout: Layout) -> set[int]:
            owners = by_position(layout)
            return owners if owners & by_content(layout) else set()

        calls = [call] if call and inside else self._engine.state.calls.of_step()
        return (
            (call and inside and finder.by_rerunning(call, recurs))
            or finder.in_one_batch(calls, by_both, "the place of the offending value")
            or finder.in_one_batch(calls, by_position, "the place of the offending value")
            or finder.in_one_batch(calls, by_content, "having no objects, or a box with no area")
            or finder.unknown(finder.batch_of(call))
        )


def nan_locals(frames: list[FrameType], losses_only: bool = False) -> Iterator[Tensor]:
    """The tensors with NaN in the innermost of these frames, and scalars that are infinite."""
    for frame in [f for f in frames if stacks.is_foreign(f)][:_FRAMES_SEARCHED]:
        # Finding the NaN matters more than freeing this step's tensors on time.
        for value in (stacks.variables_of(frame) or dict(frame.f_locals)).values():
            held = list(dict.values(value)) if issubclass(type(value), dict) else None
            for tensor in tensors_in(value if issubclass(type(value), Tensor) else held):
                if losses_only and not (tensor.requires_grad and tensor.numel() == 1):
                    continue
                readable = internals.has_values(tensor) and tensor.layout == torch.strided
                if (
                    readable
                    and not is_finite(tensor)
                    and (tensor.numel() == 1 or tensor.isnan().any())
                ):
                    yield tensor


def _gradients(call: Call, inputs: Any, results: list[Tensor]) -> list[Tensor]:
    """The gradients of the call's loss terms. This touches neither `.grad` nor DDP's hooks."""
    module = call.module()
    # DataParallel returns one loss per device.
    size = max(len(module.device_ids), 1) if isinstance(module, nn.DataParallel) else 1
    terms = [tensor.sum() for tensor in results if tensor.requires_grad and tensor.numel() <= size]
    weights = () if module is None else module.parameters()
    leaves = [t for t in (*weights, *tensors_in(inputs)) if t.requires_grad]
    if not terms or not leaves:
        return []
    return [g for g in torch.autograd.grad(terms, leaves, allow_unused=True) if g is not None]
