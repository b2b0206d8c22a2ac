"""Starting the trace of a dataset's first batches, and saving them as the model gets them."""

import inspect
import signal
import sys
import zlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path, PurePath
from typing import Any

from torch import Tensor

from detsan.detection.adapters import DetectionBatch
from detsan.findings import Location, Sample
from detsan.findings.proofs import DATA, Proof
from detsan.sanitizer import internals
from detsan.sanitizer.attribution.naming import layers_of
from detsan.sanitizer.engine.check import Check, sampled
from detsan.sanitizer.engine.events import Fetch, Forward, Served
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.on_disk import RecordWriter
from detsan.sanitizer.recording.trees import rebuild
from detsan.sanitizer.runtime.imports import own_imports
from detsan.sanitizer.runtime.opened_files import ImageOpens
from detsan.sanitizer.runtime.signals import suppress_own
from detsan.sanitizer.trace import LOCK, SUFFIX, isolation, records

_SAMPLES = 24  # of each dataset
_MAX_PER_BATCH = 8
_MAX_BATCHES = 6
_MAX_DATASETS = 4
_MAX_TRIES = 3  # fetches of a dataset that shows no image file


class TraceCheck(Check):
    """Forks a tracer just before a batch is loaded. The launcher judges what they both save."""

    covers = "whether the targets lie on their objects"

    def init_state(self) -> None:
        self._tries: dict[int, int] = {}  # how many are left, by the dataset's id
        self._earlier: dict[int, tuple[Any, int]] = {}  # a key, and the count of opened images
        self._open: tuple[RecordWriter, records.BatchViews] | None = None

    def on_fetch(self, fetch: Fetch) -> None:
        journal, dataset = self.engine.journal, fetch.dataset
        tries = self._tries.get(id(dataset), _MAX_TRIES * (len(self._tries) < 64))
        if not tries:
            return
        if journal is None or not self.engine.settings.traces:
            self.pause_hooks()
            return
        loads_batches = not fetch.collate and isinstance(fetch.keys, list)
        keys = _keys_of(fetch.keys if fetch.collate or loads_batches else [fetch.keys])
        if not keys or self.engine.state.timeline.rank():
            self._tries[id(dataset)] = 0
        elif not self._shows_files(dataset, keys[0]):
            self._tries[id(dataset)] = tries - 1
        elif reason := _why_not_fork():
            self._tries[id(dataset)] = 0
            self.engine.reporter.prove(Proof(DATA, "not made", reason))
        elif self._claim_batch(_tag_of(dataset), len(keys)):
            self._start_tracer(dataset, keys, fetch.keys if loads_batches else None)
        else:
            self._tries[id(dataset)] = 0

    @sampled
    def on_batch(self, served: Served) -> None:
        self._open, keys = None, _keys_of(served.record.keys)
        if not (self.engine.journal and keys):
            return
        folder = self._folder_of(served.loader_pass.dataset, keys)
        if folder.exists() and not (folder / records.SERVED).exists():
            views = records.BatchViews(_views(served.images, served.batch))
            self._open = RecordWriter(folder / records.SERVED), views
            self._open[0].save(views)

    @sampled
    def on_forward(self, forward: Forward) -> None:
        if self._open and forward.phase != "teacher" and len(forward.images):
            (writer, views), self._open = self._open, None
            views.given = _views(forward.images, forward.batch)
            views.call = stacks.place_of(forward.call.stack)
            views.is_training = forward.phase == "train"
            writer.save(views)

    def finish(self) -> None:
        self.init_state()  # a notebook's next cell is traced anew

    def _shows_files(self, dataset: Any, key: Any) -> bool:
        """Whether the dataset lists an image file for this sample, or has just opened one."""
        now = key, ImageOpens.count
        (earlier, opens), self._earlier[id(dataset)] = self._earlier.get(id(dataset), now), now
        files = (self.engine.states.names.name(dataset, each).file for each in (key, earlier))
        return opens < ImageOpens.count or any(files)

    def _claim_batch(self, tag: str, size: int) -> bool:
        """Take one of a dataset's turns. Its workers share them, in all epochs."""
        assert self.engine.journal is not None
        folder = self.engine.journal.folder
        if folder.claim(f"trace {tag}") and not any(
            folder.claim(f"traced dataset {n}") for n in range(_MAX_DATASETS)
        ):
            folder.claim(f"untraced {tag}")
        if folder.is_claimed(f"untraced {tag}"):
            return False
        turns = min(-(-_SAMPLES // min(size, _MAX_PER_BATCH)), _MAX_BATCHES)
        return any(folder.claim(f"trace {tag} {n}") for n in range(turns))

    def _folder_of(self, dataset: Any, keys: Sequence[int]) -> Path:
        assert self.engine.journal is not None
        batch = zlib.crc32(repr(sorted(keys)).encode())
        return self.engine.journal.folder.live / f"{_tag_of(dataset)}-{batch:x}{SUFFIX}"

    def _start_tracer(self, dataset: Any, keys: Sequence[int], as_list: list[Any] | None) -> None:
        """`as_list` is the key of a dataset that loads whole batches itself."""
        import fcntl

        names, folder = self.engine.states.names, self._folder_of(dataset, keys)
        samples = [
            (_alone_in(as_list, key) if as_list else key, names.name(dataset, key))
            for key in keys[:_MAX_PER_BATCH]
        ]
        with suppress_own(OSError):  # this batch came in an earlier epoch too, or memory is short
            folder.mkdir()
            with open(folder / LOCK, "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                isolation.run_detached(
                    partial(self._trace, dataset, samples, folder, lock.fileno())
                )

    def _trace(
        self, dataset: Any, samples: list[tuple[Any, Sample]], folder: Path, lock: int
    ) -> None:
        """Trace a batch. This runs in the detached child, which ends afterwards."""
        batch = records.LoadedBatch(folder.name.partition("-")[0])
        try:
            isolation.contain(folder, keep_open=lock)
            self.engine.close()
            with own_imports():
                from detsan.sanitizer.trace.reloading import BatchTracer

            batch.location = _place_of_loading(dataset, samples[0][0])
            batch = BatchTracer(dataset, batch).trace(samples)
        except isolation.NotTracedError as reason:
            batch.reason = str(reason)
        except Exception as error:
            batch.reason = f"the trace failed with {type(error).__name__}"
        RecordWriter(folder / records.LOADED).save(batch)


def _keys_of(keys: Any) -> list[Any]:
    """Return a batch's keys, or nothing if they are those of a stream."""
    is_known = isinstance(keys, list | tuple) and not any(key is None for key in keys)
    return list(keys) if is_known else []


def _alone_in(keys: list[Any], key: Any) -> list[Any]:
    """Return a list of the same class and attributes, with one key."""
    alone: list[Any] = rebuild(keys, {0: key})
    return alone


def _tag_of(dataset: Any) -> str:
    """Return a name for the dataset that is the same in its workers, even in spawned ones."""
    facts: list[Any] = []
    with suppress_own(Exception):
        for layer, index in layers_of(dataset, 0):
            values = getattr(layer, "__dict__", {}).values()
            facts += [type(layer).__name__, len(layer), index]
            facts += [value for value in values if isinstance(value, str | PurePath)]
    return f"{zlib.crc32(ascii(facts).encode()):x}"


def _why_not_fork() -> str | None:
    if sys.platform != "linux":
        return "only Linux can keep a second load from writing files"
    handler = signal.getsignal(signal.SIGCHLD)
    if callable(handler) and not getattr(handler, "__module__", "").startswith("torch."):
        return "the script handles SIGCHLD, and would notice a child process"
    return None


def _place_of_loading(dataset: Any, key: Any) -> Location | None:
    *_, (innermost, _) = layers_of(dataset, key) if isinstance(key, int) else [(dataset, key)]
    code = getattr(inspect.unwrap(type(innermost).__getitem__), "__code__", None)
    return code and Location.in_code(code)


def _views(images: Sequence[Any], found: DetectionBatch | None) -> list[records.View]:
    """Copy a batch's first images with their boxes. This waits for the device."""
    if not all(internals.has_values(image) for image in images if isinstance(image, Tensor)):
        return []
    batch = found.on_host() if found else None
    has_boxes = batch is not None and len(batch.targets) == len(images) and not batch.is_rotated
    boxes = batch.boxes() if batch and has_boxes else [None] * len(images)
    pixels = map(records.pixels_of, images[:_MAX_PER_BATCH])
    return [records.view_of(p, b) for p, b in zip(pixels, boxes, strict=False) if p is not None]
