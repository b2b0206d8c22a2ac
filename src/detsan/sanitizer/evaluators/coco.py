"""Watching pycocotools, faster-coco-eval and hotcoco, and torchmetrics, which calls one of them."""

import sys
import traceback
import weakref
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from detsan.detection.adapters.limits import Limit
from detsan.detection.scoring import MAX_IMAGES, Boxes, Evaluation
from detsan.detection.scoring.evaluation import spread
from detsan.detection.targets.objects import from_xyxy, to_xyxy
from detsan.findings import Finding
from detsan.sanitizer.evaluators.coco_records import CocoRecords
from detsan.sanitizer.evaluators.review import Reviewer
from detsan.sanitizer.evaluators.run import followed_by
from detsan.sanitizer.evaluators.scoring import MAX_COUNTED, Scoring, Site, current_site
from detsan.sanitizer.runtime.patches import Function, Patches

_MAX_METRICS = 64
_ONLY_AT_100 = (
    "pycocotools gives its first figure, the AP over all IoUs, only for a limit of 100. "
    "faster-coco-eval gives it for any."
)


class CocoWatcher:
    def __init__(self, reviewer: Reviewer, patches: Patches) -> None:
        self._reviewer, self._patches = reviewer, patches
        self._watched: set[tuple[type, str]] = set()
        self._loaded_at: weakref.WeakKeyDictionary[Any, Site] = weakref.WeakKeyDictionary()
        self._updated_at: dict[int, Site] = {}  # by id, since a metric's hash changes
        # Evaluators that may yet be given more images, as DETR's is for each batch.
        self._open: weakref.WeakKeyDictionary[Any, Scoring] = weakref.WeakKeyDictionary()

    def watch(self, module: ModuleType) -> None:
        """`module` is one of COCO_MODULES, or whatever the script has put in its place."""
        evaluator = getattr(module, "COCOeval_faster", None) or module.COCOeval
        if not hasattr(evaluator, "_prepare"):  # native code, which scores all images at once
            self._after(evaluator, ("evaluate", "run"), self._evaluated_natively)
            return
        # DETR and Detectron2 replace `evaluate`, and still call `_prepare`.
        self._after(evaluator, ("_prepare",), self._evaluated)
        self._after(evaluator, ("accumulate", "summarize"), self._ended)
        if sibling := sys.modules.get(f"{module.__package__}.coco"):
            self.watch_results(sibling)

    def watch_results(self, module: ModuleType) -> None:
        self._after(module.COCO, ("loadRes",), self._loaded)

    def metric_updated(self, metric: object) -> None:
        if len(self._updated_at) > _MAX_METRICS:
            self._updated_at.clear()
        site = current_site()
        while site and "torchmetrics" in Path(site[-1].file).parts[-3:-1]:
            site = site[:-1]
        self._updated_at[id(metric)] = site

    def _after(self, kind: type, names: tuple[str, ...], then: Function) -> None:
        for name in names:
            # One library can stand in for another, and so be imported under two names.
            if hasattr(kind, name) and (kind, name) not in self._watched:
                self._watched.add((kind, name))
                self._patches.wrap(kind, name, partial(followed_by, then, self._reviewer.run))

    def _loaded(self, results: Any, *_: Any) -> None:
        with suppress(TypeError):  # a native object has no weak references
            self._loaded_at[results] = current_site()

    def _evaluated_natively(self, result: Any, evaluator: Any, *_: Any) -> None:
        self._evaluated(result, evaluator, is_whole=True)

    def _evaluated(self, _result: Any, evaluator: Any, *_: Any, is_whole: bool = False) -> None:
        site = current_site()
        if not self._reviewer.wants(site):
            return
        records, metric = CocoRecords(evaluator), _computing_metric()
        if metric is not None:
            if records.has_all_classes:  # it scores each class again for `class_metrics`
                self._reviewer.review(self._of_metric(records, site, metric))
        elif is_whole:
            self._reviewer.review(_scoring(records, site))
        elif earlier := self._open.get(evaluator):
            earlier.whole = None  # each batch names the images that it has predicted
            _extend(earlier, records)
        else:
            scoring = _scoring(records, site, self._loaded_at.get(evaluator.cocoDt, ()))
            if records.has_all_images:
                self._reviewer.review(scoring)
            else:
                self._open[evaluator] = scoring

    def _ended(self, _result: Any, evaluator: Any, *_: Any) -> None:
        if scoring := self._open.pop(evaluator, None):
            self._reviewer.review(scoring)

    def _of_metric(self, records: CocoRecords, site: Site, metric: Any) -> Scoring:
        """The metric has brought its boxes to the host, and converted them for its backend."""
        scoring, box_format = _scoring(records, site), metric.box_format

        def as_given(side: Boxes) -> Boxes:
            return replace(side, boxes=from_xyxy(to_xyxy(side.boxes, "xywh"), box_format))

        images = [
            replace(
                each,
                ground_truth=as_given(each.ground_truth),
                detections=as_given(each.detections),
                size_hw=None,
            )
            for each in scoring.sample.images
        ]
        return replace(
            scoring,
            # Its list of classes is only that of the labels which it has seen.
            sample=Evaluation(images, box_format, "given to MeanAveragePrecision"),
            given_at=self._updated_at.get(id(metric), ()),
            limit=_limit(records, "the last of max_detection_thresholds"),
            whole=None,
        )


