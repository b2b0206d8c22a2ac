"""Applies the rules in `targets` to a dataset's objects, and clips boxes to their images."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from detsan.datasets import Dataset
from detsan.datasets.check.faults import Fault, Purpose, kept_rows
from detsan.datasets.check.segmentations import MaskScan, mixed_kinds
from detsan.datasets.segmentation import parse
from detsan.datasets.table import NO_ID
from detsan.datasets.text import names_background
from detsan.detection.arrays import Flags, Floats, Integers
from detsan.detection.boxes import box_sizes
from detsan.detection.targets import Classes, Defect, MaskSummaries, Objects, check_objects
from detsan.findings import counted
from detsan.findings.wording import numbers

# Never errors: valid data can break these, as when a thin mask and its box are drawn separately.
_NEVER_ERRORS = ("mask-box-mismatch", "box-duplicate", "box-center-on-edge")
# Matching keeps about nine objects-by-anchors matrices: 14 GB at this count and 200,000 anchors.
_MAX_OBJECTS_PER_IMAGE = 2_000

_MAX_PX = 0.5  # between the edges of two boxes that differ only by rounding
_MAX_SHARE = 0.02  # of the box's shorter side, so that tiny neighbors are not duplicates
_UNKNOWN_SIDE = 1000.0  # for relative boxes in an image whose size was not read
_MAX_LAG = 16  # how far apart in sorted order duplicates are looked for

# A box often covers a whole object that is partly outside the image. If less than this share of
# the box is inside, the box is probably in the wrong place.
_MIN_VISIBLE_SHARE = 0.25
_SHARE_DECIMALS = 9  # so that floating-point noise cannot put an exact quarter under the limit

# For rotated boxes, as shares of their extent. People draw the four corners freely in some tools.
_MAX_SKEW, _MIN_TURN = 0.15, 0.005


def check_annotations(dataset: Dataset, size_hw: Floats, purpose: Purpose) -> list[Fault]:
    """Check the boxes, labels and masks against these image sizes."""
    count, faults, extent_xyxy = len(dataset.objects), list[Fault](), None
    # With mask files, boxes are computed from the masks, so the two cannot disagree.
    has_separate_masks = dataset.has_masks and not dataset.traits.mask_files
    if has_separate_masks and purpose != "boxes":
        scan = MaskScan(dataset, size_hw)
        faults, extent_xyxy = list(scan.faults()), scan.extent_xyxy
    # Most boxes are computed from masks, so do not also report the box of an invalid mask.
    to_check = kept_rows(faults, "objects", count)
    for rows in _sources_of_one_convention(dataset):
        faults += _check_rows(dataset, rows[to_check[rows]], size_hw, extent_xyxy)
    faults.append(_rounded_duplicates(dataset, size_hw, kept_rows(faults, "objects", count)))
    if has_separate_masks:
        faults += mixed_kinds(dataset, kept_rows(faults, "objects", count), purpose)
    return [*faults, _crowded(dataset)]


def _check_rows(
    dataset: Dataset, rows: Integers, size_hw: Floats, extent_xyxy: Floats | None
) -> Iterator[Fault]:
    objects = Objects(
        boxes=_by_column(dataset.objects.boxes, rows),
        image=dataset.objects.image[rows],
        image_size_hw=size_hw,
        convention=dataset.convention,
        labels=dataset.objects.label[rows],
        masks=None if extent_xyxy is None else MaskSummaries(_by_column(extent_xyxy, rows)),
    )
    for defect in check_objects(objects, _classes(dataset)):
        defect = _in_table(defect, rows)
        if defect.rule == "box-outside-image":
            yield from _outside(dataset, defect, size_hw)
        elif defect.rule == "label-out-of-range":
            yield Fault(_undeclared_class(dataset, defect), "objects")
        elif defect.rule == "box-duplicate" and extent_xyxy is not None:
            yield Fault(replace(defect, rows=_with_same_mask(dataset, defect.rows)), "objects")
        else:
            certain = defect.certainty == "proven" and defect.rule not in _NEVER_ERRORS
            fault = Fault(defect, "objects")
            yield fault.as_error_if_left_out() if certain else fault


def _by_column(values: Floats, rows: Integers) -> Floats:
    """Copy rows in column-major order, which is much faster for rules that work by column."""
    return np.asfortranarray(values.take(rows, axis=0))


def _sources_of_one_convention(dataset: Dataset) -> Iterator[Integers]:
    """Yield groups of rows that share a box convention.

    A file of many images is a separate export. With one file per image, a file has too few boxes to
    detect a wrong format, so all rows are one group.
    """
    if dataset.traits.file_per_image:
        yield np.arange(len(dataset.objects))
        return
    for source in range(len(dataset.sources)):
        yield np.flatnonzero(dataset.objects.source == source)


def _classes(dataset: Dataset) -> Classes:
    # YOLO has no background label, so its class 0 is a class under any name.
    first_is_zero = dataset.format == "coco" and dataset.category_ids[:1] == (0,)
    background = first_is_zero and names_background(dataset.class_names[0])
    return Classes(len(dataset.class_names), background)


def _in_table(defect: Defect, rows: Integers) -> Defect:
    """Convert a defect's rows from positions in `rows` to rows of the whole table."""
    return replace(
        defect,
        rows=rows[defect.rows],
        describe=lambda row: defect.describe(int(np.searchsorted(rows, row))),
    )


