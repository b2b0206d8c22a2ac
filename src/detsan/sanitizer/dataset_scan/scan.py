"""Checking every sample of a Dataset, several times with different random seeds."""

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from detsan.datasets.check.page.content import MAX_CARDS, Card, Content, take_turns
from detsan.detection.targets import BoxFormat
from detsan.detection.targets.contract import Contract
from detsan.errors import DetsanError
from detsan.findings import Finding, Sample
from detsan.sanitizer.attribution.naming import SampleNames
from detsan.sanitizer.dataset_scan import factories
from detsan.sanitizer.dataset_scan.contract import choose_contract
from detsan.sanitizer.dataset_scan.parsing import ParsedSample
from detsan.sanitizer.dataset_scan.samples import (
    Draw,
    ScanResult,
    attempt,
    check_draws,
    seed_everything,
)
from detsan.sanitizer.recording.snapshot import random_state_kept
from detsan.sanitizer.runtime.patches import Patches

_MAX_STREAM_SAMPLES = 10_000  # an IterableDataset may never end
_BATCH_SIZE = 16  # samples that are checked as one batch
_MAX_PICTURES = 4 * MAX_CARDS  # which of them the page shows is known only at the end
_MIN_DRAWS_FOR_WORKERS = 1_000
_MAX_WORKERS = 8
_SYMPTOMS_OF_A_FORMAT = ("box-degenerate", "box-outside-image", "mask-box-mismatch")


@dataclass(frozen=True)
class ScanOptions:
    model: Any  # or a reference to one, as `factories.load` takes
    num_classes: int | None
    box_format: BoxFormat | None
    draws: int
    pictures: bool


