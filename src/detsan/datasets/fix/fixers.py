"""How each rule is fixed.

A safe fix guesses nothing, and loses nothing that a detector could learn from. An unsafe one
guesses what was intended, so a person should confirm it.
"""

import os
import posixpath
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain

import numpy as np

from detsan.datasets import Dataset
from detsan.datasets.check.classes import find_variants
from detsan.datasets.check.faults import Fault
from detsan.datasets.check.images import box_reach
from detsan.datasets.check.inspection import Inspection
from detsan.datasets.check.objects import ClippedBoxes, clip_boxes
from detsan.datasets.formats.editing.editor import Editor
from detsan.datasets.formats.editing.edits import Edit, Fix, Move, Rewrite
from detsan.datasets.formats.editing.image_files import without_orientation
from detsan.datasets.formats.yolo.images import exact_replacement
from detsan.datasets.formats.yolo.rows import DIGITS
from detsan.datasets.images.failures import may_be_valid
from detsan.datasets.segmentation import extent_of, parse
from detsan.detection.arrays import Flags, Floats, Integers
from detsan.detection.boxes import BOX_FORMATS, BoxFormat, box_sizes, from_xyxy, to_xyxy
from detsan.detection.targets import MaskSummaries, Objects, check_objects
from detsan.findings import Location

# Until these are fixed, the edges of the annotated image are unknown.
_SIZE_RULES = ("image-size-mismatch", "image-orientation")
_BOXES_TO_TRY = 2000
_ASPECT_TOLERANCE = 0.02  # rounding makes a resized image's x and y scales differ this much


@dataclass(frozen=True)
class FixContext:
    """The inputs of every fix: one inspection of the working copy, and its format's editor."""

    inspection: Inspection
    editor: Editor

    @property
    def dataset(self) -> Dataset:
        return self.inspection.dataset

    @cached_property
    def size_is_known(self) -> Flags:
        """(M,): whether the loaded image is known to have the size that was annotated."""
        known = np.ones(len(self.dataset.images), bool)
        for fault in self.inspection.faults:
            if fault.table == "images" and fault.defect.rule in _SIZE_RULES:
                known[fault.defect.rows] = False
        return known

    def fix(self, fault: Fault, row: int, action: str, edits: Sequence[Edit]) -> Fix:
        """Build a fix for one row of a fault, in either table."""
        rule, reason, dataset = fault.defect.rule, fault.defect.describe(row), self.dataset
        if fault.table == "images":
            place = Location(self.editor.annotation_file(row) or dataset.images.file[row])
            return Fix(rule, action, reason, place, edits, row)
        place = self.editor.copy.relative(dataset.locate_object(row))
        return Fix(rule, action, reason, place, edits, int(dataset.objects.image[row]), row)

    def drop(self, fault: Fault, row: int) -> Fix:
        return replace(self.fix(fault, row, "drop an object", self.editor.drop(row)), drops=True)

    def leave_out(self, rule: str, reason: str, image: int) -> Fix:
        place, edits = Location(self.dataset.images.file[image]), self.editor.leave_out(image)
        return Fix(rule, "leave out an image", reason, place, edits, image, leaves_out=True)


Fixer = Callable[[FixContext, Fault], Iterator[Fix]]


def _drop_objects(context: FixContext, fault: Fault) -> Iterator[Fix]:
    return (context.drop(fault, row) for row in fault.defect.rows.tolist())


def _leave_out_images(context: FixContext, fault: Fault) -> Iterator[Fix]:
    """Leave out the fault's images, unless that would empty a split.

    A whole split has a single cause, such as a download that never ran.
    """
    images = fault.defect.rows
    for members in context.dataset.splits.values():
        if np.isin(members, fault.defect.rows).all():
            images = np.setdiff1d(images, members)
    for image in images.tolist():
        yield context.leave_out(fault.defect.rule, fault.defect.describe(image), image)


def _leave_out_corrupt(context: FixContext, fault: Fault) -> Iterator[Fix]:
    return iter(()) if may_be_valid(fault.defect.why) else _leave_out_images(context, fault)


def _clip(context: FixContext, fault: Fault) -> Iterator[Fix]:
    """Clip boxes to their images. Drop those with too little visible to show an object."""
    dataset, rows = context.dataset, fault.defect.rows
    rows = rows[context.size_is_known[dataset.objects.image[rows]]]
    clipped = clip_boxes(dataset, context.inspection.image_size_hw, rows)
    boxes = _boxes_to_write(clipped)
    usable = clipped.are_usable(fault.defect) & np.isfinite(boxes).all(1)
    for row, box, is_usable in zip(rows.tolist(), boxes, usable, strict=True):
        if is_usable and (edits := context.editor.clip(row, box)):
            yield context.fix(fault, row, "clip an object to its image", edits)
        else:
            yield context.drop(fault, row)


