"""A model's detections against its batch's targets, for scripts with an evaluator of their own."""

import weakref
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from detsan.detection.adapters import DetectionBatch, parse_batch
from detsan.detection.adapters.adapter import Target
from detsan.detection.adapters.inputs import sizes_of
from detsan.detection.adapters.outputs import parse_output
from detsan.detection.scoring import Boxes, Evaluation, ScoredImage
from detsan.detection.targets.objects import to_xyxy
from detsan.findings import Finding
from detsan.sanitizer.attribution.batches import ServedBatch
from detsan.sanitizer.checks.evaluation.crowding import is_readable
from detsan.sanitizer.engine.check import Check
from detsan.sanitizer.evaluators.review import Reviewer
from detsan.sanitizer.evaluators.scoring import Scoring, Site, current_site
from detsan.sanitizer.recording.timeline import LoaderPass

_MAX_BATCHES = 16
_MAX_IMAGES = 64
_FIELDS = ("boxes", "labels", "scores")
_UNSEEN = (
    "detsan saw no evaluator that it knows, so it compared the model's outputs with the loader's "
    "targets."
)


class OutputSample:
    """Collects the first batches of a pass. They are reviewed once no evaluator has come."""

    def __init__(self, check: Check, reviewer: Reviewer) -> None:
        self._check, self._reviewer = check, reviewer
        self._pass: weakref.ref[LoaderPass] | None = None
        self._served = 0
        self._site: Site = ()
        self.images: list[ScoredImage] = []

    def predicted(self, sizes: list[tuple[int, int]], output: Any, batch: ServedBatch) -> None:
        served = batch.loader_pass.served
        if self._reviewer.has_seen_evaluator or served > _MAX_BATCHES:
            return
        if (detections := parse_output(output)) is None:
            return
        if self._pass is None or self._pass() is not batch.loader_pass:
            self._pass, self._served = weakref.ref(batch.loader_pass), 0
            self._site, self.images = current_site(), []
        # A loader that is ahead of the model has served the targets of other images.
        if served != self._served + 1 or not self._reviewer.wants(self._site):
            return
        self._served, found = served, parse_batch(batch.layout().tree)
        if found and len(self.images) < _MAX_IMAGES and sizes_of(found.images) == sizes:
            predictions = [each[key] for each in detections for key in _FIELDS]
            values = [*predictions, *found.values_to_read()]
            if len(detections) == len(sizes) and all(map(is_readable, values)):
                self._check.read(values, partial(self._add, found, sizes))

    def review(self) -> None:
        images, self.images = self.images, []
        loader_pass = self._pass and self._pass()
        was_teacher = loader_pass and loader_pass.epoch is not None
        if images and not (was_teacher or self._reviewer.has_seen_evaluator):
            scoring = Scoring(Evaluation(images, "xyxy", "that the model returns"), self._site)
            scoring.qualify = partial(_qualified, bool(self._reviewer.run.steps))
            scoring.object_counts = [len(image.ground_truth.labels) for image in images]
            self._reviewer.review(scoring, is_evaluator=False)

    def _add(self, found: DetectionBatch, sizes: list[tuple[int, int]], values: list[Any]) -> None:
        split = len(_FIELDS) * len(sizes)
        batch = found.with_values(values[split:])
        if batch is None or len(batch.targets) != len(sizes):
            return
        for n, (target, size_hw) in enumerate(zip(batch.targets, sizes, strict=True)):
            boxes, labels, scores = values[len(_FIELDS) * n : len(_FIELDS) * (n + 1)]
            detections = Boxes(boxes.astype(float), labels.astype(int), scores.astype(float))
            if objects := _objects(target, batch):
                self.images.append(ScoredImage(objects, detections, size_hw))


def _objects(target: Target, batch: DetectionBatch) -> Boxes | None:
    boxes, labels = np.asarray(target["boxes"]), np.asarray(target.get("labels"))
    if boxes.shape[1:] != (4,) or labels.shape != boxes.shape[:1] or labels.dtype.kind not in "iuf":
        return None
    if batch.habit and batch.habit.relative:  # the script converts them before it compares
        return None
    corners = to_xyxy(boxes.astype(float), batch.habit.format if batch.habit else "xyxy")
    return Boxes(corners, labels.astype(int))


def _qualified(has_trained: bool, finding: Finding) -> Finding | None:
    """The script may convert either side before it compares them, so little here is a warning."""
    if finding.evidence.get("ground-truth", "xyxy") != "xyxy":
        return None
    finding = replace(finding, notes=(*finding.notes, _UNSEEN))
    ids = finding.evidence.get("ids", {})
    # Ids are shifted and mapped on purpose. One run has no use for two orders of the same ids.
    is_reordered = has_trained and ids and set(ids) == set(ids.values())
    if is_reordered or finding.severity == "note":
        return finding
    caveat = "This does no harm if your script converts them before it compares them."
    return replace(finding, severity="note", notes=(*finding.notes, caveat))
