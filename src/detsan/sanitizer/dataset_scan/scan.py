"""Checking every sample of a Dataset, several times with different random seeds."""

import importlib
import inspect
import os
import re
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from detsan.datasets.check.page import MAX_CARDS, Content
from detsan.detection.boxes import BoxFormat
from detsan.errors import DetsanError
from detsan.findings import Finding, Location, Sample
from detsan.pages.html import Card, take_turns
from detsan.sanitizer.attribution.naming import SampleNames
from detsan.sanitizer.dataset_scan.samples import (
    Draw,
    ParsedSample,
    ScanResult,
    attempt,
    check_draws,
    choose_contracts,
    seed_everything,
)
from detsan.sanitizer.recording.snapshot import random_state_kept
from detsan.sanitizer.runtime.ownership import choose_location
from detsan.sanitizer.runtime.patches import Patches

_MAX_STREAM_SAMPLES = 10_000  # an IterableDataset may never end
_BATCH_SIZE = 16  # samples that are checked as one batch
_MAX_SAMPLES_TO_INFER = 256
_MAX_PICTURES = 4 * MAX_CARDS  # which of them the page shows is known only at the end
_MIN_DRAWS_FOR_WORKERS = 1_000
_MAX_WORKERS = 8
_SYMPTOMS_OF_A_FORMAT = ("box-degenerate", "box-outside-image", "mask-box-mismatch")


@dataclass(frozen=True)
class ScanOptions:
    model: Any  # or a reference to one, as "module:name"
    num_classes: int | None
    box_format: BoxFormat | None
    draws: int
    pictures: bool


class DatasetScan:
    """Loads and checks every sample of a Dataset, once per draw."""

    def __init__(self, dataset: Any, request: ScanOptions) -> None:
        if request.draws < 1:
            raise DetsanError(f"draws must be 1 or more, not {request.draws}")
        if isinstance(request.model, str):
            request = replace(request, model=_load_reference(request.model))
        if isinstance(dataset, str):
            dataset = _load_reference(dataset)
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
        request = self._request
        with Patches() as patches, random_state_kept():
            self._names.watch_image_readers(patches)
            self._contracts, self._assumed = choose_contracts(
                self._first_batches(), request.model, request.num_classes, request.box_format
            )
            size = _MAX_STREAM_SAMPLES if self._is_stream else len(self._dataset)
            total = request.draws * size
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
        return {**counts, "assumed": [self._assumed] if self._assumed else [], "not_seen": not_seen}

    def content(
        self, findings: list[Finding], max_cards: int = MAX_CARDS, with_samples: bool = False
    ) -> Content:
        """Return the page's content. Only samples with findings are drawn."""
        by_rule: dict[str, list[Sample]] = defaultdict(list)
        by_sample: dict[Sample, list[Finding]] = defaultdict(list)
        for finding in findings:
            by_rule[finding.rule].append(finding.samples[0])
            by_sample[finding.samples[0]].append(finding)
        faulty, result = take_turns(by_rule.values()), self._result
        cards = [
            Card(str(s), [result.pictures.get(s)], findings=by_sample[s])
            for s in faulty[:max_cards]
        ]
        counts = {f"label {label}": {"all": n} for label, n in result.labels.items()}
        sides_px = np.concatenate([np.zeros(0), *result.sides_px])
        return Content(self._name, cards, len(faulty) - len(cards), counts, sides_px)

    def __getitem__(self, part: tuple[int, int]) -> ScanResult:
        """Load and check one batch. A DataLoader's worker calls this."""
        draw, start = part
        return self._check(self._load_batch(draw, start), draw)

    def _first_batches(self) -> Iterator[list[ParsedSample]]:
        """Yield the samples that load, batch by batch. A stream may not restart, so gives one."""
        first = next(self._stream_batches(0), []) if self._is_stream else self._load_batch(0, 0)
        if not first:
            raise DetsanError(f"{self._name} has no samples")
        failures = [parsed for _, _, parsed in first if isinstance(parsed, Finding)]
        if len(failures) == len(first) and failures[0].rule == "target-malformed":
            raise DetsanError(failures[0].message)
        size = 0 if self._is_stream else min(len(self._dataset), _MAX_SAMPLES_TO_INFER)
        more = (self._load_batch(0, start) for start in range(_BATCH_SIZE, size, _BATCH_SIZE))
        for draws in chain([first], more):
            yield [parsed for _, _, parsed in draws if isinstance(parsed, ParsedSample)]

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
        return check_draws(draws, self._contracts, count=draw == 0, pictures=wants_pictures)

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


def _load_reference(reference: str) -> Any:
    """Import what `module:name` points to. Call it if it is a function or a class."""
    module_name, _, name = reference.rpartition(":")
    folder = os.getcwd()
    if module_name.endswith(".py"):
        folder, module_name = str(Path(module_name).parent.resolve()), Path(module_name).stem
    if folder not in sys.path:
        sys.path.insert(0, folder)
    try:
        found = reduce(getattr, name.split("."), importlib.import_module(module_name))
        return found() if inspect.isroutine(found) or inspect.isclass(found) else found
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)[1:]
        place, _ = choose_location([Location(frame.filename, frame.lineno) for frame in frames])
        where = f" ({place.nearby()})" if place else ""
        cause = re.sub(r"\s+", " ", f"{type(error).__name__}: {error}")
        raise DetsanError(f"cannot load {reference}: {cause}{where}") from error