def _outside(dataset: Dataset, defect: Defect, size_hw: Floats) -> Iterator[Fault]:
    """Split boxes that cross the image edge into those to clip and those to leave out."""
    is_rotated = _are_rotated_at_edge(dataset, defect.rows, size_hw)
    note = replace(
        defect,
        rows=defect.rows[is_rotated],
        describe=lambda _: "a rotated box has a corner outside its image",
        severity="note",
        why="That is usual for an object at the edge. detsan clips it for training.",
        help="Nothing needs to change, unless your trainer refuses such corners.",
    )
    # In YOLO the corners are the label, and a clipped box would no longer have four.
    yield Fault(note, "objects", left_out=False, fixable=dataset.format != "yolo")
    defect = replace(defect, rows=defect.rows[~is_rotated])
    usable = clip_boxes(dataset, size_hw, defect.rows).are_usable(defect)
    kept, lost = (replace(defect, rows=defect.rows[which]) for which in (usable, ~usable))
    if defect.severity == "note":
        # A tiny box within the rounding tolerance may have nothing left after clipping.
        message = "a box is just outside its image, and none of it is visible"
        yield Fault(kept, "objects", left_out=False)
        yield Fault(Defect(defect.rule, lost.rows, lambda _: message), "objects")
    else:
        yield Fault(lost, "objects").as_error_if_left_out()
        yield Fault(kept, "objects", left_out=False, handling="detsan clips it")


def _are_rotated_at_edge(dataset: Dataset, rows: Integers, size_hw: Floats) -> Flags:
    """Flag the objects that are rotated boxes with their center inside the image.

    Any parallelogram counts, since that is what a rotated box becomes when its image is stretched.
    """
    corners, masks = np.full((len(rows), 4, 2), np.nan), dataset.objects.segmentation
    for n in np.flatnonzero(masks.lengths[rows]).tolist():
        with suppress(TypeError, ValueError):  # any other mask
            (points,) = np.array(parse(masks.raw(rows[n])), float).reshape(1, -1, 2)
            is_closed = len(points) == 5 and (points[0] == points[4]).all()
            corners[n] = (points[:4] if is_closed else points).reshape(4, 2)
    sides = np.ptp(corners, axis=1)
    skew = np.abs(corners[:, 0] + corners[:, 2] - corners[:, 1] - corners[:, 3]) / sides
    edges = np.abs(corners - np.roll(corners, 1, axis=1)) / sides[:, None]
    is_turned = edges.min(2).max(1) > _MIN_TURN
    centers = corners.mean(1)
    limit = 1 if dataset.convention.relative else size_hw[dataset.objects.image[rows], ::-1]
    is_inside = ((centers > 0) & ~(centers >= limit)).all(1)
    return np.asarray((skew <= _MAX_SKEW).all(1) & is_turned & is_inside)


def _with_same_mask(dataset: Dataset, rows: Integers) -> Integers:
    """Keep the duplicates whose masks are equal too. Two crossing objects may share a box."""
    objects, firsts = dataset.objects, dict[tuple[int, int, bytes, bytes], int]()
    for row in np.flatnonzero(np.isin(objects.image, objects.image[rows])).tolist():
        shape = objects.boxes[row].tobytes(), objects.segmentation.raw(row)
        firsts.setdefault((objects.image[row], objects.label[row], *shape), row)
    return np.setdiff1d(rows, list(firsts.values()))


def _crowded(dataset: Dataset) -> Fault:
    counts = np.bincount(dataset.objects.image[~dataset.objects.crowd])
    rows = np.flatnonzero(counts > _MAX_OBJECTS_PER_IMAGE)
    defect = Defect(
        "image-crowded", rows, lambda row: f"an image has {counted(counts[row], 'object')}"
    )
    return Fault(defect, "images")


