"""An exception from a DataLoader: its cause, and whether its sample is to blame."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from detsan.crashlogs.exceptions import finding_for_exception, with_likely_cause
from detsan.crashlogs.signatures.images import CHANNELS
from detsan.findings import Finding, Sample
from detsan.sanitizer.attribution.reloading import all_fail_with, odd_images
from detsan.sanitizer.attribution.result import Attribution
from detsan.sanitizer.engine.engine import Engine
from detsan.sanitizer.engine.events import LoadFailure
from detsan.sanitizer.engine.pending import PendingFinding
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.timeline import LoaderPass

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
