"""Cutting a script short, so that it soon reaches an optimizer step, validation and saving."""

import threading
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType, GeneratorType
from typing import Any

from torch.utils.data import DataLoader

from detsan.findings import Finding
from detsan.sanitizer.engine.engine import Engine
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.timeline import LoaderPass, id_of_loader
from detsan.sanitizer.rehearsal.streams import Consumer, Length, Source, consumer_of, is_at_for
from detsan.sanitizer.runtime.journal import FAILED_REHEARSAL, Entry
from detsan.sanitizer.runtime.ownership import owner_of
from detsan.sanitizer.runtime.patches import Function

BATCHES = 3
_EPOCHS = 2
_MAX_STEPS = 100  # for loops that count iterations, and never ask a loader for a new pass
_STREAM_STEPS = 50  # before we end a loop over a loader that may be endless
_MAX_GROUPED = 64  # single records that the script may collect for one batch
_MAX_ACCUMULATED = 128  # batches of one epoch that wait for an optimizer step
_MAX_STEPS_WITHOUT_UPDATE = 2 * _MAX_ACCUMULATED + _MAX_STEPS
_NOT_REACHED = "the code after the training loop, which the rehearsal did not reach"


class _EndOfEpoch(StopIteration):
    """Ends a loader's pass early."""


@dataclass
class _HandledCut:
    """The latest cut, if the script caught it and has taken no batch from a loader since."""

    validated: int | None = None  # the total at that time


def is_caused_by_cut(engine: Engine, error: BaseException) -> bool:
    """Whether the script failed for lack of a batch that a rehearsal held back."""
    is_recent = engine.state.scratch(_HandledCut).validated == engine.states.totals.validated
    lacks_batch = is_recent and (isinstance(error, StopIteration) or "NoneType" in str(error))
    return lacks_batch or _is_end_of_epoch(error)


def note_failed_cut(engine: Engine, error: BaseException) -> None:
    """Report that the rehearsal has failed, and that the script may be valid."""
    finding = Finding(
        "check-failed",
        "the rehearsal ended a DataLoader early, and the script needed more batches",
        why="The rehearsal is the likely cause of this error. A full run may not have it.",
        help="Run the script without --rehearse, on a small dataset.",
        notes=(f"The error was {error!r}.",),
    )
    engine.reporter.keep(Entry(FAILED_REHEARSAL, finding, time.time()))
    engine.reporter.cannot_see(FAILED_REHEARSAL)
    engine.reporter.cannot_see(_NOT_REACHED)


def _is_end_of_epoch(error: BaseException) -> bool:
    """Whether a shortened loader raised this. A generator turns it into a RuntimeError."""
    return isinstance(error.__cause__ if type(error) is RuntimeError else error, _EndOfEpoch)


@dataclass(eq=False)
class _Epoch:
    """A pass over a loader, or the part of an endless pass that the script takes as an epoch."""

    served: int = 0
    has_trained: bool = False
    has_updated: bool = False  # an optimizer has stepped in it
    is_cut: bool = False
    is_regrouped: bool = False  # the script makes each batch from several records
    records: int = 0  # in that batch so far
    work: int = 0  # the model's steps and predictions when that batch began


