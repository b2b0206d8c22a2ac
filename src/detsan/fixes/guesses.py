"""The unsafe fixes: the likeliest meaning of a fault, which only a person can confirm."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from typing import get_args

import numpy as np

from detsan.datasets.pixels import annotated_size, opened, orientation_of
from detsan.datasets.segmentation import extent_of, parse
from detsan.fixes.edits import Fix, Rewrite
from detsan.fixes.geometry import from_xyxy
from detsan.fixes.pictures import without_orientation
from detsan.fixes.remedies import drop_objects, leave_out_images
from detsan.fixes.survey import Remedy, Survey, rows_of
from detsan.lint.faults import Fault
from detsan.targets import BoxFormat, MaskSummaries, Objects, judge_objects
from detsan.targets.objects import Floats, Integers, to_xyxy

_BOXES_TO_TRY = 2000
_SAME_SHAPE = 0.02  # the most by which two scales of one picture differ, by rounding


def _convert_format(survey: Survey, fault: Fault) -> Iterator[Fix]:
    dataset, expected = survey.dataset, survey.dataset.convention.format
    rows = fault.defect.rows
    others = [other for other in get_args(BoxFormat) if other != expected]
    actual = min(
        others, key=partial(_count_faults, survey, rows[:: len(rows) // _BOXES_TO_TRY + 1])
    )
    boxes = from_xyxy(to_xyxy(dataset.objects.boxes[rows], actual), expected)
    action = f"convert a box from {actual} to {expected}"
    for row, box in zip(rows_of(fault), boxes, strict=True):
        yield survey.fix(fault, row, action, survey.editor.set_box(row, box))


def _count_faults(survey: Survey, rows: Integers, box_format: BoxFormat) -> int:
    dataset = survey.dataset
    objects = Objects(
        dataset.objects.boxes[rows],
        dataset.objects.image[rows],
        survey.inspection.image_size_hw,
        replace(dataset.convention, format=box_format),
        masks=MaskSummaries(np.array([_extent_of_mask(survey, row) for row in rows])),
    )
    return sum(len(defect.rows) for defect in judge_objects(objects))


def _extent_of_mask(survey: Survey, row: int) -> Floats:
    """In pixels; NaN where there is none to go by. A YOLO polygon is its own box."""
    try:
        extent = np.array(extent_of(parse(survey.dataset.objects.segmentation.raw(row))), float)
    except ValueError:
        extent = np.zeros(4)
    solid = (extent[2:] > extent[:2]).all() and survey.dataset.format == "coco"
    return extent if solid else np.full(4, np.nan)


def _convert_units(survey: Survey, fault: Fault) -> Iterator[Fix]:
    relative = survey.dataset.convention.relative
    action = "convert an object from " + ("pixels to 0..1" if relative else "0..1 to pixels")
    for row in rows_of(fault):
        if np.isfinite(size_xy := survey.size_hw[row, ::-1]).all():
            edits = survey.editor.scale(row, 1 / size_xy if relative else size_xy)
            yield survey.fix(fault, row, action, edits)


def _box_from_mask(survey: Survey, fault: Fault) -> Iterator[Fix]:
    for row in rows_of(fault):
        if np.isfinite(extent := _extent_of_mask(survey, row)).all():
            edits = survey.editor.set_box(row, from_xyxy(extent[None], "xywh")[0])
            yield survey.fix(fault, row, "take a box from its mask", edits)


def _refit_lone_box(survey: Survey, fault: Fault) -> Iterator[Fix]:
    """Where an image has several, its masks may be swapped, and new boxes would only hide that."""
    misfits = Counter(survey.dataset.objects.image[fault.defect.rows].tolist())
    return (fix for fix in _box_from_mask(survey, fault) if misfits[fix.image] == 1)


def _outline_boxes(survey: Survey, fault: Fault) -> Iterator[Fix]:
    for row in rows_of(fault):
        yield survey.fix(fault, row, "make a polygon of a box", survey.editor.outline(row))


def _settle_labels(survey: Survey, fault: Fault) -> Iterator[Fix]:
    """Classes that were counted from the wrong number are all shifted. Strays are dropped."""
    objects, declared = survey.dataset.objects, survey.dataset.category_ids
    used = set(np.unique(objects.category_id).tolist())
    shifts = [step for step in (-1, 1) if {category + step for category in used} <= set(declared)]
    # A missing category_id is -1 in the table, and is not one below 0.
    if not shifts or min(used) < 0 or len(used) == 1 < len(declared):
        yield from drop_objects(survey, fault)
        return
    reason = (
        f"objects have the classes {min(used)} to {max(used)}, not {declared[0]} to {declared[-1]}"
    )
    shift = replace(fault, defect=replace(fault.defect, describe=lambda _: reason))
    action = f"shift every class by {shifts[0]:+}"
    fixes = []
    for row, category in enumerate(objects.category_id.tolist()):
        edits = survey.editor.set_class(row, declared.index(category + shifts[0]))
        fixes.append(survey.fix(shift, row, action, edits))
    # All or none: half a shift could never be found again.
    yield replace(
        fixes[0], edits=[edit for fix in fixes for edit in fix.edits], image=None, row=None
    )


def _merge_classes(survey: Survey, fault: Fault) -> Iterator[Fix]:
    names, labels = survey.dataset.class_names, survey.dataset.objects.label
    rare = set(labels[fault.defect.rows].tolist())
    by_use = [label for label, _ in Counter(labels[labels >= 0].tolist()).most_common()]
    usual = {_bare(names[label]): label for label in reversed(by_use) if label not in rare}
    nearest = {label: get_close_matches(_bare(names[label]), usual, n=1) for label in rare}
    for row in rows_of(fault):
        for label in (usual[name] for name in nearest[labels[row]]):
            action = f"merge the class {names[labels[row]]!r} into {names[label]!r}"
            yield survey.fix(fault, row, action, survey.editor.set_class(row, label))


def _bare(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))


def _settle_size(survey: Survey, fault: Fault) -> Iterator[Fix]:
    """If the boxes fit the file, its declared size is wrong. If not, the picture was resized."""
    dataset, editor = survey.dataset, survey.editor
    for image in rows_of(fault):
        real_hw, rows = _real_size(survey, image), dataset.objects_of(image)
        factor_xy = (real_hw / dataset.images.declared_size_hw[image])[::-1]
        resized = abs(factor_xy[0] / factor_xy[1] - 1) <= _SAME_SHAPE
        far = to_xyxy(dataset.objects.boxes[rows], dataset.convention.format)[:, 2:]
        edits = editor.set_size(image, real_hw)
        if dataset.format == "masks":
            yield survey.fix(fault, image, "resize a mask to its image", edits if resized else [])
        elif not (far > real_hw[::-1] + 1).any() and not (resized and factor_xy[0] > 1):
            yield survey.fix(fault, image, "correct a declared size", edits)
        elif resized and all(scaled := [editor.scale(row, factor_xy) for row in rows] or [edits]):
            edits += [edit for of_object in scaled[: len(rows)] for edit in of_object]
            yield survey.fix(fault, image, "scale objects to their resized image", edits)


def _real_size(survey: Survey, image: int) -> Integers:
    with opened(survey.dataset.image_path(image)) as picture:
        stored_hw = (picture.height, picture.width)
        return np.array(annotated_size(stored_hw, orientation_of(picture), None)[0])


def _remove_orientation(survey: Survey, fault: Fault) -> Iterator[Fix]:
    dataset = survey.dataset
    for image in rows_of(fault):
        declared_hw = tuple(dataset.images.declared_size_hw[image])
        content = partial(without_orientation, dataset.image_path(image), declared_hw)
        edits = [Rewrite(dataset.images.file[image], content)]
        yield survey.fix(fault, image, "encode an image anew, as it was annotated", edits)


def _leave_out_unannotated(survey: Survey, fault: Fault) -> Iterator[Fix]:
    """A note is of a background in YOLO, or of a test image: both belong where they are."""
    unannotated = (survey.dataset.images.source[fault.defect.rows] < 0).all()
    if unannotated and fault.defect.severity != "note":
        yield from leave_out_images(survey, fault)


GUESSES: dict[tuple[str, str], Remedy] = {
    ("images", "annotation-missing"): _leave_out_unannotated,
    ("images", "image-orientation"): _remove_orientation,
    ("images", "image-range"): leave_out_images,
    ("images", "image-size-mismatch"): _settle_size,
    ("images", "mask-size-mismatch"): _settle_size,
    ("objects", "annotation-mixed"): _outline_boxes,
    ("objects", "annotation-syntax"): drop_objects,
    ("objects", "box-degenerate"): _box_from_mask,
    ("objects", "box-format"): _convert_format,
    ("objects", "box-not-finite"): _box_from_mask,
    ("objects", "box-units"): _convert_units,
    ("objects", "class-name-variant"): _merge_classes,
    ("objects", "label-is-background"): drop_objects,
    ("objects", "label-out-of-range"): _settle_labels,
    ("objects", "mask-box-mismatch"): _refit_lone_box,
    ("objects", "mask-size-mismatch"): drop_objects,
}
