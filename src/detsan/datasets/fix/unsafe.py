"""The unsafe fixes. Each guesses what was intended, so a person should confirm it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import get_args

import numpy as np

from detsan.datasets.check.classes import find_variants
from detsan.datasets.check.faults import Fault
from detsan.datasets.fix.context import FixContext, Fixer, rows_of
from detsan.datasets.fix.edits import Fix, Rewrite
from detsan.datasets.fix.geometry import from_xyxy
from detsan.datasets.fix.images import without_orientation
from detsan.datasets.fix.safe import drop_objects, leave_out_images
from detsan.datasets.segmentation import extent_of, parse
from detsan.detection.targets import BoxFormat, MaskSummaries, Objects, check_objects
from detsan.detection.targets.objects import Floats, Integers, to_xyxy

_BOXES_TO_TRY = 2000
_ASPECT_TOLERANCE = 0.02  # rounding makes a resized image's x and y scales differ this much


def _convert_format(context: FixContext, fault: Fault) -> Iterator[Fix]:
    dataset, expected = context.dataset, context.dataset.convention.format
    rows = fault.defect.rows
    others = [other for other in get_args(BoxFormat) if other != expected]
    actual = min(
        others, key=partial(_count_faults, context, rows[:: len(rows) // _BOXES_TO_TRY + 1])
    )
    boxes = from_xyxy(to_xyxy(dataset.objects.boxes[rows], actual), expected)
    action = f"convert a box from {actual} to {expected}"
    for row, box in zip(rows_of(fault), boxes, strict=True):
        yield context.fix(fault, row, action, context.editor.set_box(row, box))


def _count_faults(context: FixContext, rows: Integers, box_format: BoxFormat) -> int:
    dataset = context.dataset
    objects = Objects(
        dataset.objects.boxes[rows],
        dataset.objects.image[rows],
        context.inspection.image_size_hw,
        replace(dataset.convention, format=box_format),
        masks=MaskSummaries(np.array([_extent_of_mask(context, row) for row in rows])),
    )
    return sum(len(defect.rows) for defect in check_objects(objects))


def _extent_of_mask(context: FixContext, row: int) -> Floats:
    """Return the mask's box in pixels, or NaN. YOLO gets NaN: its box comes from its polygon."""
    try:
        extent = np.array(extent_of(parse(context.dataset.objects.segmentation.raw(row))), float)
    except ValueError:
        extent = np.zeros(4)
    has_area = (extent[2:] > extent[:2]).all() and context.dataset.format == "coco"
    return extent if has_area else np.full(4, np.nan)


def _convert_units(context: FixContext, fault: Fault) -> Iterator[Fix]:
    relative = context.dataset.convention.relative
    action = "convert an object from " + ("pixels to 0..1" if relative else "0..1 to pixels")
    for row in rows_of(fault):
        if np.isfinite(size_xy := context.size_hw[row, ::-1]).all():
            edits = context.editor.scale(row, 1 / size_xy if relative else size_xy)
            yield context.fix(fault, row, action, edits)


def _box_from_mask(context: FixContext, fault: Fault) -> Iterator[Fix]:
    for row in rows_of(fault):
        if np.isfinite(extent := _extent_of_mask(context, row)).all():
            edits = context.editor.set_box(row, from_xyxy(extent[None], "xywh")[0])
            yield context.fix(fault, row, "take a box from its mask", edits)


def _fix_degenerate(context: FixContext, fault: Fault) -> Iterator[Fix]:
    """Take the box from its mask, or sort its corners.

    Some tools save inverted corners when a box is dragged up or to the left.
    """
    yield from _box_from_mask(context, fault)
    box_format = context.dataset.convention.format
    corners = to_xyxy(context.dataset.objects.boxes[fault.defect.rows], box_format)
    ordered = np.sort(corners.reshape(-1, 2, 2), axis=1).reshape(-1, 4)
    has_area = (ordered[:, 2:] > ordered[:, :2]).all(1)
    boxes = from_xyxy(ordered[has_area], box_format)
    for row, box in zip(fault.defect.rows[has_area].tolist(), boxes, strict=True):
        yield context.fix(
            fault, row, "put a box's corners in order", context.editor.set_box(row, box)
        )


def _refit_single_box(context: FixContext, fault: Fault) -> Iterator[Fix]:
    """Take the box from its mask, if it is the only mismatch in its image.

    With several, the masks may be swapped, and new boxes would only hide that.
    """
    mismatches = Counter(context.dataset.objects.image[fault.defect.rows].tolist())
    return (fix for fix in _box_from_mask(context, fault) if mismatches[fix.image] == 1)


def _boxes_to_polygons(context: FixContext, fault: Fault) -> Iterator[Fix]:
    for row in rows_of(fault):
        yield context.fix(
            fault, row, "convert a box to a polygon", context.editor.box_to_polygon(row)
        )