class Rehearsal:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._epochs: weakref.WeakKeyDictionary[LoaderPass, _Epoch] = weakref.WeakKeyDictionary()
        self._sources: weakref.WeakKeyDictionary[LoaderPass, Source] = weakref.WeakKeyDictionary()
        self._subclasses: set[type] = set()
        self._length = BATCHES
        self._trained_epochs = self._extra_batches = 0
        self._trained_dataset: Any = None
        self._has_optimizer = self._is_over = False

    def install(self) -> None:
        def noting_subclass(original: Function) -> Function:
            def build(loader: Any, /, *args: Any, **kwargs: Any) -> None:
                self._shorten_subclass(type(loader))
                original(loader, *args, **kwargs)

            return build

        self._engine.patches.wrap(DataLoader, "__len__", self._shortened_len)
        self._engine.patches.wrap(DataLoader, "__init__", noting_subclass)

    def optimizer_built(self) -> None:
        self._has_optimizer = True

    def optimizer_stepped(self) -> None:
        self._length = BATCHES
        for epoch in list(self._epochs.values()):
            epoch.has_updated |= epoch.has_trained

    def pass_began(self, loader_pass: LoaderPass, loader: Any) -> None:
        self._sources[loader_pass] = Source(loader)

    def draw(self, loader_pass: LoaderPass, from_sampler: Callable[[], Any]) -> Any:
        return self._sources[loader_pass].draw(from_sampler)

    def before_batch(self, loader_pass: LoaderPass) -> None:
        """Raises StopIteration to end the epoch, or SystemExit to end the rehearsal."""
        epoch = self._epoch_of(loader_pass)
        # Some scripts build a new loader for each epoch, over the same dataset.
        if not epoch.served and loader_pass.dataset is self._trained_dataset:
            if self._awaits_update:
                self._length = _MAX_ACCUMULATED  # the script may count up to the loader's length
            elif self._trained_epochs >= _EPOCHS:
                self._end()
        if self._fills_batch(loader_pass, epoch):
            return
        if epoch.served >= BATCHES:
            accumulates = self._has_optimizer and epoch.has_trained and not epoch.has_updated
            if accumulates and epoch.served < _MAX_ACCUMULATED:
                self._extra_batches += 1
            else:
                self._cut_if_safe(loader_pass, epoch)
        epoch.served += 1

    def fetch(self, loader_pass: LoaderPass, from_loader: Callable[[], Any]) -> Any:
        return from_loader()

    def after_backward(self) -> None:
        """Raises SystemExit to end the rehearsal."""
        self._note_training()
        if self._is_over or (self._steps > _MAX_STEPS and not self._awaits_update):
            self._end()

    def _epoch_of(self, loader_pass: LoaderPass) -> _Epoch:
        """Return the epoch that asks for a batch. Raises StopIteration if it has ended."""
        epoch = self._epochs.setdefault(loader_pass, _Epoch())
        if epoch.is_cut:
            if not any(map(is_at_for, _script_frames()[:1])):
                raise _EndOfEpoch
            # A new loop takes the next epoch from the same iterator.
            epoch = self._epochs[loader_pass] = _Epoch()
            loader_pass.exhausted = False
        self._engine.state.scratch(_HandledCut).validated = None
        return epoch

    def _note_training(self) -> None:
        current = self._engine.state.timeline.current
        if current and (epoch := self._epochs.get(current)) and not epoch.has_trained:
            epoch.has_trained, self._trained_dataset = True, current.dataset
            self._trained_epochs += 1

    def _end(self) -> None:
        self._is_over = True
        if self._engine.states.thread.state:  # in a prefetcher, an exit would hang the script
            self._engine.reporter.cannot_see(_NOT_REACHED)
            raise SystemExit(0)

    def _fills_batch(self, loader_pass: LoaderPass, epoch: _Epoch) -> bool:
        """Whether the script asks for one more record of a batch that it makes itself."""
        totals = self._engine.states.totals
        work = totals.steps + totals.validated
        is_collecting = epoch.served == BATCHES and not loader_pass.is_used
        if is_collecting and not epoch.is_regrouped and self._sources[loader_pass].serves_records:
            epoch.is_regrouped = consumer_of(_script_frames()) is Consumer.LOOP
            if epoch.is_regrouped:
                epoch.served, epoch.records, epoch.work = 1, BATCHES, work
        if not epoch.is_regrouped:
            return False
        epoch.records += 1
        if work != epoch.work:
            epoch.records, epoch.work = 1, work
        return 1 < epoch.records <= _MAX_GROUPED

    def _cut_if_safe(self, loader_pass: LoaderPass, epoch: _Epoch) -> None:
        """End the epoch, unless the script counts on more batches."""
        engine = self._engine
        if not any(frame.f_code is _until_end_of_epoch.__code__ for frame in stacks.live_frames()):
            consumer, length = consumer_of(_script_frames()), self._sources[loader_pass].length
            is_in_loop = consumer is Consumer.LOOP
            may_end = is_in_loop and threading.current_thread() is threading.main_thread()
            if consumer is Consumer.UNPREPARED or (length is Length.ENDLESS and not may_end):
                return
            # Such a loop may validate at an interval of steps.
            counts_steps = length is (Length.ENDLESS if is_in_loop else Length.UNKNOWN)
            if counts_steps and epoch.has_trained and self._steps < _STREAM_STEPS:
                return
            if not is_in_loop:
                engine.state.scratch(_HandledCut).validated = engine.states.totals.validated
            if not is_in_loop and length is Length.UNKNOWN:
                engine.reporter.assume("a DataLoader with no length may end early", "rehearsal")
        epoch.is_cut = loader_pass.exhausted = True
        raise _EndOfEpoch

    @property
    def _steps(self) -> int:
        return self._engine.states.totals.steps - self._extra_batches

    @property
    def _awaits_update(self) -> bool:
        totals = self._engine.states.totals
        is_patient = totals.steps < _MAX_STEPS_WITHOUT_UPDATE
        return self._has_optimizer and not totals.optimizer_steps and is_patient

    def _shortened_len(self, original: Function) -> Function:
        """Lightning and others validate when they have counted to the loader's length."""
        return lambda loader: min(original(loader), self._length)

    def _shorten_subclass(self, kind: type) -> None:
        for base in kind.__mro__[: kind.__mro__.index(DataLoader)]:
            if base not in self._subclasses and issubclass(base, DataLoader):
                self._subclasses.add(base)
                for name, wrapper in ("__len__", self._shortened_len), ("__iter__", self._restart):
                    if name in vars(base):
                        self._engine.patches.wrap(base, name, wrapper)

    def _restart(self, original: Function) -> Function:
        """A subclass may take every epoch from one endless iterator, as Ultralytics' does."""

        def iterate(loader: Any) -> Any:
            for loader_pass, epoch in list(self._epochs.items()):
                if loader_pass.loader_id == id_of_loader(loader):
                    loader_pass.exhausted &= not epoch.is_cut
                    del self._epochs[loader_pass]
            batches = original(loader)
            return _until_end_of_epoch(batches) if isinstance(batches, GeneratorType) else batches

        return iterate


def _script_frames() -> list[FrameType]:
    """The running frames that are not ours, from the innermost one outward."""
    return [f for f in stacks.live_frames() if owner_of(f.f_code.co_filename) != "sanitizer"]


def _until_end_of_epoch(batches: Iterator[Any]) -> Iterator[Any]:
    try:
        yield from batches
    except RuntimeError as error:
        if not _is_end_of_epoch(error):
            raise
