"""The cause and the samples of an exception that is raised outside a loader."""

from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import nn

from detsan.detection.adapters.classes import class_head_width, stated_class_count
from detsan.detection.adapters.torchvision import TorchvisionAdapter, contract_of
from detsan.findings import Finding
from detsan.sanitizer.attribution.batches import ServedBatch
from detsan.sanitizer.attribution.finder import Attribution
from detsan.sanitizer.attribution.layout import Layout
from detsan.sanitizer.attribution.naming import fetch_among
from detsan.sanitizer.attribution.owners import owners_of_index
from detsan.sanitizer.checks.exceptions.examination import Examination, examine, is_worth_examining
from detsan.sanitizer.checks.exceptions.loading import ALL_FAIL, NOT_THE_DATA
from detsan.sanitizer.checks.exceptions.samples import blame_faulty, blame_odd_images, load_others
from detsan.sanitizer.checks.exceptions.scene import Cause, Context, PassingRuns, Scene, describe
from detsan.sanitizer.engine.engine import Engine
from detsan.sanitizer.engine.pending import BadIndex
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.calls import Call
from detsan.sanitizer.recording.rerun import NotRepeatableError, SoloMode, rerun
from detsan.sanitizer.runtime.signals import is_from_signal_handler

_OUTSIZED = 2.0  # times the batch's median
_NOT_THE_SAMPLES = "this does not depend on the data"


class StepError:
    def __init__(self, engine: Engine, guess: Finding, error: BaseException) -> None:
        """`guess` is what the exception's text and its traceback suggest."""
        self._engine, self._guess, self._error = engine, guess, error
        self._finder, self._call = engine.state.finder, engine.state.calls.latest
        self._has_raised = self._call is not None and self._call.raised == id(error)
        self._is_examined = is_worth_examining(guess) and not engine.stopper.cause
        self._examination = Examination(Scene((), ""))
        if self._is_examined and not engine.is_device_dead:
            with engine.shield():
                self._examination = examine(error, engine.states.names)
        self._passing = PassingRuns(self._examination.scene)

    def explain(self) -> tuple[Finding, Attribution]:
        fetch = fetch_among(stacks.frames_of(self._error.__traceback__))
        if fetch and self._is_examined and not self._engine.stopper.goes_on:
            finding, blame = self._in_dataset(*fetch)
        else:
            finding, blame = self._in_step()
        values = describe(self._examination.scene, self._passing)
        return finding, replace(blame, notes=(*blame.notes, *values))

    def _in_dataset(self, dataset: Any, key: Any) -> tuple[Finding, Attribution]:
        """The script has indexed its dataset itself."""
        all_fail = load_others(self._engine, dataset, type(self._error).__name__, self._passing)
        cause = self._examination.cause(self._guess, Context(self._passing, is_loading=True))
        finding = cause.finding if cause else self._guess
        if all_fail:
            return finding, Attribution(notes=(ALL_FAIL,))
        is_blamed = self._passing.runs and finding.rule not in NOT_THE_DATA
        return finding, Attribution((self._finder.names.name(dataset, key),) if is_blamed else ())

    def _in_step(self) -> tuple[Finding, Attribution]:
        finding, batch = self._guess, self._batch()
        blame = alone = self._by_rerunning()
        with self._engine.shield():
            context = self._context(batch, alone) if self._is_examined else None
            if context and (cause := self._examination.cause(finding, context)):
                finding = cause.finding
                if not (alone and alone.samples):
                    blame = self._by_cause(cause, batch) or alone
        return finding, self._completed(finding, blame, batch)

    def _batch(self) -> ServedBatch | None:
        """The script may fail on a new batch before any model has got it."""
        calls = self._engine.state.calls
        is_current = self._has_raised or not calls.is_expired
        return self._finder.batch_of(self._call if is_current else None)

    def _by_rerunning(self) -> Attribution | None:
        guess, call = self._guess, self._call
        is_settled = guess.rule in NOT_THE_DATA and guess.certainty == "proven"
        if is_settled or guess.rule == "out-of-memory" or self._engine.stopper.cause:
            return None
        if call is None or not self._has_raised:
            return None
        with self._engine.shield():
            return self._finder.by_rerunning(call, partial(self._recurs, call))
        return None

    def _recurs(self, call: Call, inputs: Any) -> bool:
        try:
            with self._engine.rerunning(), self._passing.watching():
                rerun(call, inputs, SoloMode())
        except Exception as error:
            if isinstance(error, NotRepeatableError) or is_from_signal_handler(error):
                raise
            return type(error) is type(self._error)
        return False

    def _context(self, batch: ServedBatch | None, alone: Attribution | None) -> Context:
        call, model = self._call, self._call.module() if self._call else None
        has_predicted = call is not None and not (call.grad_enabled and call.is_training)
        places = (sample.position for sample in alone.samples) if alone else ()
        return Context(
            self._passing,
            is_evaluating=has_predicted and not self._has_raised,
            class_count=_class_count(model) if model is not None and has_predicted else None,
            layout=batch.layout() if batch else next(iter(self._finder.layouts(call)), None),
            blamed=frozenset(n for n in places if n is not None) if alone else None,
        )

    def _by_cause(self, cause: Cause, batch: ServedBatch | None) -> Attribution | None:
        if cause.is_nobodys:
            return self._finder.nobody(batch, _NOT_THE_SAMPLES) if batch else Attribution()
        if batch and cause.positions:
            return self._finder.at_positions(batch.layout(), cause.positions, "the offending value")
        if batch and cause.is_faulty and not self._engine.stopper.goes_on:
            dataset = batch.loader_pass.dataset
            return blame_faulty(self._engine, dataset, batch.keys, cause.is_faulty)
        return None

    def _completed(
        self, finding: Finding, blame: Attribution | None, batch: ServedBatch | None
    ) -> Attribution:
        """Try the ways to find a sample that suit only some rules."""
        engine, finder, is_proven = self._engine, self._finder, finding.certainty == "proven"
        if finding.rule == "out-of-memory":
            blame = finder.by_evidence(self._call, _outsized, "its size")
        elif finding.rule in NOT_THE_DATA and (is_proven or not self._has_raised):
            blame = finder.nobody(batch, _NOT_THE_SAMPLES)
        # Stacking or padding gives every image of a batch the dtype and channels of an odd one.
        is_open = batch and not (blame and blame.samples) and not engine.stopper.goes_on
        if finding.rule == "image-range" and batch and is_open:
            blame = blame_odd_images(engine, batch.loader_pass.dataset, batch.keys) or blame
        if blame is None and (index := bad_index(finding)):
            owners = partial(_owner_of_index, index)
            blame = finder.in_one_batch(
                engine.state.calls_to_blame(), owners, "the offending value"
            )
        return blame or finder.unknown(batch)