def _shift_or_drop_labels(context: FixContext, fault: Fault) -> Iterator[Fix]:
    """Shift all classes by one if that makes them valid. Otherwise drop the objects."""
    objects, declared = context.dataset.objects, context.dataset.category_ids
    used = set(np.unique(objects.category_id).tolist())
    shifts = [step for step in (-1, 1) if {category + step for category in used} <= set(declared)]
    # A missing category_id is -1 in the table, and must not be shifted to 0.
    if not shifts or min(used) < 0 or len(used) == 1 < len(declared):
        yield from drop_objects(context, fault)
        return
    reason = f"classes {min(used)} to {max(used)} are used, off by one from those declared"
    edits = [
        edit
        for row, category in enumerate(objects.category_id.tolist())
        for edit in context.editor.set_class(row, declared.index(category + shifts[0]))
    ]
    # Use one fix for all objects: a partial shift could not be detected later.
    fix = context.fix(fault, rows_of(fault)[0], f"shift every class by {shifts[0]:+}", edits)
    yield replace(fix, reason=reason, image=None, row=None)


def _merge_classes(context: FixContext, fault: Fault) -> Iterator[Fix]:
    """Give objects the common spelling. The rare class stays declared, so no id changes."""
    names, labels = context.dataset.class_names, context.dataset.objects.label
    intended = {variant.label: variant.intended for variant in find_variants(context.dataset)}
    for row in rows_of(fault):
        label = intended[labels[row]]
        action = f"merge the class {names[labels[row]]!r} into {names[label]!r}"
        yield context.fix(fault, row, action, context.editor.set_class(row, label))


def _match_sizes(context: FixContext, fault: Fault) -> Iterator[Fix]:
    """Fix an image that was resized after annotation, or whose declared size is wrong."""
    dataset, editor = context.dataset, context.editor
    for image in rows_of(fault):
        real_hw, rows = context.inspection.loaded_size_hw[image], dataset.objects_of(image)
        declared_hw = dataset.images.declared_size_hw[image]
        factor_xy = (real_hw / declared_hw)[::-1]
        same_aspect = abs(factor_xy[0] / factor_xy[1] - 1) <= _ASPECT_TOLERANCE
        far_edges_hw = (
            to_xyxy(dataset.objects.boxes[rows], dataset.convention.format)[:, [3, 2]] - 1
        )
        fit_file, fit_declared = (
            not (far_edges_hw > size).any() for size in (real_hw, declared_hw)
        )
        enlarged = fit_declared and factor_xy[0] > 1
        edits = editor.set_size(image, real_hw)
        if dataset.traits.mask_files:
            yield context.fix(
                fault, image, "resize a mask to its image", edits if same_aspect else []
            )
        elif same_aspect and (enlarged or not fit_file):
            if all(scaled := [editor.scale(row, factor_xy) for row in rows]):
                edits += chain.from_iterable(scaled)
                yield context.fix(fault, image, "scale objects to their resized image", edits)
        elif fit_file:
            yield context.fix(fault, image, "correct a declared size", edits)


def _remove_orientation(context: FixContext, fault: Fault) -> Iterator[Fix]:
    dataset = context.dataset
    for image in rows_of(fault):
        declared_hw = tuple(dataset.images.declared_size_hw[image])
        content = partial(without_orientation, dataset.image_path(image), declared_hw)
        edits = [Rewrite(dataset.images.file[image], content)]
        yield context.fix(fault, image, "save an image in its annotated orientation", edits)


def _leave_out_unannotated(context: FixContext, fault: Fault) -> Iterator[Fix]:
    """Leave out unannotated images. Notes are about YOLO backgrounds or test images, which stay."""
    unannotated = (context.dataset.images.source[fault.defect.rows] < 0).all()
    if unannotated and fault.defect.severity != "note":
        yield from leave_out_images(context, fault)


def _leave_out_unusable(context: FixContext, fault: Fault) -> Iterator[Fix]:
    return leave_out_images(context, fault) if fault.left_out else iter(())


def _leave_out_duplicates(context: FixContext, fault: Fault) -> Iterator[Fix]:
    """Leave out the duplicate in the earlier split, so that scores stay comparable."""
    leak_of = {duplicate: row for row, duplicate in fault.duplicate_of.items()}
    rows = np.array(sorted(leak_of), np.int64)
    defect = replace(
        fault.defect, rows=rows, describe=lambda row: fault.defect.describe(leak_of[row])
    )
    return leave_out_images(context, replace(fault, defect=defect))


UNSAFE_FIXERS: dict[tuple[str, str], Fixer] = {
    ("images", "annotation-missing"): _leave_out_unannotated,
    ("images", "image-orientation"): _remove_orientation,
    ("images", "image-range"): _leave_out_unusable,
    ("images", "image-size-mismatch"): _match_sizes,
    ("images", "mask-size-mismatch"): _match_sizes,
    ("images", "split-leak"): _leave_out_duplicates,
    ("objects", "annotation-mixed"): _boxes_to_polygons,
    ("objects", "annotation-syntax"): drop_objects,
    ("objects", "box-degenerate"): _fix_degenerate,
    ("objects", "box-format"): _convert_format,
    ("objects", "box-not-finite"): _box_from_mask,
    ("objects", "box-units"): _convert_units,
    ("objects", "class-name-variant"): _merge_classes,
    ("objects", "label-is-background"): drop_objects,
    ("objects", "label-out-of-range"): _shift_or_drop_labels,
    ("objects", "mask-box-mismatch"): _refit_single_box,
    ("objects", "mask-size-mismatch"): drop_objects,
}
