"""The validators of Ultralytics and of `detsan train`, which need no COCO library."""

from functools import partial
from numbers import Real
from types import ModuleType
from typing import Any

from detsan.detection.adapters.ultralytics import parse_validation
from detsan.detection.scoring import MAX_IMAGES, Evaluation, Instances, Limit, ScoredImage, spread
from detsan.detection.scoring.figures import AP50, Figure, Scoring
from detsan.sanitizer.checks.evaluation.copies import TOO_LARGE, Copies
from detsan.sanitizer.engine.check import Check
from detsan.sanitizer.evaluators.monitor import MAX_COUNTED, EvaluationMonitor, EvaluatorCall
from detsan.sanitizer.evaluators.names import logged_figure
from detsan.sanitizer.evaluators.sites import current_site
from detsan.sanitizer.evaluators.verdicts import Reported, Scored, agreed
from detsan.sanitizer.runtime.patches import Function


class UltralyticsWatcher:
    """Collects what a validator matches, one image at a time, and reviews it at the end."""

    MODULE = "ultralytics.models.yolo.detect.val"

    def __init__(self, check: Check, monitor: EvaluationMonitor) -> None:
        self._check, self._monitor = check, monitor
        self._clear()

    def watch(self, module: ModuleType) -> None:
        methods: dict[str, Function] = {"_process_batch": self._matched, "get_stats": self._ended}
        for name, then in methods.items():
            wrapper = partial(self._monitor.followed_by, then)
            self._check.engine.patches.wrap(module.DetectionValidator, name, wrapper)

    def _clear(self) -> None:
        self._copies = Copies(self._check)
        self._images: list[tuple[list[Any], Any]] = []  # the columns, and the size if it is known
        self._object_counts: list[int] = []
        self._seen = 0
        self._is_due = False

    def _matched(self, _result: Any, validator: Any, detections: Any = None, *truth: Any) -> None:
        if validator.seen <= self._seen or not self._seen:  # only rank 0 gets to a pass's end
            self._clear()
            self._monitor.has_seen_evaluator = True
            self._is_due = self._monitor.proof.begin(current_site()) is not None
        self._seen = validator.seen
        if (parsed := parse_validation(detections, truth)) is None:
            return
        columns, size_hw = parsed
        if len(self._object_counts) < MAX_COUNTED:
            self._object_counts.append(len(columns[0]))
        if len(self._images) < MAX_IMAGES or (self._is_due and not self._copies.is_full):
            self._images.append((self._copies.keep(columns), size_hw and tuple(size_hw)))

    def _ended(self, stats: Any, validator: Any) -> None:
        copies, kept, counts, is_due = self._copies, self._images, self._object_counts, self._is_due
        site, monitor = current_site(), self._monitor
        self._clear()
        if not (kept and (is_due or monitor.wants(site))):
            return
        copies.read()
        images = [_image(columns, size_hw) for columns, size_hw in kept]
        receiver = f"given to {type(validator).__name__}"
        if is_due and (validation := monitor.proof.current):
            scored = Scored(Evaluation(images, "xyxy", receiver), site, is_as_scored=True)
            scored.is_partial = len(images) < validator.seen and monitor.world_size() > 1
            if copies.is_full:
                validation.reason = TOO_LARGE
            else:
                validation.scored.append(scored)
            items = stats.items() if isinstance(stats, dict) else ()
            named = (logged_figure(str(n), float(v)) for n, v in items if isinstance(v, Real))
            validation.reported += [Reported(each, site) for each in named if each]
        if monitor.wants(site):
            limit = Limit(validator.args.max_det, "the validator keeps", "max_det")
            sample = Evaluation(spread(images, MAX_IMAGES), "xyxy", receiver)
            monitor.review(EvaluatorCall(sample, site, limit=limit, limited_counts=counts))


def _image(columns: list[Any], size_hw: Any) -> ScoredImage:
    objects, classes, boxes, labels, scores = (each.astype(float) for each in columns)
    return ScoredImage(
        Instances(objects.reshape(-1, 4), classes.reshape(-1).astype(int)),
        Instances(boxes.reshape(-1, 4), labels.astype(int), scores),
        size_hw,
    )


class TrainerWatcher:
    """Compares the AP50 that `detsan train` reports with that of its gathered detections."""

    MODULE = "detsan.training.loop.module"

    def __init__(self, check: Check, monitor: EvaluationMonitor) -> None:
        self._engine, self._monitor = check.engine, monitor

    def watch(self, module: ModuleType) -> None:
        if self._engine.journal:  # `detsan train` alone shows no proofs
            self._engine.patches.wrap(module.Validation, "scores", self._watching)

    def _watching(self, original: Function) -> Function:
        def scores(validation: Any, label: int | None = None) -> Any:
            result = original(validation, label)
            if label is None and validation.images and self._engine.is_watching:
                with self._engine.shield():
                    self._compare(validation, Figure("AP50", result["box_ap50"], ious=AP50))
            return result

        return scores

    def _compare(self, validation: Any, figure: Figure) -> None:
        agreement = Scoring(validation.matching, is_as_scored=True).agreement(figure)
        if agreement.is_exact:
            remark = ", since `detsan train` scores with the same code"
            scored = Scored(Evaluation((), "xyxy", ""), (), remark=remark)
            self._monitor.proof.give(agreed(figure, agreement, scored))
