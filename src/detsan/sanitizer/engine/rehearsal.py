"""Cutting a script short, so that it soon reaches an optimizer step, validation and saving."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from types import GeneratorType
from typing import Any

from torch.utils.data import DataLoader

from detsan.runtime.patches import Function
from detsan.sanitizer.engine.engine import Engine
from detsan.sanitizer.recording.timeline import LoaderPass

BATCHES = 3
_EPOCHS = 2
_MAX_STEPS = 100  # for loops that count iterations, and never ask a loader for a new pass
_MAX_ACCUMULATED = 128  # batches of one epoch that wait for an optimizer step
_MAX_STEPS_WITHOUT_UPDATE = 2 * _MAX_ACCUMULATED + _MAX_STEPS


class _EndOfEpoch(StopIteration):
    """Ends a loader's pass early."""


def is_end_of_epoch(error: BaseException) -> bool:
    """Whether a shortened loader raised this. A generator turns it into a RuntimeError."""
    return isinstance(error.__cause__ if type(error) is RuntimeError else error, _EndOfEpoch)


@dataclass(eq=False)
class _Epoch:
    """A pass over a loader, or the part of an endless pass that the script takes as an epoch."""

    served: int = 0
    has_trained: bool = False
    has_updated: bool = False  # an optimizer has stepped in it
    is_cut: bool = False


class Rehearsal:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._epochs: weakref.WeakKeyDictionary[LoaderPass, _Epoch] = weakref.WeakKeyDictionary()
        self._subclasses: set[type] = set()
        self._length = BATCHES
        self._trained_epochs = self._extra_batches = 0
        self._trained_dataset: Any = None
        self._has_optimizer = False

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

    def before_batch(self, loader_pass: LoaderPass) -> None:
        """Raises StopIteration to end the epoch, or SystemExit to end the rehearsal."""
        epoch = self._epochs.setdefault(loader_pass, _Epoch())
        # Some scripts build a new loader for each epoch, over the same dataset.
        if not epoch.served and loader_pass.dataset is self._trained_dataset:
            if self._awaits_update:
                self._length = _MAX_ACCUMULATED  # the script may count up to the loader's length
            elif self._trained_epochs >= _EPOCHS:
                raise SystemExit(0)
        if epoch.served >= BATCHES:
            accumulates = self._has_optimizer and epoch.has_trained and not epoch.has_updated
            if epoch.is_cut or not accumulates or epoch.served >= _MAX_ACCUMULATED:
                epoch.is_cut = loader_pass.exhausted = True
                raise _EndOfEpoch
            self._extra_batches += 1
        epoch.served += 1

    def after_backward(self) -> None:
        """Raises SystemExit to end the rehearsal."""
        current = self._engine.state.timeline.current
        if current and (epoch := self._epochs.get(current)) and not epoch.has_trained:
            epoch.has_trained, self._trained_dataset = True, current.dataset
            self._trained_epochs += 1
        steps = self._engine.states.totals.steps - self._extra_batches
        if steps >= _MAX_STEPS and not self._awaits_update:
            raise SystemExit(0)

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
                if loader_pass.loader_id == id(loader):
                    loader_pass.exhausted &= not epoch.is_cut
                    del self._epochs[loader_pass]
            batches = original(loader)
            return _until_end_of_epoch(batches) if isinstance(batches, GeneratorType) else batches

        return iterate


def _until_end_of_epoch(batches: Iterator[Any]) -> Iterator[Any]:
    try:
        yield from batches
    except RuntimeError as error:
        if not is_end_of_epoch(error):
            raise
