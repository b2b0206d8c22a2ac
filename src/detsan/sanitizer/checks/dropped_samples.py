"""Samples that a collate function leaves out, and batches that the training loop skips."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from detsan.detection.adapters import DetectionBatch, parse_sample
from detsan.detection.images import find_images
from detsan.files import write_atomically
from detsan.findings import Finding
from detsan.sanitizer.engine.check import Check
from detsan.sanitizer.engine.events import Fetch, Forward, Served
from detsan.sanitizer.engine.pending import PendingFinding
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.mailbox import Mailbox
from detsan.sanitizer.recording.timeline import LoaderPass, StepInfo
from detsan.sanitizer.runtime.signals import suppress_own

_BATCHES = 32  # that are counted, of each dataset
_MAX_DATASETS = 16
_MIN_SAMPLES = 8
_MIN_DROPPED = 3
_LARGE_SHARE = 0.25
_NONE, _EMPTY, _OTHER = ", for which the dataset returned None", ", which have no boxes", ""
_HELPS = {
    _NONE: "Find out why __getitem__ returns None: log the exception that it catches.",
    _EMPTY: "Keep images without boxes as background, or find out why so many have none.",
}


@dataclass
class _Usage:
    """What the training loop does with its batches. All counts are of images.

    They begin at an epoch's first step, since a resumed run skips the batches before that.
    """

    offered: int = 0
    used: int = 0
    unused: list[int] = field(default_factory=list)  # by batch, since the latest model call
    idle: int = 0  # of the batches that no model call has followed
    gaps: set[int] = field(default_factory=set)  # numbers of batches between two calls
    # These are from just after a call, since a loop may fetch several batches and then use them.
    skipped: int = 0
    total: int = 0

    def offer(self, images: int) -> None:
        if not self.unused:
            self.skipped, self.total = min(self.idle, self.offered - self.used), self.offered
        self.offered += images
        self.unused.append(images)

    def use(self, images: int) -> None:
        self.used += images or self.offered  # a model whose images are not found may get them all
        if self.unused:
            self.idle += sum(self.unused[:-1])
            self.gaps.add(len(self.unused))
            self.unused = []

    def finding(self) -> Finding | None:
        """A loop that always takes two batches for one call is mixing them, or sharing them out."""
        if len(self.gaps) < 2 or not _is_large(self.skipped, self.total):
            return None
        message = f"the training loop skipped {self.skipped:,} of {self.total:,} images"
        remedy = "Log each batch that the loop skips, with the reason, and fix the commonest one."
        return Finding("samples-dropped", message, certainty="likely", help=remedy)


@dataclass
class _Tally:
    """The first batches of one dataset."""

    stack: stacks.Stack
    reason_file: Path | None  # written by workers that cannot use the mailbox
    step_info: StepInfo | None = None
    batches: int = 0
    sizes: list[tuple[int, int]] = field(default_factory=list)  # samples drawn, and images served
    reason: str | None = None
    usage: _Usage = field(default_factory=_Usage)

    def finding(self) -> Finding | None:
        drawn, served = (sum(size[n] for size in self.sizes) for n in (0, 1))
        if not (served and _is_large(drawn - served, drawn)):
            return self.usage.finding()
        if self.reason == _EMPTY and served > drawn / 2:
            return None  # many trainers leave out their background images
        if self.reason is not None:
            message = f"collate_fn left out {drawn - served:,} of {drawn:,} samples{self.reason}"
            return Finding("samples-dropped", message, help=_HELPS.get(self.reason, ""))
        full = max(self.sizes)[0]
        counts = {images for samples, images in self.sizes if images and samples == full}
        if len(counts) < 2 or not any(full % count for count in counts):
            return None  # as when it joins every two or four images
        message = f"collate_fn made only {served:,} images of {drawn:,} samples"
        return Finding("samples-dropped", message, "note", "likely")


class DroppedSamplesCheck(Check):
    """Counts the images of a dataset's first batches, as they are drawn, served and used.

    Fewer images than samples is no proof, since a mosaic or a mixup may be made of several.
    """

    covers = "dropped samples"
    runs_under_trainer = False

    def init_state(self) -> None:
        self._tallies: dict[int, _Tally] = {}  # these two go by the dataset's id
        self._fetches: dict[int, int] = {}
        self._usage: _Usage | None = None  # while model calls are counted

    def start(self) -> None:
        self._mailbox = Mailbox()
        self._has_reported = False

    def on_fetch(self, fetch: Fetch) -> None:
        full = len(self._fetches) >= _MAX_DATASETS
        count = self._fetches.get(id(fetch.dataset), _BATCHES if full else 0)
        if count < _BATCHES and fetch.collate:
            self._fetches[id(fetch.dataset)] = count + 1
            fetch.afterwards.append(partial(self._post_reason, fetch.dataset))

    def on_batch(self, served: Served) -> None:
        loader_pass, self._usage = served.loader_pass, None
        tally = self._tallies.get(id(loader_pass.dataset)) or self._new_tally(loader_pass)
        if tally is None or tally.batches > _BATCHES:
            return
        if (letter := self._mailbox.take()) and letter[0] in self._tallies:
            self._tallies[letter[0]].reason = letter[1]
        tally.batches += 1
        images = len(served.images)
        if images or _is_nothing(served.data):
            tally.sizes.append((len(served.record.keys), images))
        if loader_pass.is_training:
            tally.step_info, self._usage = self.engine.state.timeline.step_info(), tally.usage
            tally.usage.offer(images)
        if tally.batches > _BATCHES:
            self._judge(tally)

    def on_forward(self, forward: Forward) -> None:
        if self._usage:
            self._usage.use(len(forward.images))

    def finish(self) -> None:
        for tally in self._tallies.values():
            if tally.batches <= _BATCHES:
                self._judge(tally)

    def _new_tally(self, loader_pass: LoaderPass) -> _Tally | None:
        if not loader_pass.batched or len(self._tallies) == _MAX_DATASETS:
            return None
        file = self._reason_file(loader_pass.dataset) if loader_pass.prefetched else None
        return self._tallies.setdefault(id(loader_pass.dataset), _Tally(stacks.capture(), file))

    def _reason_file(self, dataset: Any) -> Path | None:
        """A spawned worker has a copy of the dataset, so the file goes by the name of its class."""
        journal = self.engine.journal
        return journal.folder.live / f"{type(dataset).__name__}.dropped" if journal else None

    def _post_reason(self, dataset: Any, samples: list[Any], data: Any) -> None:
        if (reason := _reason(samples, data)) is None:
            return
        if self._mailbox.is_connected:
            self._mailbox.post((id(dataset), reason))
        elif file := self._reason_file(dataset):
            with suppress_own(OSError):
                write_atomically(file, reason)

    def _judge(self, tally: _Tally) -> None:
        if tally.reason is None and tally.reason_file:
            with suppress_own(OSError):
                tally.reason = tally.reason_file.read_text("ascii")
        if not self._has_reported and (finding := tally.finding()):
            self._has_reported = True
            self.engine.submit(PendingFinding(finding, tally.stack, step_info=tally.step_info))


def _is_large(dropped: int, total: int) -> bool:
    return total >= _MIN_SAMPLES and dropped >= max(_MIN_DROPPED, _LARGE_SHARE * total)


def _is_nothing(data: Any) -> bool:
    """Whether a collate function had no sample left: it gave None, or containers of nothing."""
    if isinstance(data, list | tuple):
        return all(map(_is_nothing, data))
    return data is None or (isinstance(data, dict) and not data)


def _reason(samples: list[Any], data: Any) -> str | None:
    """Why the batch lacks samples. None if it lacks none, or if they may be mixed into others."""
    images = find_images(data)
    missing = len(samples) - len(images)
    if missing <= 0 or not (len(images) or _is_nothing(data)):
        return None
    parts = (sample if isinstance(sample, list | tuple) else [sample] for sample in samples)
    if missing == sum(any(part is None for part in sample) for sample in parts):
        return _NONE
    parsed = [parse_sample(sample) for sample in samples]
    if missing == sum(map(_has_no_boxes, parsed)):
        return _EMPTY
    given = [image for sample in parsed for image in sample.images]
    are_unmixed = all(any(_is_same(image, each) for each in given) for image in images)
    return _OTHER if len(images) and are_unmixed else None


def _is_same(image: Any, other: Any) -> bool:
    are_on_host = all(isinstance(each, Tensor) and each.is_cpu for each in (image, other))
    return bool(are_on_host and image.dtype == other.dtype and image.equal(other))


def _has_no_boxes(sample: DetectionBatch) -> bool:
    batch = sample.on_host()
    boxes = [t.get("boxes") for t in (batch.targets if batch else ()) if isinstance(t, dict)]
    return bool(boxes) and all(each is not None and not len(each) for each in boxes)
