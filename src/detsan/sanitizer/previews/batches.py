"""Decides which batches to save: the first of training, and the first of each validation pass.

Unlike other checks, this one waits for the device, and writes before the model runs: the page
matters most if that very call kills the process. Steady training steps save nothing.
"""

import shutil
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from torch import nn

from detsan.detection.adapters import adapter_for
from detsan.sanitizer.engine.check import Check
from detsan.sanitizer.engine.events import Backward, Forward, Served
from detsan.sanitizer.previews.recorder import ModuleCall, Recorder
from detsan.sanitizer.previews.saved import Preview

# A script may validate after every step. Such passes are left out once they would slow it down.
_FREE_SECONDS = 5.0
_MAX_TIME_SHARE = 0.02
_LOADERLESS_STEPS = 8


class PreviewCheck(Check):
    """Saves the first batches of training and of each validation pass, for the page."""

    def init_state(self) -> None:
        # Both are by `is_training`: the newest preview, and the best of those before it.
        self._recorders: dict[bool, Recorder] = {}
        self._best: dict[bool, tuple[tuple[float, ...], Path]] = {}
        self._open: Recorder | None = None  # it holds the batch that the script is working on
        self._batch: object = None  # what identifies that batch
        self._model = 0  # the id of the module that got its images
        self._has_trained_on_loader = self._has_been_served = False
        self._is_outdated = False  # the previews are of an earlier cell of a notebook
        self._numbers = count()
        self._began, self._spent = time.monotonic(), 0.0

    def on_batch(self, served: Served) -> None:
        """Save the very first batch as it is served, in case it never reaches a model."""
        if not (self._has_been_served or self.engine.is_loading):
            self._has_been_served = True
            data = served.data if served.loader_pass.batched else [served.data]
            call = ModuleCall(None, [data, {}], served.batch)
            if len(call.images) and (recorder := self._begin(is_training=True, key=None)):
                recorder.add_batch(call)

    def on_forward(self, forward: Forward) -> None:
        if forward.phase == "teacher":
            return
        timeline = self.engine.state.timeline
        # Predicting on a batch of an epoch is no validation.
        is_in_epoch = forward.loader_pass is not None and forward.loader_pass.is_training
        is_training = forward.phase == "train" or is_in_epoch
        key = self._key(is_training)
        batch = key, timeline.current and timeline.current.served, timeline.steps
        # With no loader to count them, a batch begins when the same model is called again.
        if batch == self._batch and (self._is_in_loader or id(forward.module) != self._model):
            if self._open:
                self._open.add_targets(_call_of(forward))
            return
        self._open, recorder = None, self._recorder_of(is_training)
        if recorder.is_full if recorder else not self._wants_pass(is_training):
            return
        with self._timed():
            call = _call_of(forward)
            if len(call.images) and (recorder := recorder or self._begin(is_training, key)):
                self._open, self._batch, self._model = recorder, batch, id(forward.module)
                recorder.add_batch(call)

    def on_inner_forward(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._open:
            adapter = adapter_for(module)
            known = adapter.parse_call(module, args, kwargs) if adapter else None
            self._open.add_targets(ModuleCall(module, [*args, kwargs], known), is_final=bool(known))

    def on_output(self, forward: Forward, output: Any) -> None:
        if self._open and not self._open.preview.is_training:
            with self._timed():
                self._open.add_predictions(forward.module, output)

    def before_backward(self, backward: Backward) -> None:
        """Mark the pass as one that trains, which is certain only now."""
        recorder = self._recorder_of(is_training=True)
        # That was a teacher's call on the first batch, or the model trains in evaluation mode.
        if self._is_in_loader and (mistaken := self._recorder_of(is_training=False)):
            del self._recorders[False]
            if recorder or self._has_trained_on_loader:
                self._open = None
                shutil.rmtree(mistaken.folder, ignore_errors=True)
            else:
                self._retire(is_training=True)
                recorder = self._recorders[True] = mistaken
                recorder.key, recorder.preview.is_training = self._key(is_training=True), True
        if recorder and not recorder.preview.has_backward:
            recorder.preview.has_backward = True
            self._has_trained_on_loader |= self._is_in_loader
            recorder.save()

    def finish(self) -> None:
        if (recorder := self._recorders.get(True)) and not self._is_outdated:
            recorder.save()  # later batches may have shown the format of its boxes
        self._is_outdated, self._has_trained_on_loader = True, False

    @property
    def _is_in_loader(self) -> bool:
        return self.engine.state.timeline.running_pass is not None

    def _key(self, is_training: bool) -> object:
        """Return what identifies this pass. A training step ends a validation pass."""
        timeline = self.engine.state.timeline
        loader_pass = timeline.current and weakref.ref(timeline.current)
        return loader_pass, None if is_training else timeline.steps

    def _recorder_of(self, is_training: bool) -> Recorder | None:
        """Return the recorder of the current pass, if it has one."""
        recorder = self._recorders.get(is_training)
        return recorder if recorder and recorder.key == self._key(is_training) else None

    def _wants_pass(self, is_training: bool) -> bool:
        if is_training:
            is_early = self.engine.state.timeline.steps < _LOADERLESS_STEPS
            return not self._has_trained_on_loader and (self._is_in_loader or is_early)
        return self._spent < _FREE_SECONDS + _MAX_TIME_SHARE * (time.monotonic() - self._began)

    def _begin(self, is_training: bool, key: object) -> Recorder | None:
        journal, timeline = self.engine.journal, self.engine.state.timeline
        if journal is None:
            return None
        if is_training and self._is_outdated:
            self._is_outdated, self._recorders, self._best = False, {}, {}
            for earlier in journal.folder.live.glob("*.preview"):
                shutil.rmtree(earlier, ignore_errors=True)
        self._retire(is_training)
        preview = Preview(is_training, timeline.steps, timeline.rank())
        finder = self.engine.state.finder
        folder = Path(f"{journal.stem}.{next(self._numbers)}.preview")
        recorder = self._recorders[is_training] = Recorder(preview, folder, key, finder)
        return recorder

    def _retire(self, is_training: bool) -> None:
        """Of the finished previews of a phase, keep only the one that the page would show."""
        if recorder := self._recorders.pop(is_training, None):
            new = recorder.preview.priority, recorder.folder
            worse, self._best[is_training] = sorted([new, self._best.get(is_training, new)])
            if worse != self._best[is_training]:
                shutil.rmtree(worse[1], ignore_errors=True)

    @contextmanager
    def _timed(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._spent += time.monotonic() - began


def _call_of(forward: Forward) -> ModuleCall:
    return ModuleCall(forward.module, [*forward.args, forward.kwargs], forward.batch)
