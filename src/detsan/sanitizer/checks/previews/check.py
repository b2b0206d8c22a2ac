"""Deciding which batches to save: the first of training, and the first of each validation pass.

Unlike other checks, this one waits for the device, and writes before the model runs: the page
matters most if that very call kills the process. Steady training steps save nothing.
"""

import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from torch import nn

from detsan.runtime.previews import Preview
from detsan.sanitizer.attribution.batches import ServedBatch
from detsan.sanitizer.checks.previews.recorder import ModuleCall, Recorder
from detsan.sanitizer.engine.check import Check
from detsan.sanitizer.engine.events import Backward, Forward

# A script may validate after every step. Such passes are left out once they would slow it down.
_FREE_SECONDS = 5.0
_MAX_TIME_SHARE = 0.02
_LOADERLESS_STEPS = 8


class PreviewCheck(Check):
    def start(self) -> None:
        self._recorder: Recorder | None = None
        self._pass: object = None  # what the recorder belongs to
        self._batch: object = None  # the latest batch that it was given
        self._model = 0  # the id of the module that got that batch's images
        self._best: dict[bool, tuple[tuple[float, ...], Path]] = {}  # by `is_training`
        self._has_trained_on_loader = self._has_been_served = False
        self._numbers = count()
        self._began, self._spent = time.monotonic(), 0.0

    def on_fork(self) -> None:
        self.start()

    def on_batch(self, batch: ServedBatch, data: Any) -> None:
        """Save the very first batch as it is served, in case it never reaches a model."""
        if not self._has_been_served:
            self._has_been_served = True
            call = ModuleCall(None, [data if batch.loader_pass.batched else [data]], {})
            if len(call.images) and (recorder := self._begin(is_training=True, key=None)):
                recorder.add_batch(call, self.engine.state.finder)

    def on_forward(self, forward: Forward) -> None:
        timeline = self.engine.state.timeline
        current, is_training = timeline.current, timeline.step_info()["phase"] == "train"
        is_loading = current is not None and not current.exhausted
        key = self._key(is_training)
        batch = current and current.served, timeline.steps
        # With no loader to count them, a batch begins when the same model is called again.
        is_new = (key, batch) != (self._pass, self._batch)
        is_new |= not is_loading and id(forward.module) == self._model
        recorder = self._recorder if key == self._pass else None
        if not is_new:
            if recorder:
                recorder.add_targets(ModuleCall(forward.module, forward.args, forward.kwargs))
            return
        if self._recorder:
            self._recorder.end_batch()
        if recorder.is_full if recorder else not self._wants_pass(is_training, is_loading):
            return
        with self._timed():
            call = ModuleCall(forward.module, forward.args, forward.kwargs)
            if len(call.images) and (recorder := recorder or self._begin(is_training, key)):
                self._batch, self._model = batch, id(forward.module)
                recorder.add_batch(call, self.engine.state.finder)

    def on_inner_forward(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._recorder and self._recorder.is_open:
            call = ModuleCall(module, args, kwargs)
            self._recorder.add_targets(call, is_final=call.is_known)

    def on_output(self, forward: Forward, output: Any) -> None:
        if self._recorder and not self._recorder.preview.is_training:
            with self._timed():
                self._recorder.add_predictions(output)

    def before_backward(self, backward: Backward) -> None:
        """Only now is it certain that a pass trains: a teacher model may have been called first."""
        recorder, timeline = self._recorder, self.engine.state.timeline
        if recorder is None or recorder.preview.has_backward or not recorder.is_open:
            return
        current, preview = timeline.current, recorder.preview
        is_loading = current is not None and not current.exhausted
        if not (preview.is_training or (is_loading and self._pass == self._key(is_training=False))):
            return
        preview.is_training = preview.has_backward = True
        self._pass = self._key(is_training=True)
        self._has_trained_on_loader |= current is not None
        recorder.save()

    def _key(self, is_training: bool) -> object:
        """What tells passes apart. Without a loader, a training step ends a validation pass."""
        timeline = self.engine.state.timeline
        loader_pass = timeline.current and weakref.ref(timeline.current)
        return loader_pass, None if is_training else timeline.steps

    def _wants_pass(self, is_training: bool, is_loading: bool) -> bool:
        if is_training:
            is_early = self.engine.state.timeline.steps < _LOADERLESS_STEPS
            return not self._has_trained_on_loader and (is_loading or is_early)
        return self._spent < _FREE_SECONDS + _MAX_TIME_SHARE * (time.monotonic() - self._began)

    def _begin(self, is_training: bool, key: object) -> Recorder | None:
        journal, timeline = self.engine.journal, self.engine.state.timeline
        if journal is None:
            return None
        self._keep_best()
        preview = Preview(is_training, timeline.steps, timeline.rank())
        path = Path(f"{journal.stem}.{next(self._numbers)}.preview")
        self._recorder, self._pass = Recorder(preview, path), key
        return self._recorder

    def _keep_best(self) -> None:
        """Of the finished previews of each phase, remove all but the one for the page."""
        if self._recorder:
            preview = self._recorder.preview
            own = preview.merit, self._recorder.path
            worse, best = sorted([own, self._best.get(preview.is_training, own)])
            self._best[preview.is_training] = best
            if worse != best:
                with suppress(OSError):
                    worse[1].unlink()

    @contextmanager
    def _timed(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._spent += time.monotonic() - began