def _undeclared_class(dataset: Dataset, defect: Defect) -> Defect:
    """Describe the defect with the file's category ids, not the model's labels."""
    ids = dataset.category_ids
    consecutive = bool(ids) and ids[-1] - ids[0] + 1 == len(ids)
    known = f"the classes are {ids[0]} to {ids[-1]}" if consecutive else "no class has that id"

    def describe(row: int) -> str:
        category = dataset.objects.category_id[row]
        if category == NO_ID and dataset.format == "coco":
            return "an annotation's category_id is missing, or not among the categories"
        return f"an object has class {category}, but {known}"

    advice = "Declare the class, or correct the object's class."
    return replace(defect, describe=describe, help=advice)


def _rounded_duplicates(dataset: Dataset, size_hw: Floats, valid: Flags) -> Fault:
    """Report the later of two valid objects with one class and nearly the same box and mask."""
    table, duplicates = dataset.objects, set[int]()
    sides_hw = np.nan_to_num(size_hw, nan=_UNKNOWN_SIDE)
    corners = dataset.boxes_in(sides_hw).pixels_xyxy
    # Duplicates are then neighbors, except for the rare box whose edges have the same weighted sum.
    key = table.image * 1e6 + corners @ (0.1, 0.2, 0.3, 0.4)
    order = np.flatnonzero(valid)
    order = order[np.argsort(key[order], kind="stable")]
    key = key[order]
    close = np.flatnonzero(np.diff(key) <= _MAX_PX)
    for lag in range(1, _MAX_LAG):
        close = close[close + lag < len(key)]
        close = close[key[close + lag] - key[close] <= _MAX_PX]
        ones, others = order[close], order[close + lag]
        shorter = box_sizes(corners[ones]).min(1)
        tolerance = np.minimum(_MAX_PX, _MAX_SHARE * shorter)
        same = np.abs(corners[ones] - corners[others]).max(1) <= tolerance
        for column in (table.image, table.label, table.crowd):
            same &= column[ones] == column[others]
        pairs = zip(ones[same].tolist(), others[same].tolist(), strict=True)
        duplicates |= {max(pair) for pair in pairs if _masks_agree(dataset, sides_hw, *pair)}

    def describe(row: int) -> str:
        return f"box {numbers(table.boxes[row])} appears twice, with different rounding"

    return Fault(
        Defect("box-duplicate", np.array(sorted(duplicates), np.int64), describe), "objects"
    )


def _masks_agree(dataset: Dataset, sides_hw: Floats, one: int, other: int) -> bool:
    """Return whether two polygons match point by point. Crossing objects may share a box."""
    first, second = map(dataset.objects.segmentation.raw, (one, other))
    if first == second:
        return True
    scale = sides_hw[dataset.objects.image[one]].max() if dataset.convention.relative else 1
    try:
        a, b = (np.array(parse(mask), float) for mask in (first, second))
    except (TypeError, ValueError):  # RLE, no mask, or several polygons of different lengths
        return False
    return a.shape == b.shape and bool((np.abs(a - b) * scale <= _MAX_PX).all())


@dataclass(frozen=True)
class ClippedBoxes:
    """Boxes clipped to their images. `check`, training and `fix` all use these, so they agree."""

    original: Objects
    corners: Floats  # (N, 4) xyxy after clipping, in the dataset's own units

    @property
    def pixels_xyxy(self) -> Floats:
        return self.original.in_pixels(self.corners)

    def are_usable(self, defect: Defect) -> Flags:
        """Flag the boxes that are still usable after clipping. `defect` is why they are clipped.

        If it is a note, they are outside only by a rounding error, so any visible part is enough.
        """
        share = (box_sizes(self.corners) / box_sizes(self.original.corners)).prod(1)
        if defect.severity == "note":
            return np.asarray(share > 0)
        return np.asarray(share.round(_SHARE_DECIMALS) >= _MIN_VISIBLE_SHARE)


def clip_boxes(
    dataset: Dataset, image_size_hw: Floats, rows: Integers | slice = slice(None)
) -> ClippedBoxes:
    """Clip these objects' boxes to (M, 2) image sizes. A size of NaN sets no upper limit."""
    objects = dataset.boxes_in(image_size_hw, rows)
    limit = 1 if dataset.convention.relative else objects.canvas_xyxy
    return ClippedBoxes(objects, np.fmin(objects.corners.clip(0), limit))
