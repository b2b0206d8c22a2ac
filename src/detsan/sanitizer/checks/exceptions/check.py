"""Giving an exception its step and its samples."""

from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import torch

from detsan.crashlogs.exceptions import with_likely_cause
from detsan.findings import Finding
from detsan.sanitizer.attribution.batches import ServedBatch
from detsan.sanitizer.attribution.layout import Layout
from detsan.sanitizer.attribution.result import Attribution
from detsan.sanitizer.attribution.values import owners_of_index
from detsan.sanitizer.checks.exceptions.loading import NOT_THE_DATA, LoadError, blame_odd_images
from detsan.sanitizer.engine.check import Check
from detsan.sanitizer.engine.events import Failure, LoadFailure
from detsan.sanitizer.engine.pending import BadIndex, PendingFinding
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.calls import Call
from detsan.sanitizer.recording.rerun import NotRepeatableError, SoloMode, rerun
from detsan.sanitizer.recording.timeline import LoaderPass
from detsan.sanitizer.runtime.signals import is_from_signal_handler

_OUTSIZED = 2.0  # times the batch's median
_RULED_OUT = (
    "detsan checks the indices, labels, probabilities and regions that the operators of torch and "
    "torchvision get. Unless you ignore those rules, these are the cause only inside compiled code."
)
_CAUGHT = "The script caught this and went on, without that batch."
_FOLLOWS = "It probably follows from the error before it."


class ExceptionCheck(Check):
    """Turns an exception that ends the run, or that a loader raises, into a finding."""

    def init_state(self) -> None:
        self._load_error: LoadError | None = None  # it may yet be caught

    def on_load_error(self, failure: LoadFailure, loader_pass: LoaderPass) -> None:
        self._report_as_caught()
        error = LoadError(self.engine, failure, loader_pass)
        if failure.finding:
            self.engine.submit(error.pending)
        else:
            self._load_error = error
            self.resume_hooks(self.before_batch)

    def before_batch(self, loader_pass: LoaderPass) -> None:
        self.pause_hooks(self.before_batch)
        self._report_as_caught()

    def finish(self) -> None:
        self._report_as_caught()

    def on_failure(self, failure: Failure) -> None:
        error, finding = failure.error, failure.finding
        if error is None or finding is None:
            return
        if failure.is_from_loader and (load_error := self._load_error):
            self._load_error = None
            self.engine.submit(load_error.as_fatal())
            return
        self._report_as_caught()
        stack = stacks.of_traceback(error.__traceback__)
        is_explained = failure.is_secondary or self.engine.stopper.cause is not None
        if not is_explained and finding.rule != "device-error":
            finding = with_likely_cause(finding, str(error), stacks.resolve(stack))
        elif finding.rule == "uncaught-exception" and not failure.is_secondary:
            finding = replace(finding, why=_FOLLOWS, help="Fix that error first.")
        pending = PendingFinding(
            finding,
            stack,
            frame=next(filter(stacks.is_users, failure.frames), None),
            is_secondary=failure.is_secondary,
        )
        if finding.rule == "device-error":
            finder = self.engine.state.finder
            pending = pending.changed(_RULED_OUT)
            pending.attribute = partial(finder.unknown, finder.batches.newest)
        elif not failure.is_secondary:
            pending.bad_index = _bad_index(finding)
            pending.attribute = partial(self._attribute, finding, error)
        self.engine.submit_cause(pending)

    def _report_as_caught(self) -> None:
        error, self._load_error = self._load_error, None
        if error:
            self.engine.submit(error.pending.changed(_CAUGHT, severity="warning"))

    def _attribute(self, finding: Finding, error: BaseException) -> Attribution:
        finder, calls = self.engine.state.finder, self.engine.state.calls
        call, blame = calls.latest, None
        has_raised = call is not None and call.raised == id(error)
        if finding.rule == "out-of-memory":
            blame = finder.by_evidence(call, _outsized, "its size")
        elif finding.rule in NOT_THE_DATA and (finding.certainty == "proven" or not has_raised):
            batch = finder.batch_of(call) if has_raised else finder.batches.newest
            blame = finder.nobody(batch, "this does not depend on the data")
        elif call and has_raised and not self.engine.stopper.cause:
            blame = finder.by_rerunning(call, partial(self._recurs, call, type(error)))
        if finding.rule == "image-range" and not (blame and blame.samples):
            blame = self._by_comparing_images(finder.batch_of(call)) or blame
        if blame is None and (index := _bad_index(finding)):
            owners = partial(_owner_of_index, index)
            blame = finder.in_one_batch(calls.of_step(), owners, "the offending value")
        return blame or finder.unknown(finder.batch_of(call))

    def _by_comparing_images(self, batch: ServedBatch | None) -> Attribution | None:
        """Stacking or padding gives every image of a batch the dtype and channels of an odd one."""
        if batch is None or self.engine.stopper.goes_on:
            return None
        return blame_odd_images(self.engine, batch.loader_pass.dataset, batch.keys)

    def _recurs(self, call: Call, kind: type[BaseException], inputs: Any) -> bool:
        try:
            with self.engine.rerunning():
                rerun(call, inputs, SoloMode())
        except Exception as error:
            if isinstance(error, NotRepeatableError) or is_from_signal_handler(error):
                raise
            return type(error) is kind
        return False


def _bad_index(finding: Finding) -> BadIndex | None:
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
    objects = [max((len(t) for t in own if t.dim() == 2), default=0) for own in samples]
    values = [sum(tensor.numel() for tensor in own) for own in samples]
    for sizes in (objects, values):
        *others, largest = sorted(sizes)
        if others and largest > max(_OUTSIZED * median(others), 32):
            return {sizes.index(largest)}
    return set()