def _class_count(model: nn.Module) -> int | None:
    detector = next(filter(TorchvisionAdapter().knows, model.modules()), None)
    if detector is not None:
        return contract_of(detector, training=True).classes.count
    return stated_class_count(model) or class_head_width(model)


def bad_index(finding: Finding) -> BadIndex | None:
    """For an index that is a Python number, which torch checks itself.

    One value is weak evidence, so it counts only if it is exactly one past the end of the axis.
    """
    index, size = finding.evidence.get("index"), finding.evidence.get("size")
    return BadIndex(torch.tensor([index]), size) if size is not None and index == size else None


def _owner_of_index(index: BadIndex, layout: Layout) -> set[int]:
    offending = index.values >= index.size
    owners = owners_of_index(layout, index.values, offending, index.size, layout.image_sides())
    return owners if len(owners) == 1 else set()


def _outsized(layout: Layout) -> set[int]:
    """The sample with far more objects or pixels than the others, if there is one."""
    samples = [layout.tensors_of(position) for position in range(layout.size)]
    objects = [max((len(t) for t in sample if t.dim() == 2), default=0) for sample in samples]
    values = [sum(tensor.numel() for tensor in sample) for sample in samples]
    for sizes in (objects, values):
        *others, largest = sorted(sizes)
        if others and largest > max(_OUTSIZED * median(others), 32):
            return {sizes.index(largest)}
    return set()
