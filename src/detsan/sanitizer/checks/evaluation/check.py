"""Joins what the model predicts with what the evaluators are given."""

import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import nn

from detsan.detection.adapters.inputs import input_sizes
from detsan.detection.adapters.limits import ModelLimits, query_limit
from detsan.sanitizer import internals
from detsan.sanitizer.checks.evaluation import ultralytics
from detsan.sanitizer.checks.evaluation.crowding import Crowding
from detsan.sanitizer.checks.evaluation.outputs import OutputSample
from detsan.sanitizer.checks.evaluation.run import LiveRun
from detsan.sanitizer.engine.check import Check
from detsan.sanitizer.engine.events import Backward, Forward
from detsan.sanitizer.evaluators import COCO_MODULES
from detsan.sanitizer.evaluators.coco import CocoWatcher
from detsan.sanitizer.evaluators.review import Reviewer
from detsan.sanitizer.runtime.import_hooks import when_imported
from detsan.sanitizer.runtime.patches import Function

# Transformers and Ultralytics load weights in their own ways, and then note where they came from.
_WEIGHT_SOURCES = ("name_or_path", "pt_path")


class EvaluationCheck(Check):
    covers = "what evaluators are given"

    def start(self) -> None:
        self._run = LiveRun(self.engine)
        self._reviewer = Reviewer(self._run)
        self._coco = CocoWatcher(self._reviewer, self.engine.patches)
        self._crowding = Crowding(self, self._reviewer)
        self._outputs = OutputSample(self, self._reviewer)
        self._limits: weakref.WeakKeyDictionary[nn.Module, ModelLimits] = (
            weakref.WeakKeyDictionary()
        )
        self._has_loaded_weights = False
        self._batches_trained = 0  # in the current pass
        for name in COCO_MODULES:
            self._watch(name, self._coco.watch)
        self._watch("pycocotools.coco", self._coco.watch_results)
        self._watch("torchmetrics.detection.mean_ap", self._watch_metric)
        self._watch(ultralytics.MODULE, ultralytics.UltralyticsWatcher(self, self._reviewer).watch)
        self.engine.patches.wrap(nn.Module, "load_state_dict", self._noting_load)

    def on_output(self, forward: Forward, output: Any) -> None:
        state = self.engine.state
        if not forward.call.is_training:
            current = state.timeline.current
            # In the middle of a training step, it is a teacher or a frozen part.
            if not (
                current and current.epoch is not None and current.served > self._batches_trained
            ):
                self._predicted(forward, output)
        elif self._crowding.is_counting and state.is_sampled and forward.call.grad_enabled:
            self._trained(forward, output)

    def before_backward(self, backward: Backward) -> None:
        if current := self.engine.state.timeline.current:
            self._batches_trained = current.served
        if self._outputs.images:
            self._outputs.review()

    def on_fork(self) -> None:
        self._outputs.images, self._has_loaded_weights = [], False
        self._crowding.forget()
        self._reviewer.forget()

    def finish(self) -> None:
        self._outputs.review()
        self._crowding.finish()
        self._reviewer.finish(self._has_loaded_weights or not self._run.has_predicted)

    def _trained(self, forward: Forward, output: Any) -> None:
        settings = self._limits_of(forward.module)
        if queries := query_limit(output):
            self._crowding.trained(forward, queries, None)
        elif limit := settings.lowest():
            # Our own trainer never changes its model's limit.
            self._crowding.trained(forward, limit, settings if self.engine.checks_targets else None)

    def _predicted(self, forward: Forward, output: Any) -> None:
        sizes = input_sizes(forward.args, forward.kwargs) if self.engine.checks_targets else []
        if not sizes:
            return
        module, batch = forward.module, self.engine.state.finder.batches.newest
        if batch and batch.loader_pass.epoch is not None:  # it is left over from training
            batch = None
        limit = query_limit(output) or self._limits_of(module).lowest()
        self._has_loaded_weights |= any(vars(module).get(name) for name in _WEIGHT_SOURCES)
        self._run.note_prediction(sizes, limit, batch)
        if limit:
            self._crowding.predicts(limit)
        if batch and not forward.call.grad_enabled:
            self._outputs.predicted(sizes, output, batch)

    def _limits_of(self, module: nn.Module) -> ModelLimits:
        if (limits := self._limits.get(module)) is None:
            limits = self._limits[module] = ModelLimits(module)
        return limits

    def _watch(self, name: str, patch: Callable[[ModuleType], None]) -> None:
        def shielded(module: ModuleType) -> None:
            try:
                patch(module)
            except AttributeError:
                self.engine.reporter.cannot_see(f"what this version of {name} scores")

        self.engine.patches.callback(when_imported(name, shielded))

    def _watch_metric(self, module: ModuleType) -> None:
        """Note the line of each `update`. A metric binds that method as it is built, for good."""

        def watching(original: Function) -> Function:
            def validate(*args: Any, **kwargs: Any) -> Any:
                if self._run.is_watching:
                    self._coco.metric_updated(sys._getframe(1).f_locals.get("self"))
                return original(*args, **kwargs)

            return internals.hide_from_compiler(validate, with_callees=False)

        self.engine.patches.wrap(module, "_input_validator", watching)

    def _noting_load(self, original: Function) -> Function:
        def load_state_dict(*args: Any, **kwargs: Any) -> Any:
            self._has_loaded_weights = True
            return original(*args, **kwargs)

        return load_state_dict
