"""Samples that a collate function leaves out, and batches that the training loop skips."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from detsan.adapters import parse_sample
from detsan.adapters.search import find_any_images
from detsan.findings import Finding
from detsan.runtime.patches import Function
from detsan.sanitizer import internals
from detsan.sanitizer.attribution.batches import ServedBatch
from detsan.sanitizer.checks.data.mailbox import Mailbox
from detsan.sanitizer.engine.check import Check
from detsan.sanitizer.engine.events import Forward
from detsan.sanitizer.engine.pending import PendingFinding
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.timeline import LoaderPass, StepInfo

_BATCHES = 32  # that are counted, of each dataset
_MAX_DATASETS = 16
_MIN_SAMPLES = 8
_MIN_DROPPED = 3
_LARGE_SHARE = 0.25
_NONE, _EMPTY = "for which the dataset returned None", "which have no boxes"
_HELPS = {
    _NONE: "Find out why __getitem__ returns None: log the exception that it catches.",
    _EMPTY: "Keep images without boxes as background, or find out why so many have none.",
}


@dataclass
class _Tally:
    """The first batches of one dataset."""

    stack: stacks.Stack
    step_info: StepInfo | None = None
    batches: int = 0
    drawn: int = 0  # samples, by the sampler
    collated: int = 0  # images
    is_uneven: bool = False  # a batch has shrunk, and not as it would by joining its images
    # These count images from an epoch's first step on, since a resumed run skips to that step.
    offered: int = 0
    used: int = 0
    idle: int = 0  # of the batches that no model call has followed
    latest: int = 0  # of the latest batch, until a model is called

    @property
    def is_open(self) -> bool:
        return self.batches <= _BATCHES


class DroppedSamplesCheck(Check):
    """Fewer images than samples is no proof, since a mosaic or a mixup may be made of several."""

    covers = "dropped samples"

    def start(self) -> None:
        self._tallies: dict[int, _Tally] = {}  # these three go by the dataset's id
        self._fetches: Counter[int] = Counter()
        self._reasons: dict[int, str] = {}
        self._mailbox = Mailbox()
        self._training: _Tally | None = None  # while model calls are counted
        self._is_over = False
        internals.watch_fetches(self.engine.patches, self._fetch)

    def on_fork(self) -> None:
        self._tallies, self._training = {}, None

    def on_batch(self, batch: ServedBatch, data: Any) -> None:
        loader_pass = batch.loader_pass
        tally = self._tallies.get(id(loader_pass.dataset))
        if tally is None:
            tally = self._new_tally(loader_pass)
        if tally is None or not tally.is_open:
            return
        if letter := self._mailbox.take():
            self._reasons[letter[0]] = letter[1]
        tally.batches += 1
        if not tally.is_open:
            self._training = None
            self._judge(id(loader_pass.dataset))
            return
        images, drawn = _count_images(data), len(batch.keys)
        if images or _is_nothing(data):
            tally.drawn, tally.collated = tally.drawn + drawn, tally.collated + images
            tally.is_uneven |= 0 < images < drawn and drawn % images != 0
        self._training = tally if loader_pass.epoch is not None else None
        if self._training:
            tally.step_info = self.engine.state.timeline.step_info()
            tally.offered, tally.idle = tally.offered + images, tally.idle + tally.latest
            tally.latest = images

    def on_forward(self, forward: Forward) -> None:
        if tally := self._training:
            # A model whose images cannot be found is taken to get all that were offered.
            images = _count_images((forward.args, forward.kwargs))
            tally.used, tally.latest = tally.used + (images or tally.offered), 0

    def finish(self) -> None:
        for dataset_id, tally in self._tallies.items():
            if tally.is_open:
                self._judge(dataset_id)

    def _new_tally(self, loader_pass: LoaderPass) -> _Tally | None:
        if len(self._tallies) == _MAX_DATASETS or not (
            self.engine.checks_targets and loader_pass.batched
        ):
            return None
        return self._tallies.setdefault(id(loader_pass.dataset), _Tally(stacks.capture()))

    def _judge(self, dataset_id: int) -> None:
        tally, reason = self._tallies[dataset_id], self._reasons.get(dataset_id)
        lost = tally.drawn - tally.collated
        skipped = min(tally.idle, tally.offered - tally.used - tally.latest)
        if _is_large(lost, tally.drawn) and tally.collated and (reason or tally.is_uneven):
            message = f"the loader's collate_fn left out {lost:,} of {tally.drawn:,} samples"
            message += f", {reason}" if reason else ""
            finding = Finding("samples-dropped", message, help=_HELPS.get(reason or "", ""))
        elif _is_large(skipped, tally.offered) and self._may_judge_loop(tally):
            message = f"the training loop skipped {skipped:,} of {tally.offered:,} images"
            finding = Finding("samples-dropped", message, certainty="likely")
        else:
            return
        if not self._is_over:
            self._is_over = True
            self.engine.submit(PendingFinding(finding, tally.stack, step_info=tally.step_info))

    def _may_judge_loop(self, tally: _Tally) -> bool:
        return internals.world_size() == 1

    def _fetch(self, fetch: Function, fetcher: Any, index: Any) -> Any:
        """Where the samples are loaded: see which of them the collate function gets."""
        dataset_id, collate = id(fetcher.dataset), fetcher.collate_fn
        if self._fetches[dataset_id] >= _BATCHES or not fetcher.auto_collation:
            return fetch(fetcher, index)
        self._fetches[dataset_id] += 1

        def noting_reason(samples: Any) -> Any:
            given = list(samples) if type(samples) is list else []  # it may change its argument
            data = collate(samples)
            with self.engine.shield():
                if reason := _reason(given, data):
                    self._mailbox.post((dataset_id, reason))
            return data

        fetcher.collate_fn = noting_reason
        try:
            return fetch(fetcher, index)
        finally:
            fetcher.collate_fn = collate


def _is_large(dropped: int, total: int) -> bool:
    return total >= _MIN_SAMPLES and dropped >= max(_MIN_DROPPED, _LARGE_SHARE * total)


def _count_images(data: Any) -> int:
    return len(find_any_images(data))


def _is_nothing(data: Any) -> bool:
    """Whether a collate function had no sample left: it gave None, or containers of nothing."""
    if isinstance(data, list | tuple):
        return all(map(_is_nothing, data))
    return data is None or (isinstance(data, dict) and not data)


def _reason(samples: list[Any], data: Any) -> str | None:
    """What sets apart just as many samples as the batch lacks."""
    images = _count_images(data)
    if images >= len(samples) or not (images or _is_nothing(data)):
        return None
    missing = len(samples) - images
    parts = (sample if isinstance(sample, list | tuple) else [sample] for sample in samples)
    if missing == sum(any(part is None for part in own) for own in parts):
        return _NONE
    return _EMPTY if missing == sum(map(_has_no_boxes, samples)) else None


def _has_no_boxes(sample: Any) -> bool:
    batch = parse_sample(sample).on_host()
    boxes = [t.get("boxes") for t in (batch.targets if batch else ()) if isinstance(t, dict)]
    return bool(boxes) and all(own is not None and not len(own) for own in boxes)
