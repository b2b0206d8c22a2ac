"""Naming the defect behind an index that is out of bounds: a class, or a box's center.

An index is usually a column of the targets: a class as it is, or a coordinate times the size of a
grid. A column counts only if it gives the index's valid entries too.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detsan.detection.adapters.classes import stated_class_count
from detsan.detection.arrays import to_numpy
from detsan.detection.boxes import are_pixels, box_centers, exceeds_relative, to_xyxy
from detsan.detection.targets.object_rules import describe_unknown_class
from detsan.findings import Finding
from detsan.sanitizer.attribution.finder import Attribution
from detsan.sanitizer.attribution.layout import Layout
from detsan.sanitizer.attribution.owners import without_objects
from detsan.sanitizer.engine.check import Check
from detsan.sanitizer.engine.pending import PendingFinding
from detsan.sanitizer.recording.readback import plain

_CLASS_OFFSETS = (4, 5)  # YOLO's class scores come after the box and the objectness


@dataclass(frozen=True)
class _Column:
    """Values that may have become the index, as `floor(values * scale + offset)`."""

    role: str  # "image", "class", "x", "y", or "pixels" for pixels that were taken as 0..1
    values: NDArray[Any]
    owners: NDArray[Any]
    scale: float = 1
    offset: int = 0
    in_pixels: NDArray[Any] | None = None  # the rows that are, among boxes in 0..1

    @property
    def index(self) -> NDArray[Any]:
        # In float32, as the script computed it: at a cell's edge, the rounding matters.
        scaled = self.values.astype(np.float32) * np.float32(self.scale)
        return np.asarray(np.floor(scaled) + self.offset)


class IndexCauseCheck(Check):
    """Replaces an index that is out of bounds with the class or the box that it came from."""

    def find_cause(self, symptom: PendingFinding) -> PendingFinding | None:
        if (bad := symptom.bad_index) is None:
            return None
        if bad.size == 0:
            return self._without_objects(symptom)
        index, state = plain(bad.values).flatten().cpu().numpy(), self.engine.state
        causes: list[Finding] = []
        stated = [stated_class_count(module) or 0 for module in state.calls.learning_modules()]
        classes = self.engine.settings.num_classes or max(stated, default=0)

        def owners(layout: Layout) -> set[int]:
            fitting = [c for c in _columns(layout, bad.size) if _gives(c, index, bad.size, classes)]
            # Rows in the same order are better evidence than the same set of values.
            fitting = [c for c in fitting if np.array_equal(c.index, index)] or fitting
            faulty = {frozenset(c.owners[c.index >= bad.size].tolist()) for c in fitting}
            findings = [_finding(column, index, bad.size) for column in fitting]
            if len(faulty) != 1 or len({f and f.rule for f in findings}) != 1 or not findings[0]:
                return set()
            causes.append(findings[0])
            return set(faulty.pop())

        blame = state.finder.in_one_batch(state.calls_to_blame(), owners, "the offending value")
        if blame is None:
            return None
        return _in_place_of(symptom, causes[0], blame)

    def _without_objects(self, symptom: PendingFinding) -> PendingFinding | None:
        state, method = self.engine.state, "having no objects"
        blame = state.finder.in_one_batch(state.calls_to_blame(), without_objects, method)
        message = "an image has no objects, and this code looks one up"
        finding = Finding("target-empty", message, certainty="likely")
        return _in_place_of(symptom, finding, blame) if blame else None


def _in_place_of(symptom: PendingFinding, cause: Finding, blame: Attribution) -> PendingFinding:
    shown = symptom.finding
    notes = (*shown.notes, f"It showed as: {shown.message}.")
    finding = replace(cause, severity="error", notes=notes, evidence=shown.evidence)
    return replace(symptom, finding=finding, attribute=lambda: blame)


def _gives(column: _Column, index: NDArray[Any], size: int, classes: int) -> bool:
    """Whether the column holds every entry of the index. Scripts repeat rows, and filter them.

    `classes` is the number that the model states, or 0.
    """
    if not (index >= size).any():
        return False
    is_exact = np.array_equal(column.index, index)
    if column.offset:  # with one more unknown, only an exact match is evidence
        return is_exact and classes in (0, size - column.offset)
    # Classes are small numbers, which many an index holds by chance.
    is_range = len(index) > 1 and np.array_equal(index, np.arange(len(index)))
    is_other_axis = column.role == "class" and classes and size not in (classes, classes + 1)
    if is_range or is_other_axis:
        return is_exact and len(index) > 1 and not (is_range and is_other_axis)
    return bool(np.isin(index, column.index).all())


def _finding(column: _Column, index: NDArray[Any], size: int) -> Finding | None:
    row = int(np.isin(column.index, index[index >= size]).argmax())
    value, cell = float(column.values[row]), int(column.index[row])
    if column.role == "image":
        return None
    if column.role == "class":
        finding = describe_unknown_class(int(value), size - column.offset)
    elif column.role == "pixels" or (column.in_pixels is not None and column.in_pixels[row]):
        message = (
            f"a center of {value:g} pixels is used as 0..1, and falls in cell {cell} of {size}"
        )
        finding = Finding("box-units", message, help="Divide the boxes by the image's size.")
    else:
        message = f"a center at {column.role} = {round(value, 4)} falls in cell {cell} of {size}"
        remedy = (
            f"Cells count from 0. Clamp the cell with .clamp(0, {size - 1}), "
            "and clip the boxes to the image."
        )
        finding = Finding("box-center-on-edge", message, help=remedy)
    is_exact = len(index) > 1 and np.array_equal(column.index, index)
    return replace(finding, certainty="proven" if is_exact else "likely")


def _columns(layout: Layout, size: int) -> Iterator[_Column]:
    batch, objects = layout.detections, layout.objects
    if batch is None or objects is None or all(boxes is None for boxes in batch.boxes()):
        yield from _point_columns(layout, size)
        return
    owners, inference = objects.image, batch.inference(layout.inference)
    yield _Column("image", owners, owners)
    labels = [to_numpy(batch.targets[n].get("labels", ())).ravel() for n in sorted(set(owners))]
    if labels and len(classes := np.concatenate(labels)) == len(owners):
        for offset in (0, *_CLASS_OFFSETS):
            yield _Column("class", classes, owners, offset=offset)
    for name in dict.fromkeys(["cxcywh", *inference.formats]):
        corners = to_xyxy(objects.boxes, name)
        centers = objects.boxes[:, :2] if name == "cxcywh" else box_centers(corners)
        for role, values in zip("xy", centers.T, strict=True):
            if inference.is_relative:
                yield _Column(role, values, owners, size, in_pixels=are_pixels(objects.boxes))
            else:
                yield _Column("pixels", values, owners, size)
                axis = -1 if role == "x" else -2
                sides = {image.shape[axis] for image in batch.images} - {0}
                yield from (_Column(role, values, owners, size / side) for side in sides)


def _point_columns(layout: Layout, size: int) -> Iterator[_Column]:
    """Yield the columns of targets that are only a center, as (x, y) in 0..1."""
    for rows in layout.object_tables():
        table = rows.tensor
        if table.shape[1:] == (2,) and table.is_floating_point() and not table.is_meta:
            points = to_numpy(table)
            if len(points) and not exceeds_relative(points).any() and (points % 1).any():
                for role, values in zip("xy", points.T, strict=True):
                    yield _Column(role, values, rows.owners.numpy(), size)
