"""Giving an exception its cause, its step and its samples."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import torch

from detsan.crashlogs.exceptions import finding_for_exception, with_likely_cause
from detsan.crashlogs.signatures.images import CHANNELS
from detsan.findings import Finding, Sample
from detsan.sanitizer.attribution.batches import ServedBatch
from detsan.sanitizer.attribution.datasets import all_fail_with, odd_images
from detsan.sanitizer.attribution.finder import Attribution
from detsan.sanitizer.attribution.layout import Layout
from detsan.sanitizer.attribution.owners import owners_of_index
from detsan.sanitizer.engine.check import Check
from detsan.sanitizer.engine.engine import Engine
from detsan.sanitizer.engine.events import Failure, LoadFailure
from detsan.sanitizer.engine.pending import BadIndex, PendingFinding
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.calls import Call
from detsan.sanitizer.recording.rerun import NotRepeatableError, SoloMode, rerun
from detsan.sanitizer.recording.timeline import LoaderPass
from detsan.sanitizer.runtime.signals import is_from_signal_handler

NOT_THE_DATA = ("model-config", "library-bug", "checkpoint-mismatch", "main-guard-missing")
_PICTURES = (".jpg", ".jpeg", ".png", ".bmp", ".webp")  # those that Pillow surely reads
_GAVE_NONE = ("NoneType", ".empty()")


class LoadError:
    def __init__(self, engine: Engine, failure: LoadFailure, loader_pass: LoaderPass) -> None:
        self._engine, self._failure, self._dataset = engine, failure, loader_pass.dataset
        self._others_have_loaded = loader_pass.served > 0
        self._evidence = {"batch": [vars(sample) for sample in failure.batch]}
        finding = failure.finding or _finding_for(failure)
        blamed = None if finding.rule in NOT_THE_DATA else failure.sample
        self.pending = PendingFinding(
            replace(finding, stack=(*stacks.resolve(stacks.capture()), *failure.stack)),
            attribute=partial(Attribution, (blamed,) if blamed else (), evidence=self._evidence),
            step_info=engine.state.timeline.step_info(loader_pass, loader_pass.served),
        )

    def as_fatal(self) -> PendingFinding:
        """The finding for a run that this exception ends, so that samples may be loaded again."""
        failure, pending = self._failure, self.pending
        if "exited unexpectedly" in failure.message:  # the worker may have reported why
            return replace(pending, is_secondary=pending.finding.rule == "uncaught-exception")
        if failure.sample is None:
            return self._with_odd_images() if "equal size" in failure.message else pending
        if self._others_have_loaded or pending.finding.rule == "out-of-memory":
            return pending
        with self._engine.rerunning():
            if not all_fail_with(self._dataset, failure.kinds[0]):
                return pending
        note = "No sample is at fault: every other sample that detsan tried fails too."
        return replace(pending, attribute=partial(Attribution, (), (note,), self._evidence))

    def _with_odd_images(self) -> PendingFinding:
        blame = blame_odd_images(self._engine, self._dataset, self._failure.keys)
        if blame is None:
            return self.pending
        pending = self.pending.changed(rule=CHANNELS.rule, why=CHANNELS.why, help=CHANNELS.help)
        return replace(pending, attribute=lambda: blame)


def blame_odd_images(engine: Engine, dataset: Any, keys: Sequence[Any]) -> Attribution | None:
    """The batch's images that differ from the dataset's others in dtype or channels, if any."""
    with engine.rerunning():
        odd = odd_images(dataset, keys)
    if not odd:
        return None
    samples = tuple(engine.states.names.name(dataset, keys[place], place) for place in odd)
    note = f"{next(iter(odd.values())).capitalize()}."
    return Attribution(samples, (note,), {"blamed_by": "loading each sample again"})


def _finding_for(failure: LoadFailure) -> Finding:
    finding = finding_for_exception(failure.kinds, failure.message, while_loading=True)
    finding = with_likely_cause(finding, failure.message, failure.stack)
    if failure.sample and any(words in failure.message for words in _GAVE_NONE):
        return _by_its_file(finding, failure.sample)
    return finding


def _by_its_file(finding: Finding, sample: Sample) -> Finding:
    """A reader gives None for a missing file and for a corrupt one. The file tells which."""
    if sample.file is None or not sample.file.lower().endswith(_PICTURES):
        return finding
    named = partial(Finding, notes=finding.notes or (finding.message,), evidence=finding.evidence)
    if os.path.exists(sample.file):
        if _is_readable(sample.file):
            return finding
        return named(
            "image-unreadable", f"the reader gave None for {sample.file}, which is corrupt"
        )
    # A bare name may be relative to a folder that only the dataset knows.
    if not (finding.rule.startswith("image-") or os.path.isabs(sample.file)):
        return finding
    message = f"the reader gave None for {sample.file}, which was not found"
    return named("image-missing", message, certainty="likely")


def _is_readable(file: str) -> bool:
    from PIL import Image  # the script may not have imported it

    try:
        with Image.open(file) as image:
            image.load()
    except Exception:
        return False
    return True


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
    objects = [max((len(t) for t in sample if t.dim() == 2), default=0) for sample in samples]
    values = [sum(tensor.numel() for tensor in sample) for sample in samples]
    for sizes in (objects, values):
        *others, largest = sorted(sizes)
        if others and largest > max(_OUTSIZED * median(others), 32):
            return {sizes.index(largest)}
    return set()