def _boxes_to_write(clipped: ClippedBoxes) -> Floats:
    """Return (N, 4) clipped boxes in the dataset's convention; NaN where nothing is left.

    Along an axis that needed no clipping, the numbers are unchanged, so they are not rewritten.
    """
    original, corners = clipped.original, clipped.corners
    moved = np.abs(corners - original.corners) > 1e-12
    if original.convention.relative:  # round as the file will, so no box crosses the edge again
        corners = np.rint(corners * 10.0**DIGITS) / 10.0**DIGITS
    on_moved_axis = np.tile(moved[:, :2] | moved[:, 2:], 2)
    boxes = np.where(on_moved_axis, from_xyxy(corners, original.convention.format), original.boxes)
    boxes[(box_sizes(corners) <= 0).any(1)] = np.nan
    return boxes


def _drop_polygons(context: FixContext, fault: Fault) -> Iterator[Fix]:
    for row in fault.defect.rows.tolist():
        if edits := context.editor.drop_bad_polygons(row):
            yield context.fix(fault, row, "drop a polygon", edits)
        elif fault.left_out:
            yield context.drop(fault, row)


def _declare_sizes(context: FixContext, fault: Fault) -> Iterator[Fix]:
    unsized = np.isnan(context.dataset.images.declared_size_hw[:, 0]) & context.size_is_known
    for image in fault.defect.rows.tolist():
        if unsized[image] and (size_hw := context.inspection.loaded_size_hw[image]).all():
            yield context.fix(
                fault, image, "fill in a size", context.editor.set_size(image, size_hw)
            )


def _change_formats(context: FixContext, fault: Fault) -> Iterator[Fix]:
    """Keep each image's stem, and so its labels. One whose new name is taken stays as it is."""
    dataset, editor = context.dataset, context.editor
    for image in fault.defect.rows.tolist():
        if not (new := exact_replacement(dataset.image_path(image))):
            continue
        file = dataset.images.file[image]
        target = posixpath.splitext(file)[0] + new.suffix
        if target == file:
            yield context.fix(fault, image, new.action, [Rewrite(file, new.content)])
        elif not os.path.lexists(dataset.root / target):
            edits = [Move(file, target, new.content), *editor.lists.rename_image(image, target)]
            yield context.fix(fault, image, new.action, edits)


SAFE_FIXERS: dict[tuple[str, str], Fixer] = {
    ("images", "annotation-missing"): _declare_sizes,
    ("images", "image-format"): _change_formats,
    ("images", "image-missing"): _leave_out_images,
    ("images", "image-unreadable"): _leave_out_corrupt,
    ("objects", "box-not-finite"): _drop_objects,
    ("objects", "box-degenerate"): _drop_objects,
    ("objects", "box-duplicate"): _drop_objects,
    ("objects", "box-outside-image"): _clip,
    ("objects", "box-center-on-edge"): _clip,
    ("objects", "mask-empty"): _drop_objects,
    ("objects", "polygon-degenerate"): _drop_polygons,
}


