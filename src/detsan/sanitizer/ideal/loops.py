"""The loaders of a trial: each serves one batch again and again, for as long as that is needed."""

import copy
import random
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from detsan.sanitizer.engine.engine import Engine
from detsan.sanitizer.ideal.fitting import STEPS
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.timeline import LoaderPass
from detsan.sanitizer.recording.trees import tensors_in
from detsan.sanitizer.rehearsal.loops import BATCHES, Rehearsal
from detsan.sanitizer.runtime.patches import Function

MAX_FITS = 4
WANTED_IMAGES = 16

_SPARE_STEPS = 3  # per fit: the survey takes one, and a prefetcher hands out an old batch
_COPIES = 2  # of one sample in a validation batch. Scripts squeeze a batch of one


class TrialLoops(Rehearsal):
    """The trial says what it needs through the public attributes."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self.is_fitting, self.has_fitted = True, False
        self.wants_new_batch = False  # from the training loader
        self.wants_validation = False  # one more batch
        self.before_serving: Callable[[LoaderPass], None] = lambda _: None
        self._batches = weakref.WeakKeyDictionary[LoaderPass, list[Any]]()
        self._trained_batch: list[Any] = []  # with which the next epoch goes on
        self._trained_loader: int | None = None
        self._loaders: dict[int, Any] = {}

    def pass_began(self, loader_pass: LoaderPass, loader: Any) -> None:
        super().pass_began(loader_pass, loader)
        self._loaders[loader_pass.loader_id] = loader

    def draw(self, loader_pass: LoaderPass, from_sampler: Callable[[], Any]) -> Any:
        keys = super().draw(loader_pass, from_sampler)
        is_validation = self.has_fitted and not self.trains(loader_pass)
        return keys[:1] * min(len(keys), _COPIES) if is_validation and type(keys) is list else keys

    def before_batch(self, loader_pass: LoaderPass) -> None:
        self.before_serving(loader_pass)
        epoch = self._epoch_of(loader_pass)
        if loader_pass.is_training:
            is_needed, least = self.is_fitting or _let_lightning_validate(), 1
        else:
            is_needed, least = self.wants_validation, BATCHES
            self.wants_validation = False
        if epoch.served >= (
            _length_for(self._loaders[loader_pass.loader_id]) if is_needed else least
        ):
            self._cut_if_safe(loader_pass, epoch)
        epoch.served += 1

    def fetch(self, loader_pass: LoaderPass, from_loader: Callable[[], Any]) -> Any:
        is_due = self.wants_new_batch and loader_pass.is_training
        if loader_pass not in self._batches and self.trains(loader_pass) and self._trained_batch:
            self._batches[loader_pass] = self._trained_batch
        if loader_pass not in self._batches or is_due:
            self.wants_new_batch &= not is_due
            try:
                self._batches[loader_pass] = [from_loader()]
            except StopIteration:
                if loader_pass not in self._batches:
                    raise
        if loader_pass.is_training:
            self._trained_batch = self._batches[loader_pass]
        reseed()
        (batch,) = self._batches[loader_pass]
        return copy.deepcopy(batch, {id(tensor): tensor.clone() for tensor in tensors_in(batch)})

    def after_backward(self) -> None:
        self._note_training()
        if current := self._engine.state.timeline.current:
            self._trained_loader = current.loader_id
        reseed()

    def trains(self, loader_pass: LoaderPass | None) -> bool:
        """Whether it is over the training loader, which shows before its first backward pass."""
        if loader_pass is None:
            return False
        return loader_pass.loader_id == self._trained_loader or (
            self.is_fitting and loader_pass.dataset is self._trained_dataset
        )

    def _shortened_len(self, original: Function) -> Function:
        return lambda loader: _length_for(loader) if original(loader) else 0


def reseed() -> None:
    """Make each step draw the same: scales, noise for queries, and samples of anchors."""
    random.seed(0)
    np.random.seed(0)
    reseed_torch(0)


def reseed_torch(seed: int) -> None:
    for generator in (torch.default_generator, *torch.cuda.default_generators):
        generator.manual_seed(seed)  # `torch.manual_seed` would take as long as a small step


def _length_for(loader: Any) -> int:
    size = getattr(loader.batch_sampler, "batch_size", None) or 1
    return min(-(-WANTED_IMAGES // size), MAX_FITS) * (STEPS + _SPARE_STEPS)


def _let_lightning_validate() -> bool:
    """Have a running Lightning Trainer validate after this step. It would not after a cut."""
    for frame in stacks.live_frames():
        if frame.f_globals.get("__name__", "").startswith(("lightning.", "pytorch_lightning.")):
            trainer = stacks.variables_of(frame).get("self")
            if trainer is not None and "val_check_batch" in getattr(trainer, "__dict__", ()):
                trainer.val_check_batch = trainer.check_val_every_n_epoch = 1
                return True
    return False