def _scoring(records: CocoRecords, site: Site, loaded_at: Site = ()) -> Scoring:
    receiver = "given to loadRes" if loaded_at else "given to COCOeval"
    empty = Evaluation((), "xywh", receiver, records.class_ids)
    scoring = Scoring(empty, site, loaded_at, limit=_limit(records, "the last of params.maxDets"))
    scoring.whole = lambda: replace(
        empty, images=[records.image(each, with_all_detections=True) for each in records.image_ids]
    )
    if records.iou_type != "bbox":
        scoring.qualify = partial(_unless_about_boxes, records.iou_type)
    _extend(scoring, records)
    return scoring


def _extend(scoring: Scoring, records: CocoRecords) -> None:
    counted = spread(records.image_ids, max(MAX_COUNTED - len(scoring.object_counts), 0))
    detection_counts = [records.detection_count(each) for each in counted]
    scoring.detection_counts += detection_counts
    for counts in map(records.class_counts, counted):
        scoring.object_counts.append(sum(counts))
        scoring.limited_counts += counts
    # Images without detections say nothing about their boxes, and are read only to fill up.
    room = MAX_IMAGES - len(scoring.sample.images)
    found = spread([each for each, n in zip(counted, detection_counts, strict=True) if n], room)
    empty = [each for each, n in zip(counted, detection_counts, strict=True) if not n]
    images = map(records.image, found + spread(empty, room - len(found)))
    scoring.sample = replace(scoring.sample, images=[*scoring.sample.images, *images])


def _limit(records: CocoRecords, setting: str) -> Limit:
    scope = "in each image and class" if records.uses_classes else "in each image"
    return Limit(records.limit, f"{scope}, the metric counts", setting, _ONLY_AT_100)


def _unless_about_boxes(iou_type: str, finding: Finding) -> Finding | None:
    """Masks and keypoints are scored without their boxes, whose classes still count."""
    rules = ("prediction-labels", "prediction-scale") if iou_type == "segm" else ()
    return finding if finding.rule in rules else None


def _computing_metric() -> Any:
    """The MeanAveragePrecision that has called the evaluator, if one has."""
    if "torchmetrics.detection.mean_ap" not in sys.modules:
        return None
    kind = sys.modules["torchmetrics.detection.mean_ap"].MeanAveragePrecision
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_code.co_name == "compute" and isinstance(frame.f_locals.get("self"), kind):
            return frame.f_locals["self"]
    return None
