"""Watching the validators of Ultralytics, which match one image's detections at a time."""

from functools import partial
from types import ModuleType
from typing import Any

from detsan.detection.adapters.limits import Limit
from detsan.detection.scoring import MAX_IMAGES, Boxes, Evaluation, ScoredImage
from detsan.sanitizer.engine.check import Check
from detsan.sanitizer.evaluators.review import Reviewer
from detsan.sanitizer.evaluators.run import followed_by
from detsan.sanitizer.evaluators.scoring import MAX_COUNTED, Scoring, current_site
from detsan.sanitizer.recording.readback import plain

MODULE = "ultralytics.models.yolo.detect.val"

_COLUMNS = 5  # the objects' boxes and labels, then the detections' boxes, labels and scores


class UltralyticsWatcher:
    def __init__(self, check: Check, reviewer: Reviewer) -> None:
        self._check, self._reviewer = check, reviewer
        self._clear()

    def watch(self, module: ModuleType) -> None:
        for name, then in {"_process_batch": self._matched, "get_stats": self._ended}.items():
            wrapper = partial(followed_by, then, self._reviewer.run)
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
        if isinstance(detections, dict) and truth:
            columns = [truth[0]["bboxes"], truth[0]["cls"]]
            columns += [detections[key] for key in ("bboxes", "cls", "conf")]
            size_hw = truth[0].get("imgsz")
        elif len(truth) == 2:  # older releases pass a table of detections, then boxes and labels
            columns, size_hw = [*truth, detections[:, :4], detections[:, 5], detections[:, 4]], None
        else:
            return
        if len(self._object_counts) < MAX_COUNTED:
            self._object_counts.append(len(columns[0]))
        if len(self._sizes) < MAX_IMAGES:
            self._tensors += [plain(column).clone() for column in columns]
            self._sizes.append(size_hw and tuple(size_hw))

    def _ended(self, _result: Any, validator: Any) -> None:
        tensors, sizes, counts, site = (
            self._tensors,
            self._sizes,
            self._object_counts,
            current_site(),
        )
        self._clear()
        if not sizes or not self._reviewer.wants(site):
            return
        limit = Limit(validator.args.max_det, "the validator keeps", "max_det")

        def review(values: list[Any]) -> None:
            images = [_image(values[_COLUMNS * n :], size) for n, size in enumerate(sizes)]
            sample = Evaluation(images, "xyxy", f"given to {type(validator).__name__}")
            self._reviewer.review(Scoring(sample, site, limit=limit, limited_counts=counts))

        self._check.read(tensors, review)
        self._check.engine.flush()


def _image(values: list[Any], size_hw: Any) -> ScoredImage:
    objects, classes, boxes, labels, scores = (each.astype(float) for each in values[:_COLUMNS])
    return ScoredImage(
        Boxes(objects.reshape(-1, 4), classes.reshape(-1).astype(int)),
        Boxes(boxes.reshape(-1, 4), labels.astype(int), scores),
        size_hw,
    )