class DatasetScan:
    def __init__(self, dataset: Any, request: ScanOptions) -> None:
        if request.draws < 1:
            raise DetsanError(f"draws must be 1 or more, not {request.draws}")
        if isinstance(request.model, str):
            request = replace(request, model=factories.load(request.model))
        if isinstance(dataset, str):
            dataset = factories.load(dataset)
        self._is_stream = isinstance(dataset, IterableDataset)
        is_indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
        if not (self._is_stream or is_indexed):
            hint = "; give its .dataset" if isinstance(dataset, DataLoader) else ""
            raise DetsanError(f"a {type(dataset).__name__} is not a Dataset{hint}")
        self._dataset, self._request, self._names = dataset, request, SampleNames()
        self._name = type(dataset).__name__
        self._result = ScanResult()

    def run(self, progress: Callable[[int, int], None]) -> list[Finding]:
        """Return one finding per rule and sample, even if several draws show it."""
        with Patches() as patches, random_state_kept():
            self._names.watch_image_readers(patches)
            self._contract = self._choose_contract()
            size = _MAX_STREAM_SAMPLES if self._is_stream else len(self._dataset)
            total = self._request.draws * size
            for done, part in enumerate(self._results(), 1):
                self._gather(part)
                progress(min(done * _BATCH_SIZE, total), total)
        return self._findings()

    def summary(self) -> dict[str, Any]:
        request, result, not_seen = self._request, self._result, []
        if request.model is None and request.num_classes is None:
            not_seen.append("labels that are too high (pass a model or the number of classes)")
        if self._is_stream and result.images == _MAX_STREAM_SAMPLES:
            not_seen.append("the rest of the stream")
        counts = {"images": result.images, "objects": result.objects, "draws": request.draws}
        return {**counts, "not_seen": not_seen}

    def content(self, findings: list[Finding]) -> Content:
        by_rule: dict[str, list[Sample]] = defaultdict(list)
        by_sample: dict[Sample, list[Finding]] = defaultdict(list)
        for finding in findings:
            by_rule[finding.rule].append(finding.samples[0])
            by_sample[finding.samples[0]].append(finding)
        faulty, result = take_turns(by_rule.values()), self._result
        cards = [Card(str(s), by_sample[s], result.pictures.get(s)) for s in faulty[:MAX_CARDS]]
        counts = {f"label {label}": {"all": n} for label, n in result.labels.items()}
        sides_px = np.concatenate([np.zeros(0), *result.sides_px])
        return Content(self._name, cards, len(faulty) - len(cards), counts, sides_px)

    def __getitem__(self, part: tuple[int, int]) -> ScanResult:
        """Load and check one batch. A DataLoader's worker calls this."""
        draw, start = part
        return self._check(self._load_batch(draw, start), draw)

    def _choose_contract(self) -> Contract:
        first = next(self._stream_batches(0), []) if self._is_stream else self._load_batch(0, 0)
        if not first:
            raise DetsanError(f"{self._name} has no samples")
        loaded = [parsed for _, _, parsed in first if isinstance(parsed, ParsedSample)]
        failures = [parsed for _, _, parsed in first if isinstance(parsed, Finding)]
        if not loaded and failures[0].rule == "target-malformed":
            raise DetsanError(failures[0].message)
        request = self._request
        return choose_contract(loaded, request.model, request.num_classes, request.box_format)

    def _results(self) -> Iterator[ScanResult]:
        draws = range(self._request.draws)
        if self._is_stream:
            return (
                self._check(part, draw) for draw in draws for part in self._stream_batches(draw)
            )
        parts = [
            (draw, start) for draw in draws for start in range(0, len(self._dataset), _BATCH_SIZE)
        ]
        if len(parts) * _BATCH_SIZE < _MIN_DRAWS_FOR_WORKERS or sys.platform != "linux":
            return map(self.__getitem__, parts)
        # With forked workers, the Dataset does not have to be picklable.
        workers = min(os.cpu_count() or 1, _MAX_WORKERS)
        loader: Any = partial(DataLoader, batch_size=None, multiprocessing_context="fork")
        results: Iterator[ScanResult] = iter(loader(self, sampler=parts, num_workers=workers))
        return results

    def _load_batch(self, draw: int, start: int) -> list[Draw]:
        size, draws = len(self._dataset), []
        for index in range(start, min(start + _BATCH_SIZE, size)):
            seed_everything(seed := draw * size + index)
            parsed = attempt(partial(self._dataset.__getitem__, index))
            draws.append((self._names.name(self._dataset, index), seed, parsed))
        return draws

    def _stream_batches(self, draw: int) -> Iterator[list[Draw]]:
        seed_everything(draw)
        load = partial(next, iter(self._dataset))
        # An iterator, not a generator, so that the stream's StopIteration simply ends it.
        draws = map(lambda n: (Sample(self._name, n), draw, attempt(load)), count())  # noqa: C417
        limited = islice(draws, _MAX_STREAM_SAMPLES)
        return iter(lambda: list(islice(limited, _BATCH_SIZE)), [])

    def _check(self, draws: list[Draw], draw: int) -> ScanResult:
        wants_pictures = self._request.pictures and len(self._result.pictures) < _MAX_PICTURES
        return check_draws(draws, self._contract, count=draw == 0, pictures=wants_pictures)

    def _gather(self, part: ScanResult) -> None:
        whole = self._result
        whole.findings += part.findings
        if len(whole.pictures) < _MAX_PICTURES:
            whole.pictures = part.pictures | whole.pictures
        whole.labels += part.labels
        whole.sides_px += part.sides_px
        whole.images += part.images
        whole.objects += part.objects

    def _findings(self) -> list[Finding]:
        repeats: dict[tuple[Any, ...], list[Finding]] = defaultdict(list)
        for finding in self._result.findings:
            repeats[finding.rule, finding.severity, finding.samples[0]].append(finding)
        misformatted = sum(rule == "box-format" for rule, _, _ in repeats)
        findings, draws = [], self._request.draws
        for (rule, _, _), group in repeats.items():
            if rule in _SYMPTOMS_OF_A_FORMAT and 2 * misformatted > self._result.images:
                continue
            note = (
                f"Seen in {len(group)} of {draws} draws, so it depends on a random transform. "
                f"Seed torch, NumPy and random with {group[0].evidence['seed']} to repeat it."
            )
            findings.append(replace(group[0], notes=(note,) if len(group) < draws else ()))
        return findings
