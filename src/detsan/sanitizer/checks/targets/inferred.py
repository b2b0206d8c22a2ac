"""The target rules for a model whose conventions nobody has declared.

Conventions vary between trainers, so what only breaks a habit is a note. A warning needs evidence
from the run: the other samples, the model's own outputs, or `[tool.detsan]`. Nothing is an error.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from detsan.adapters import DetectionBatch
from detsan.findings import Finding, Severity, counted
from detsan.runtime.settings import Settings
from detsan.sanitizer.checks.targets.step import Located, with_overrides
from detsan.targets import BoxConvention, Defect, Objects, check_objects
from detsan.targets.batch import BatchFindings
from detsan.targets.boxes import name_box
from detsan.targets.conventions import FORMAT_NAMES, describe_convention
from detsan.targets.inference import ConventionInference
from detsan.targets.labels import describe_unknown_class
from detsan.targets.objects import Integers

_SETTLED_BOXES = 32
_MOSTLY = 0.5
_NEARLY_ALL = 0.95
_FEW_SAMPLES = 0.25  # a defect in more samples than this may be the trainer's own convention
# Trainers do these on purpose, or the rule needs a convention that we cannot know.
_NEVER = ("box-duplicate", "mask-size-mismatch", "target-malformed", "label-out-of-range")
_ONLY_NOTES = ("box-center-on-edge", "box-format", "mask-empty")
_NAN_IS_SILENT = "NaN fails every comparison, so a loss or a metric may silently skip that object."
_STATE_IT = "If it is meant, set box-format and box-units in [tool.detsan]."


class InferredTargets:
    """What has been learned of the targets that one module gets, or one loader serves."""

    def __init__(self, name: str, settings: Settings, is_given: bool) -> None:
        """`is_given` says that a module gets them. A script may still filter a loader's targets."""
        self.name, self._settings, self._is_given = name, settings, is_given
        self.inference = ConventionInference()
        self.predicts_relative: bool | None = None  # known where the call holds predicted boxes
        self.reported: Counter[str] = Counter()
        self._class_count: int | None = None
        self._samples = 0
        self._faulty: Counter[str] = Counter()  # samples, by rule
        self._has_label_zero = self._is_contradicted = False

    @property
    def is_settled(self) -> bool:
        return self.inference.count >= _SETTLED_BOXES

    @property
    def are_boxes(self) -> bool:
        """False for other values in four columns, such as encoded offsets."""
        inference = self.inference
        if inference.habit or not inference.count:
            return True
        return (inference.fit_share if inference.is_relative else inference.upright_share) > _MOSTLY

    def observe(self, batch: DetectionBatch, objects: Objects | None, count: int | None) -> None:
        """Learn from a training batch. `count` is the number of classes that the model states."""
        settings, habit = self._settings, batch.habit
        self._samples += len(batch.targets)
        self._class_count = settings.num_classes or count
        if box_format := settings.box_format or (habit and habit.format):
            self.inference.habit = BoxConvention(box_format, bool(self._expects_relative(habit)))
        if objects:
            self.inference.add(objects)
            self._has_label_zero |= objects.labels is not None and bool((objects.labels == 0).any())

    def check(self, batch: DetectionBatch, result: BatchFindings) -> Located:
        """The findings of a batch that has been observed. `result` has those of its shapes."""
        if not self.are_boxes:
            return self.check_finite(result.objects)
        objects = result.objects and self.inference.applied_to(result.objects)
        found = BatchFindings(list(result.findings), objects)
        own: Located = []
        if objects:
            found.add_defects(self._defects(objects))
            own += [*self._contradiction(batch, objects), *self._unknown_classes(objects)]
        rated = [
            (replace(finding, severity=self._severity(finding, len(positions))), positions)
            for finding, positions in found.findings
            if finding.rule not in (*_NEVER, "box-not-finite")
        ]
        findings = [*self.check_finite(objects), *own, *rated]
        return with_overrides(
            findings, {r: s for r, s in batch.severity_overrides.items() if not s}
        )

    def check_finite(self, objects: Objects | None) -> Located:
        """Such a box is wrong in every convention."""
        if objects is None or np.isfinite(objects.boxes).all():
            return []
        rows = np.flatnonzero(~np.isfinite(objects.boxes).all(1))
        severity: Severity = "warning" if self._is_given else "note"
        message = f"{name_box(objects, rows[0])} is not finite"
        finding = Finding("box-not-finite", message, severity, why=_NAN_IS_SILENT)
        return [(finding, _positions(objects, rows))]

    def assumption(self) -> str | None:
        """What was inferred and not stated, for the last line of the run."""
        settings, inference, parts = self._settings, self.inference, []
        if not (inference.count and self.are_boxes):
            return None
        if not (settings.box_format and settings.box_units):
            formats = " or ".join(FORMAT_NAMES[name] for name in inference.formats)
            parts.append(f"boxes as {formats} in {'0..1' if inference.is_relative else 'pixels'}")
        if self._class_count and not settings.num_classes:
            parts.append(counted(self._class_count, "class"))
        return f"{self.name} has {' and '.join(parts)}" if parts else None

    def _expects_relative(self, habit: BoxConvention | None) -> bool | None:
        units = self._settings.box_units
        return units == "relative" if units else habit.relative if habit else None

    def _defects(self, objects: Objects) -> Iterator[Defect]:
        """Where several formats are still possible, the defects that all of them show."""
        others = [
            check_objects(replace(objects, convention=replace(objects.convention, format=name)))
            for name in self.inference.formats[1:]
        ]
        for defect in check_objects(objects):
            rows = defect.rows
            for defects in others:
                rows = np.intersect1d(
                    rows, [r for d in defects if d.rule == defect.rule for r in d.rows]
                )
            if defect.rule == "box-center-on-edge" and self.predicts_relative is not None:
                continue  # a model with DETR's outputs has no grid
            if defect.rule == "box-degenerate" and not self._is_given:
                sizes = objects.corners[defect.rows, 2:] - objects.corners[defect.rows, :2]
                # Crops leave boxes of no size, and scripts filter them out.
                defect = defect if (sizes < 0).any() else replace(defect, severity="note")
            yield replace(defect, rows=rows.astype(int))

    def _severity(self, finding: Finding, sample_count: int) -> Severity:
        rule, inference = finding.rule, self.inference
        self._faulty[rule] += sample_count
        if finding.severity == "note" or rule in _ONLY_NOTES:
            return "note"
        if rule == "box-outside-image":  # many trainers do not clip after a crop
            is_rare = self._faulty[rule] <= (1 - _NEARLY_ALL) * self._samples
        elif rule == "box-degenerate" and inference.habit:
            is_rare = inference.upright_share > _MOSTLY
        else:
            is_rare = self._faulty[rule] <= max(_FEW_SAMPLES * self._samples, self._samples > 1)
        return "warning" if is_rare else "note"

    def _contradiction(self, batch: DetectionBatch, objects: Objects) -> Located:
        """Once: the boxes are not in the convention that is stated, or usual for this layout."""
        settings, actual = self._settings, self.inference.convention
        relative, habit = self._expects_relative(batch.habit), self.inference.habit
        if self._is_contradicted:
            return []
        if relative is not None and relative != actual.relative:
            rule, is_stated = "box-units", settings.box_units is not None
            have, want = ("0..1", "pixels") if actual.relative else ("pixels", "0..1")
            what, remedy = f"{name_box(objects, 0)} is in {have}", f"Convert the boxes to {want}."
        elif habit and habit.format != actual.format:
            rule, is_stated = "box-format", settings.box_format is not None
            want = describe_convention(habit)
            what = f"the boxes fit their images only as {FORMAT_NAMES[actual.format]}"
            remedy = f'Convert them: box_convert(boxes, "{actual.format}", "{habit.format}").'
        else:
            return []
        self._is_contradicted = True
        severity: Severity = "warning"
        if is_stated:
            message = f"{what}, but [tool.detsan] says {want}"
        elif self.predicts_relative is False:
            return []  # the model does not follow the habit either
        elif self.predicts_relative and rule == "box-units":
            message = f"{what}, but the model predicts boxes in {want}"
        elif self.predicts_relative:
            message = f"{what}, but models with DETR's outputs predict {want}"
        else:
            message, severity = f"{what}, but most trainers with this layout use {want}", "note"
        remedy = remedy if is_stated else f"{remedy} {_STATE_IT}"
        return [(Finding(rule, message, severity, "likely", help=remedy), [])]

    def _unknown_classes(self, objects: Objects) -> Located:
        count, labels = self._class_count, objects.labels
        if not count or labels is None or labels.max() < count:
            return []
        rows = np.flatnonzero(labels >= count)
        # With no label 0, the script may count from 1, or map dataset ids to classes later.
        counts_from_zero = self._has_label_zero or self.predicts_relative is not None
        severity: Severity = "warning" if counts_from_zero or self._settings.num_classes else "note"
        finding = describe_unknown_class(int(labels[rows[0]]), count)
        return [
            (replace(finding, severity=severity, certainty="likely"), _positions(objects, rows))
        ]


def _positions(objects: Objects, rows: Integers) -> list[int]:
    return sorted(set(objects.image[rows].tolist()))
