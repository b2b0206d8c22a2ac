"""The number of objects in the training images, against the model's limit on detections."""

from functools import partial
from typing import Any

from torch import Tensor

from detsan.detection.adapters import DetectionBatch, parse_batch
from detsan.detection.adapters.limits import Limit, ModelLimits
from detsan.sanitizer import internals
from detsan.sanitizer.attribution.mosaics import mixes_images
from detsan.sanitizer.engine.check import Check
from detsan.sanitizer.engine.events import Forward
from detsan.sanitizer.evaluators.review import Reviewer
from detsan.sanitizer.evaluators.scoring import MAX_COUNTED, Site, current_site

_MIN_IMAGES = 64  # before which a few crowded ones may have come together by chance


class Crowding:
    """Counts in the sampled steps of the first epoch, so that no image counts twice.

    A script may raise a limit after training, so that is judged when the model first predicts, or
    else when the run ends. Queries are a part of the weights, and are judged at once.
    """

    def __init__(self, check: Check, reviewer: Reviewer) -> None:
        self._check, self._reviewer = check, reviewer
        self._counts: list[int] = []
        self._step = -1
        self._site: Site = ()
        self._limit: Limit | None = None
        self._settings: ModelLimits | None = None
        self.is_counting = True

    def trained(self, forward: Forward, limit: Limit, settings: ModelLimits | None) -> None:
        """`settings` holds the limit, if the script can change it."""
        state = self._check.engine.state
        timeline, batch = state.timeline, state.finder.batches.newest
        if not self._site:
            self._site = current_site()
            # A mosaic has the objects of several images, which no image to predict has.
            self.is_counting = not (batch and mixes_images(batch.loader_pass.dataset))
        if timeline.step_info()["epoch"] or len(self._counts) >= MAX_COUNTED:
            self.is_counting = False
        if self.is_counting and timeline.steps != self._step:
            self._step, self._limit, self._settings = timeline.steps, limit, settings
            found = parse_batch((forward.args, forward.kwargs))
            self._count(found or (parse_batch(batch.layout().tree) if batch else None))
        if settings is None and (len(self._counts) >= _MIN_IMAGES or not self.is_counting):
            self._reviewer.check_limit(self._counts, limit, self._site)

    def predicts(self, limit: Limit) -> None:
        if self._limit:
            self._limit = None
            if len(self._counts) >= _MIN_IMAGES or self._has_seen_an_epoch():
                self._reviewer.check_limit(self._counts, limit, current_site())

    def finish(self) -> None:
        if self._limit:
            limit = (self._settings and self._settings.lowest()) or self._limit
            self._reviewer.check_limit(self._counts, limit, self._site)

    def forget(self) -> None:
        self._limit = None

    def _has_seen_an_epoch(self) -> bool:
        current = self._check.engine.state.timeline.current
        return not current or current.exhausted or current.epoch is None

    def _count(self, batch: DetectionBatch | None) -> None:
        if batch and batch.unpack is None:
            self._add(batch)
        elif batch and all(map(is_readable, values := batch.values_to_read())):
            self._check.read(values, partial(self._add_unpacked, batch))

    def _add_unpacked(self, batch: DetectionBatch, values: list[Any]) -> None:
        if unpacked := batch.with_values(values):
            self._add(unpacked)

    def _add(self, batch: DetectionBatch) -> None:
        self._counts += [len(target["boxes"]) for target in batch.targets]


def is_readable(value: Any) -> bool:
    return not isinstance(value, Tensor) or internals.has_values(value)
