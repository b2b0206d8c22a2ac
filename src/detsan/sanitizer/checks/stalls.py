"""A thread that notices when batches stop coming, and says where the run is stuck.

It reads the counters that the engine keeps anyway, so a step pays nothing. A DataLoader worker
has such a thread too, which leaves its position in a file while one sample takes long.
"""

import _thread
import json
import os
import re
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from multiprocessing import parent_process
from pathlib import Path
from statistics import median
from types import FrameType
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from detsan.files import write_atomically
from detsan.findings import Finding, Location, Sample
from detsan.findings.terminal import Terminal
from detsan.sanitizer import internals
from detsan.sanitizer.attribution.finder import Attribution
from detsan.sanitizer.attribution.naming import SampleNames, fetch_among
from detsan.sanitizer.engine.check import Check
from detsan.sanitizer.engine.pending import PendingFinding
from detsan.sanitizer.recording import stacks, user_names
from detsan.sanitizer.recording.timeline import id_of_loader
from detsan.sanitizer.runtime.ownership import choose_location
from detsan.sanitizer.runtime.patches import Function

_LOADER = re.compile(r"utils[/\\]data[/\\](?:dataloader|_utils[/\\]fetch)\.py$")
_DEBUGGER = re.compile(r"[/\\](?:bdb|pdb|pydevd\w*|code)\.py$|[/\\](?:debugpy|IPython|pudb)[/\\]")
_SLOW_PACKAGE = re.compile(r"[/\\](?:_dynamo|_inductor|triton|onnx|pycocotools|faster_coco_eval)")


@dataclass(frozen=True)
class _Position:
    """Where a process is, as another of its threads sees it."""

    stack: tuple[Location, ...]
    sample: Sample | None  # whose `__getitem__` is running
    sample_s: float  # for how long that has been the same sample

    @property
    def is_in_loader(self) -> bool:
        return any(_LOADER.search(frame.file) for frame in self.stack)

    @property
    def is_paused(self) -> bool:
        return any(_DEBUGGER.search(frame.file) for frame in self.stack)

    @property
    def is_slow_by_nature(self) -> bool:
        """Whether a library is compiling or scoring between two batches."""
        return not self.is_in_loader and any(_SLOW_PACKAGE.search(f.file) for f in self.stack)

    @property
    def may_be_slow(self) -> bool:
        """Whether the script seems to be saving or scoring between two batches."""
        names = (frame.function or "" for frame in self.stack)
        return not self.is_in_loader and any(map(user_names.suggests_slow_work, names))

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "_Position":
        record = json.loads(text)
        stack = tuple(Location(**frame) for frame in record["stack"])
        return cls(stack, record["sample"] and Sample(**record["sample"]), record["sample_s"])


class _Observer:
    """Looks at the thread that loads a sample, or else at the main one. It keeps no frame."""

    def __init__(self, names: SampleNames) -> None:
        self._names = names
        self._fetch: tuple[int, str] | None = None
        self.fetch_s = 0.0  # for how long one sample, or one stream's batch, has been loading

    def advance(self, seconds: float) -> None:
        frames, fetch = _frames(), None
        if found := fetch_among(frames):
            fetch = id(found[0]), str(found[1])
        elif any(frame.f_code.co_name == "fetch" for frame in frames):
            fetch = 0, ""
        self.fetch_s = self.fetch_s + seconds if fetch and fetch == self._fetch else 0.0
        self._fetch = fetch

    def position(self) -> _Position:
        frames = _frames()
        stack = stacks.resolve(stacks.of_frame(next(iter(frames), None)))
        sample = self._names.being_loaded(frames)
        return _Position(stack, sample, self.fetch_s if sample else 0.0)


def _frames() -> list[FrameType]:
    threads = {ident: list(_outward(frame)) for ident, frame in sys._current_frames().items()}
    main = threads.pop(threading.main_thread().ident or 0, [])
    threads.pop(threading.get_ident(), None)
    return next(filter(fetch_among, [main, *threads.values()]), main)


