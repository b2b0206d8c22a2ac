"""Detections that are read from tensors: a model's outputs, or those in Ultralytics' validators."""

import weakref
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from detsan.detection.adapters import DetectionBatch
from detsan.detection.adapters.adapter import Target
from detsan.detection.adapters.outputs import parse_output
from detsan.detection.adapters.ultralytics import parse_validation
from detsan.detection.boxes import BoxConvention, to_xyxy
from detsan.detection.images import image_sizes
from detsan.detection.scoring import MAX_IMAGES, Evaluation, Instances, Limit, ScoredImage
from detsan.findings import Finding
from detsan.sanitizer import internals
from detsan.sanitizer.attribution.batches import ServedBatch
from detsan.sanitizer.engine.check import Check
from detsan.sanitizer.evaluators.monitor import (
    MAX_COUNTED,
    EvaluationMonitor,
    EvaluatorCall,
    Site,
    current_site,
)
from detsan.sanitizer.recording.readback import plain
from detsan.sanitizer.recording.timeline import LoaderPass

_COLUMNS = 5  # the objects' boxes and labels, then the detections' boxes, labels and scores
_MAX_BATCHES = 16
_MAX_OUTPUTS = 64
_FIELDS = ("boxes", "labels", "scores")
_UNSEEN = (
    "detsan saw no evaluator that it knows, so it compared the model's outputs with the loader's "
    "targets."
)


class OutputSample:
    """A model's detections and its batches' targets, for a script that has its own evaluator.

    It collects the first batches of a pass, and they are reviewed once no evaluator has come.
    """

    def __init__(self, check: Check, monitor: EvaluationMonitor) -> None:
        self._check, self._monitor = check, monitor
        self._pass: weakref.ref[LoaderPass] | None = None
        self._served = 0
        self._site: Site = ()
        self.images: list[ScoredImage] = []

    def predicted(self, sizes: list[tuple[int, int]], output: Any, batch: ServedBatch) -> None:
        served = batch.loader_pass.served
        if self._monitor.has_seen_evaluator or served > _MAX_BATCHES:
            return
        if (detections := parse_output(output)) is None:
            return
        if self._pass is None or self._pass() is not batch.loader_pass:
            self._pass, self._served = weakref.ref(batch.loader_pass), 0
            self._site, self.images = current_site(), []
        # A loader that is ahead of the model has served the targets of other images.
        if served != self._served + 1 or not self._monitor.wants(self._site):
            return
        self._served, found = served, batch.parse()
        if found and len(self.images) < _MAX_OUTPUTS and image_sizes(found.images) == sizes:
            predictions = [each[key] for each in detections for key in _FIELDS]
            values = [*predictions, *found.values_to_read()]
            if len(detections) == len(sizes) and all(map(is_readable, values)):
                self._check.read(values, partial(self._add, found, sizes))

    def review(self) -> None:
        images, self.images = self.images, []
        loader_pass = self._pass and self._pass()
        was_teacher = loader_pass and loader_pass.is_training
        if images and not (was_teacher or self._monitor.has_seen_evaluator):
            call = EvaluatorCall(Evaluation(images, "xyxy", "that the model returns"), self._site)
            call.qualify = partial(_qualified, bool(self._monitor.steps))
            call.object_counts = [len(image.ground_truth) for image in images]
            self._monitor.review(call, is_evaluator=False)

    def _add(self, found: DetectionBatch, sizes: list[tuple[int, int]], values: list[Any]) -> None:
        split = len(_FIELDS) * len(sizes)
        batch = found.with_values(values[split:])
        if batch is None or len(batch.targets) != len(sizes):
            return
        for n, (target, size_hw) in enumerate(zip(batch.targets, sizes, strict=True)):
            boxes, labels, scores = values[len(_FIELDS) * n : len(_FIELDS) * (n + 1)]
            detections = Instances(boxes.astype(float), labels.astype(int), scores.astype(float))
            if (objects := _objects(target, batch)) is not None:
                self.images.append(ScoredImage(objects, detections, size_hw))


def _objects(target: Target, batch: DetectionBatch) -> Instances | None:
    boxes, labels = np.asarray(target["boxes"]), np.asarray(target.get("labels"))
    if boxes.shape[1:] != (4,) or labels.shape != boxes.shape[:1] or labels.dtype.kind not in "iuf":
        return None
    convention = batch.default_convention or BoxConvention()
    if convention.relative:  # the script converts them before it compares
        return None
    corners = to_xyxy(boxes.astype(float), convention.format)
    return Instances(corners, labels.astype(int))


def _qualified(has_trained: bool, finding: Finding) -> Finding | None:
    """Lower most findings to notes, since the script may convert either side before it scores."""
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


class UltralyticsWatcher:
    """Collects what a validator matches, one image at a time, and reviews it at the end."""

    MODULE = "ultralytics.models.yolo.detect.val"

    def __init__(self, check: Check, monitor: EvaluationMonitor) -> None:
        self._check, self._monitor = check, monitor
        self._clear()

    def watch(self, module: ModuleType) -> None:
        for name, then in {"_process_batch": self._matched, "get_stats": self._ended}.items():
            wrapper = partial(self._monitor.followed_by, then)
            self._check.engine.patches.wrap(module.DetectionValidator, name, wrapper)

    def _clear(self) -> None:
        self._tensors: list[Any] = []  # copies, which stay on their device until the pass ends
        self._sizes: list[Any] = []
        self._object_counts: list[int] = []
        self._seen = 0

    def _matched(self, _result: Any, validator: Any, detections: Any = None, *truth: Any) -> None:
        if validator.seen <= self._seen:  # only the first rank gets to the end of a pass
            self._clear()
        self._seen = validator.seen
        if (parsed := parse_validation(detections, truth)) is None:
            return
        columns, size_hw = parsed
        if len(self._object_counts) < MAX_COUNTED:
            self._object_counts.append(len(columns[0]))
        if len(self._sizes) < MAX_IMAGES:
            self._tensors += [plain(column).clone() for column in columns]
            self._sizes.append(size_hw and tuple(size_hw))

    def _ended(self, _result: Any, validator: Any) -> None:
        tensors, sizes, counts = self._tensors, self._sizes, self._object_counts
        site = current_site()
        self._clear()
        if not sizes or not self._monitor.wants(site):
            return
        limit = Limit(validator.args.max_det, "the validator keeps", "max_det")

        def review(values: list[Any]) -> None:
            images = [_image(values[_COLUMNS * n :], size) for n, size in enumerate(sizes)]
            sample = Evaluation(images, "xyxy", f"given to {type(validator).__name__}")
            self._monitor.review(EvaluatorCall(sample, site, limit=limit, limited_counts=counts))

        self._check.read(tensors, review)
        self._check.engine.flush()


def _image(values: list[Any], size_hw: Any) -> ScoredImage:
    objects, classes, boxes, labels, scores = (each.astype(float) for each in values[:_COLUMNS])
    return ScoredImage(
        Instances(objects.reshape(-1, 4), classes.reshape(-1).astype(int)),
        Instances(boxes.reshape(-1, 4), labels.astype(int), scores),
        size_hw,
    )


def is_readable(value: Any) -> bool:
    return not isinstance(value, Tensor) or internals.has_values(value)
