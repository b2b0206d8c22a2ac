"""Cutting a script short, so that it reaches validation and saving in seconds."""

from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from detsan.sanitizer.engine.engine import Engine
from detsan.sanitizer.recording.timeline import LoaderPass

BATCHES = 3
_PASSES = 2
_MAX_STEPS = 100  # for loops that count iterations, and never ask a loader for a new pass


class Rehearsal:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._trained: list[LoaderPass] = []

    def install(self) -> None:
        """Lightning and others validate when they have counted to the loader's length."""
        patches = self._engine.patches
        patches.wrap(DataLoader, "__len__", lambda f: lambda loader: min(f(loader), BATCHES))

    def draw(self, loader_pass: LoaderPass, draw: Callable[[], Any]) -> Any:
        if loader_pass.drawn >= BATCHES:
            raise StopIteration
        return draw()

    def trained(self) -> None:
        current = self._engine.state.timeline.current
        if current and current not in self._trained:
            self._trained.append(current)

    def is_over(self, upcoming: LoaderPass | None = None) -> bool:
        """Asked before each batch and after each step."""
        if self._engine.state.timeline.steps >= _MAX_STEPS:
            return True
        if upcoming is None or upcoming.served or len(self._trained) < _PASSES:
            return False
        # Some scripts build a new loader for each epoch, over the same dataset.
        return upcoming.dataset is self._trained[-1].dataset