def _convert_format(context: FixContext, fault: Fault) -> Iterator[Fix]:
    dataset, expected = context.dataset, context.dataset.convention.format
    rows = fault.defect.rows
    others = [other for other in BOX_FORMATS if other != expected]
    actual = min(
        others, key=partial(_count_faults, context, rows[:: len(rows) // _BOXES_TO_TRY + 1])
    )
    boxes = from_xyxy(to_xyxy(dataset.objects.boxes[rows], actual), expected)
    action = f"convert a box from {actual} to {expected}"
    for row, box in zip(fault.defect.rows.tolist(), boxes, strict=True):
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
    size_hw, images = context.inspection.image_size_hw, context.dataset.objects.image
    action = "convert an object from " + ("pixels to 0..1" if relative else "0..1 to pixels")
    for row in fault.defect.rows.tolist():
        if np.isfinite(size_xy := size_hw[images[row], ::-1]).all():
            edits = context.editor.scale(row, 1 / size_xy if relative else size_xy)
            yield context.fix(fault, row, action, edits)


def _box_from_mask(context: FixContext, fault: Fault) -> Iterator[Fix]:
    for row in fault.defect.rows.tolist():
        if np.isfinite(extent := _extent_of_mask(context, row)).all():
            edits = context.editor.set_box(row, from_xyxy(extent, "xywh"))
            yield context.fix(fault, row, "take a box from its mask", edits)


def _fix_degenerate(context: FixContext, fault: Fault) -> Iterator[Fix]:
    """Take the box from its mask, or sort its corners.

    Some tools save inverted corners when a box is dragged up or to the left.
    """
    yield from _box_from_mask(context, fault)
    box_format = context.dataset.convention.format
    corners = to_xyxy(context.dataset.objects.boxes[fault.defect.rows], box_format)
    ordered = np.sort(corners.reshape(-1, 2, 2), axis=1).reshape(-1, 4)
    has_area = (box_sizes(ordered) > 0).all(1)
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
    for row in fault.defect.rows.tolist():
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
        yield from _drop_objects(context, fault)
        return
    reason = f"classes {min(used)} to {max(used)} are used, off by one from those declared"
    edits = [
        edit
        for row, category in enumerate(objects.category_id.tolist())
        for edit in context.editor.set_class(row, declared.index(category + shifts[0]))
    ]
    # Use one fix for all objects: a partial shift could not be detected later.
    fix = context.fix(
        fault, fault.defect.rows.tolist()[0], f"shift every class by {shifts[0]:+}", edits
    )
    yield replace(fix, reason=reason, image=None, row=None)


def _merge_classes(context: FixContext, fault: Fault) -> Iterator[Fix]:
    """Give objects the common spelling. The rare class stays declared, so no id changes."""
    names, labels = context.dataset.class_names, context.dataset.objects.label
    intended = {variant.label: variant.intended for variant in find_variants(context.dataset)}
    for row in fault.defect.rows.tolist():
        label = intended[labels[row]]
        action = f"merge the class {names[labels[row]]!r} into {names[label]!r}"
        yield context.fix(fault, row, action, context.editor.set_class(row, label))


def _match_sizes(context: FixContext, fault: Fault) -> Iterator[Fix]:
    """Fix an image that was resized after annotation, or whose declared size is wrong."""
    dataset, editor = context.dataset, context.editor
    for image in fault.defect.rows.tolist():
        real_hw, rows = context.inspection.loaded_size_hw[image], dataset.objects_of(image)
        declared_hw = dataset.images.declared_size_hw[image]
        factor_xy = (real_hw / declared_hw)[::-1]
        same_aspect = abs(factor_xy[0] / factor_xy[1] - 1) <= _ASPECT_TOLERANCE
        reach_hw = box_reach(dataset, rows)
        fit_file, fit_declared = (not (reach_hw > size).any() for size in (real_hw, declared_hw))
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
    for image in fault.defect.rows.tolist():
        declared_hw = tuple(dataset.images.declared_size_hw[image])
        content = partial(without_orientation, dataset.image_path(image), declared_hw)
        edits = [Rewrite(dataset.images.file[image], content)]
        yield context.fix(fault, image, "save an image in its annotated orientation", edits)


def _leave_out_unannotated(context: FixContext, fault: Fault) -> Iterator[Fix]:
    """Leave out unannotated images. Notes are about YOLO backgrounds or test images, which stay."""
    unannotated = (context.dataset.images.source[fault.defect.rows] < 0).all()
    if unannotated and fault.defect.severity != "note":
        yield from _leave_out_images(context, fault)


def _leave_out_unusable(context: FixContext, fault: Fault) -> Iterator[Fix]:
    return _leave_out_images(context, fault) if fault.left_out else iter(())


def _leave_out_duplicates(context: FixContext, fault: Fault) -> Iterator[Fix]:
    """Leave out the duplicate in the earlier split, so that scores stay comparable."""
    leak_of = {duplicate: row for row, duplicate in fault.duplicate_of.items()}
    rows = np.array(sorted(leak_of), np.int64)
    defect = replace(
        fault.defect, rows=rows, describe=lambda row: fault.defect.describe(leak_of[row])
    )
    return _leave_out_images(context, replace(fault, defect=defect))


UNSAFE_FIXERS: dict[tuple[str, str], Fixer] = {
    ("images", "annotation-missing"): _leave_out_unannotated,
    ("images", "image-orientation"): _remove_orientation,
    ("images", "image-range"): _leave_out_unusable,
    ("images", "image-size-mismatch"): _match_sizes,
    ("images", "mask-size-mismatch"): _match_sizes,
    ("images", "split-leak"): _leave_out_duplicates,
    ("objects", "annotation-mixed"): _boxes_to_polygons,
    ("objects", "annotation-syntax"): _drop_objects,
    ("objects", "box-degenerate"): _fix_degenerate,
    ("objects", "box-format"): _convert_format,
    ("objects", "box-not-finite"): _box_from_mask,
    ("objects", "box-units"): _convert_units,
    ("objects", "class-name-variant"): _merge_classes,
    ("objects", "label-is-background"): _drop_objects,
    ("objects", "label-out-of-range"): _shift_or_drop_labels,
    ("objects", "mask-box-mismatch"): _refit_single_box,
    ("objects", "mask-size-mismatch"): _drop_objects,
}
