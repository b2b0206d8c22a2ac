"""The safe fixes. They guess nothing, and lose nothing that a detector could learn from."""

import os
import posixpath
from collections.abc import Iterator

import numpy as np

from detsan.datasets.check.clipping import clip_boxes
from detsan.datasets.check.faults import Fault
from detsan.datasets.fix.context import FixContext, Fixer, rows_of
from detsan.datasets.fix.edits import Fix, Move, Rewrite
from detsan.datasets.fix.geometry import boxes_to_write
from detsan.datasets.fix.image_formats import exact_replacement
from detsan.datasets.images.failures import may_be_valid


def drop_objects(context: FixContext, fault: Fault) -> Iterator[Fix]:
    return (context.drop(fault, row) for row in rows_of(fault))


def leave_out_images(context: FixContext, fault: Fault) -> Iterator[Fix]:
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
    return iter(()) if may_be_valid(fault.defect.why) else leave_out_images(context, fault)


def _clip(context: FixContext, fault: Fault) -> Iterator[Fix]:
    """Clip boxes to their images. Drop those with too little visible to show an object."""
    dataset, rows = context.dataset, fault.defect.rows
    rows = rows[context.size_is_known[dataset.objects.image[rows]]]
    clipped = clip_boxes(dataset, context.inspection.image_size_hw, rows)
    boxes = boxes_to_write(clipped)
    usable = clipped.are_usable(fault.defect) & np.isfinite(boxes).all(1)
    for row, box, is_usable in zip(rows.tolist(), boxes, usable, strict=True):
        if is_usable and (edits := context.editor.clip(row, box)):
            yield context.fix(fault, row, "clip an object to its image", edits)
        else:
            yield context.drop(fault, row)


def _drop_polygons(context: FixContext, fault: Fault) -> Iterator[Fix]:
    for row in rows_of(fault):
        if edits := context.editor.drop_bad_polygons(row):
            yield context.fix(fault, row, "drop a polygon", edits)
        elif fault.left_out:
            yield context.drop(fault, row)


def _declare_sizes(context: FixContext, fault: Fault) -> Iterator[Fix]:
    unsized = np.isnan(context.dataset.images.declared_size_hw[:, 0]) & context.size_is_known
    for image in rows_of(fault):
        if unsized[image] and (size_hw := context.inspection.loaded_size_hw[image]).all():
            yield context.fix(
                fault, image, "fill in a size", context.editor.set_size(image, size_hw)
            )


def _change_formats(context: FixContext, fault: Fault) -> Iterator[Fix]:
    """Keep each image's stem, and so its labels. One whose new name is taken stays as it is."""
    dataset, editor = context.dataset, context.editor
    for image in rows_of(fault):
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
    ("images", "image-missing"): leave_out_images,
    ("images", "image-unreadable"): _leave_out_corrupt,
    ("objects", "box-not-finite"): drop_objects,
    ("objects", "box-degenerate"): drop_objects,
    ("objects", "box-duplicate"): drop_objects,
    ("objects", "box-outside-image"): _clip,
    ("objects", "box-center-on-edge"): _clip,
    ("objects", "mask-empty"): drop_objects,
    ("objects", "polygon-degenerate"): _drop_polygons,
}
