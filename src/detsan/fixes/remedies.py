"""The safe fixes: those that lose nothing a detector could learn from, and guess nothing."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from detsan.fixes.edits import Fix
from detsan.fixes.geometry import clip_boxes
from detsan.fixes.survey import Remedy, Survey, rows_of
from detsan.lint.faults import Fault


def drop_objects(survey: Survey, fault: Fault) -> Iterator[Fix]:
    return (survey.drop(fault, row) for row in rows_of(fault))


def leave_out_images(survey: Survey, fault: Fault) -> Iterator[Fix]:
    """A split that would lose every image has one cause, such as a download that never ran."""
    images = fault.defect.rows
    for members in survey.dataset.splits.values():
        if np.isin(members, fault.defect.rows).all():
            images = np.setdiff1d(images, members)
    for image in images.tolist():
        yield survey.leave_out(fault.defect.rule, fault.defect.describe(image), image)


def _clip(survey: Survey, fault: Fault) -> Iterator[Fix]:
    """A box with little or nothing in view is astray, and its sliver would show no object."""
    dataset, rows = survey.dataset, fault.defect.rows[survey.framed[fault.defect.rows]]
    clipped = clip_boxes(dataset.objects.boxes[rows], dataset.convention, survey.size_hw[rows])
    astray = fault.left_out and fault.defect.rule == "box-outside-image"
    for row, box in zip(rows.tolist(), clipped, strict=True):
        if astray or np.isnan(box).any() or not (edits := survey.editor.clip(row, box)):
            yield survey.drop(fault, row)
        else:
            fix = survey.fix(fault, row, "clip an object to its image", edits)
            yield replace(fix, reason=fix.reason.partition("; detsan")[0])


def _drop_polygons(survey: Survey, fault: Fault) -> Iterator[Fix]:
    for row in rows_of(fault):
        if edits := survey.editor.drop_bad_polygons(row):
            yield survey.fix(fault, row, "drop a polygon", edits)
        else:
            yield survey.drop(fault, row)


REMEDIES: dict[tuple[str, str], Remedy] = {
    ("images", "image-missing"): leave_out_images,
    ("images", "image-unreadable"): leave_out_images,
    ("objects", "box-not-finite"): drop_objects,
    ("objects", "box-degenerate"): drop_objects,
    ("objects", "box-duplicate"): drop_objects,
    ("objects", "box-outside-image"): _clip,
    ("objects", "box-center-on-edge"): _clip,
    ("objects", "mask-empty"): drop_objects,
    ("objects", "polygon-degenerate"): _drop_polygons,
}