def _outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


_POLL_S = 1.0
# These are counted in polls, so that the time for which a process is suspended does not count.
_LOOK_AFTER = 3
_STALLED_AFTER = 30
_FIRST_BATCH_AFTER = 120  # workers have to start, and a dataset may fill a cache
_RECENT = 10  # workers may take this long to shut down after Ctrl-C
_TIMES_USUAL = 20
_TIMES_FOR_SLOW_WORK = 20
_IN_ONE_SAMPLE = (
    "Look in __getitem__ for a loop that cannot end for this sample, or a read that blocks. "
    "A retry needs a limit, or another index."
)


class _Stall(NamedTuple):
    position: _Position
    first: int  # the first and the latest of the idle polls at which it was seen
    last: int
    begins_pass: bool

    @property
    def polls(self) -> int:
        return self.last - self.first + _LOOK_AFTER


class StallCheck(Check):
    """Reports a run that waits much longer than usual for a batch."""

    covers = "whether the run stalls"

    def start(self) -> None:
        if (journal := self.engine.journal) and journal.has_launcher:  # a notebook may be idle
            self._folder = journal.folder.live / "workers"
            self.engine.patches.wrap(DataLoader, "__iter__", self._noting_passes)
            internals.on_worker_start(self.engine.patches, partial(self._begin, self._poll_worker))

    def init_state(self) -> None:
        self._observer = _Observer(self.engine.states.names)
        self._is_running = self._is_reported = False
        self._iterators: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self._loaders: weakref.WeakSet[object] = weakref.WeakSet()
        # The number of batches when the latest pass began, and when a loader began its first.
        self._pass_at = self._new_loader_at = 0
        self._longest_start = 0  # of a pass
        self._progress: tuple[int, ...] = ()
        self._gaps: deque[int] = deque(maxlen=32)
        self._idle = 0
        self._stall: _Stall | None = None
        self._published: Path | None = None

    def on_interrupt(self) -> None:
        stall, self._stall = self._stall, None
        if stall and self._idle - stall.last <= _RECENT and stall.polls > 2 * self._usual_gap():
            position = stall.position
            if not self._is_reported:
                self._report(stall, is_certain=False)
            place = choose_location(position.stack)[0]
            loading = f", loading {position.sample}" if position.sample else ""
            Terminal(sys.stderr).status(
                f"interrupted after {stall.last * _POLL_S:.0f} s without a batch, "
                f"at {place.nearby() if place else 'no line of the script'}{loading}"
            )

    def finish(self) -> None:
        self._is_running = False

    def _noting_passes(self, original: Function) -> Function:
        def iterate(loader: Any, *args: Any, **kwargs: Any) -> Any:
            iterator = original(loader, *args, **kwargs)
            with self.engine.shield(), suppress(TypeError):
                self._iterators[iterator] = id_of_loader(loader)
                self._pass_at = self.engine.states.totals.batches
                if loader not in self._loaders:
                    self._loaders.add(loader)
                    self._new_loader_at = self._pass_at
                self._begin(self._poll_main)
            return iterator

        return iterate

    def _begin(self, poll: Callable[[], None]) -> None:
        if not self._is_running:
            self._is_running = True
            # Not a threading.Thread: a script may count its threads, or join them all.
            with suppress(RuntimeError):
                _thread.start_new_thread(self._watch, (poll,))

    def _watch(self, poll: Callable[[], None]) -> None:
        while True:
            # Unlike sleep, this shows the thread as waiting, so unused kernels can be removed.
            threading.Event().wait(_POLL_S)
            if not self._is_running or self.engine.is_closed:
                return
            with self.engine.shield():
                poll()

    def _poll_worker(self) -> None:
        self._observer.advance(_POLL_S)
        with suppress(OSError):
            if self._observer.fetch_s >= (_LOOK_AFTER - 1) * _POLL_S:
                parent = getattr(parent_process(), "pid", 0)  # getppid may give a fork server
                self._published = self._folder / f"{_name_of(parent)}-{os.getpid()}.json"
                write_atomically(self._published, self._observer.position().to_json())
            elif self._published:
                self._published.unlink()
                self._published = None

    def _poll_main(self) -> None:
        progress = tuple(vars(self.engine.states.totals).values())
        if progress != self._progress:
            self._gaps.append(self._idle)
            if self._stall and self._stall.begins_pass:
                self._longest_start = max(self._longest_start, self._stall.polls)
            self._progress, self._idle, self._stall, self._is_reported = progress, 0, None, False
            self._observer.fetch_s = 0.0
            return
        self._idle += 1
        if self._idle >= _LOOK_AFTER and (position := self._stalled_at()):
            self._on_stall(position)

    def _on_stall(self, position: _Position) -> None:
        # Time spent on something else, such as saving, does not count against the next load.
        first, earlier = self._idle, self._stall
        if earlier and earlier.last == first - 1:
            is_same = earlier.position.is_in_loader == position.is_in_loader
            first = earlier.first if is_same else first
        batches = self.engine.states.totals.batches
        begins_pass = position.is_in_loader and batches == self._pass_at
        stall = self._stall = _Stall(position, first, self._idle, begins_pass)
        patience, is_first = max(_STALLED_AFTER, _TIMES_USUAL * self._usual_gap()), False
        if position.may_be_slow:
            patience *= _TIMES_FOR_SLOW_WORK
        if begins_pass:
            is_first = batches == self._new_loader_at
            patience = max(patience, 2 * self._longest_start, _FIRST_BATCH_AFTER * is_first)
        if not self._is_reported and stall.polls >= patience:
            self._report(stall, is_certain=not is_first)

    def _usual_gap(self) -> float:
        return median(list(self._gaps)[1:] or [0])  # the first is the start of the run

    def _stalled_at(self) -> _Position | None:
        """Where the run is stuck, or None if no batch is due."""
        self._observer.advance(_POLL_S)
        here = self._observer.position()
        if here.is_paused or here.is_slow_by_nature or self.engine.stopper.cause:
            return None
        if here.is_in_loader:
            worker = max(self._workers(), key=lambda each: each.sample_s, default=None)
            if here.sample or worker is None:
                return here
            return None if worker.is_paused else replace(worker, stack=here.stack + worker.stack)
        if internals.world_size() > 1:  # a rank that waits for another is the rank check's
            return None
        running = self.engine.states.latest.timeline.running_pass
        return here if running and running.loader_id in list(self._iterators.values()) else None

    def _workers(self) -> list[_Position]:
        positions = []
        for file in self._folder.glob(f"{_name_of(os.getpid())}-*.json"):
            with suppress(OSError, ValueError):
                if time.time() - file.stat().st_mtime < _RECENT * _POLL_S:
                    positions.append(_Position.from_json(file.read_text()))
        return positions

    def _report(self, stall: _Stall, is_certain: bool) -> None:
        self._is_reported, position = True, stall.position
        idle_s, sample = stall.last * _POLL_S, position.sample
        finding = Finding("run-stalled", f"no batch for {idle_s:.0f} s", stack=position.stack)
        if sample is None or position.sample_s < (stall.polls - _LOOK_AFTER) * _POLL_S / 2:
            notes = (f"It is loading {sample} at the moment.",) if sample else ()
            self.engine.submit(PendingFinding(replace(finding, notes=notes)))
            return
        finding = replace(
            finding,
            message=f"{finding.message}: one sample is still loading",
            severity="warning" if is_certain else "note",
            why="Batches come in order, so one sample that never loads stops the whole run.",
            help=_IN_ONE_SAMPLE,
        )
        self.engine.submit(PendingFinding(finding, attribute=partial(Attribution, (sample,))))


def _name_of(pid: int) -> str:
    """Ranks on different nodes share the folder, and may have the same process id."""
    return f"{os.environ.get('RANK', '')}_{pid}"
