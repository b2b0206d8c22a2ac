"""Giving an exception its step and its samples."""

from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import torch

from detsan.findings import Finding
from detsan.logs.exceptions import finding_for_exception
from detsan.sanitizer.attribution.layout import Layout
from detsan.sanitizer.attribution.result import Attribution
from detsan.sanitizer.attribution.values import owners_of_index
from detsan.sanitizer.engine.check import Check
from detsan.sanitizer.engine.events import Failure, LoadFailure
from detsan.sanitizer.engine.pending import BadIndex, PendingFinding
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.calls import Call
from detsan.sanitizer.recording.rerun import NotRepeatableError, SoloMode, rerun
from detsan.sanitizer.recording.timeline import LoaderPass

_OUTSIZED = 2.0  # times the batch's median
_RULED_OUT = (
    "detsan checks the indices, labels, probabilities and regions that the operators of torch and "
    "torchvision get. Unless you ignore those rules, these are the cause only inside compiled code."
)
_CAUGHT = "The script caught this and went on, without that batch."


class ExceptionCheck(Check):
    def start(self) -> None:
        self._load_error: PendingFinding | None = None  # it may yet be caught

    def on_load_error(self, failure: LoadFailure, loader_pass: LoaderPass) -> None:
        self._report_as_caught()
        finding = failure.finding or finding_for_exception(failure.kinds, failure.message, True)
        finding = replace(finding, stack=(*stacks.resolve(stacks.capture()), *failure.stack))
        samples = tuple(filter(None, [failure.sample]))
        evidence = {"batch": [vars(sample) for sample in failure.batch]}
        pending = PendingFinding(
            finding,
            attribute=partial(Attribution, samples, evidence=evidence),
            step_info=self.engine.state.timeline.step_info(loader_pass, loader_pass.served),
        )
        if failure.finding:
            self.engine.submit(pending)
        else:
            self._load_error = pending

    def before_batch(self, loader_pass: LoaderPass) -> None:
        self._report_as_caught()

    def finish(self) -> None:
        self._report_as_caught()

    def on_fork(self) -> None:
        self._load_error = None

    def on_failure(self, failure: Failure) -> None:
        error, finding = failure.error, failure.finding
        if error is None or finding is None:
            return
        if failure.is_from_loader and (pending := self._load_error):
            self._load_error = None
            self.engine.submit(pending)
            return
        self._report_as_caught()
        pending = PendingFinding(
            finding,
            stacks.of_traceback(error.__traceback__),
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
        pending, self._load_error = self._load_error, None
        if pending:
            self.engine.submit(pending.changed(_CAUGHT, severity="warning"))

    def _attribute(self, finding: Finding, error: BaseException) -> Attribution:
        finder, calls = self.engine.state.finder, self.engine.state.calls
        call, blame = calls.latest, None
        if finding.rule == "out-of-memory":
            blame = finder.by_evidence(call, _outsized, "its size")
        elif finding.rule in ("model-config", "library-bug"):
            blame = finder.nobody(finder.batch_of(call), "this does not depend on the data")
        elif call and call.raised == id(error) and not self.engine.stopper.cause:
            blame = finder.by_rerunning(call, partial(self._recurs, call, type(error)))
        if blame is None and (index := _bad_index(finding)):
            owners = partial(_owner_of_index, index)
            blame = finder.in_one_batch(calls.of_step(), owners, "the offending value")
        return blame or finder.unknown(finder.batch_of(call))

    def _recurs(self, call: Call, kind: type[BaseException], inputs: Any) -> bool:
        try:
            with self.engine.rerunning():
                rerun(call, inputs, SoloMode())
        except NotRepeatableError:
            raise
        except Exception as error:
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
