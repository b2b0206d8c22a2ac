"""Rules that judge each box by itself."""

from collections.abc import Iterator

import numpy as np

from detsan.findings.wording import numbers
from detsan.targets.defect import Defect
from detsan.targets.objects import Flags, Floats, Objects

# Exporters round, and VOC counts pixels from 1, so boxes often pass the edge by a pixel or so.
_ROUNDING_PX = 2.0
_ROUNDING_SHARE = 0.005
_FLOAT_NOISE_PX = 0.01
_FEW = 64  # up to here, a set is quicker than NumPy


def name_box(objects: Objects, row: int) -> str:
    return f"box {numbers(objects.boxes[row])}"


def not_finite(objects: Objects, unexplained: Flags) -> Iterator[Defect]:
    finite = np.isfinite(objects.boxes)
    if not finite.all():
        rows = np.flatnonzero(unexplained & ~finite.all(1))
        yield Defect("box-not-finite", rows, lambda row: f"{name_box(objects, row)} is not finite")


def degenerate(objects: Objects, unexplained: Flags) -> Iterator[Defect]:
    sizes = objects.corners[:, 2:] - objects.corners[:, :2]
    rows = np.flatnonzero(unexplained & ((sizes[:, 0] <= 0) | (sizes[:, 1] <= 0)))

    def describe(row: int) -> str:
        side = 0 if sizes[row, 0] <= 0 else 1
        return f"{name_box(objects, row)} has a {('width', 'height')[side]} of {sizes[row, side]:g}"

    if len(rows):
        yield Defect("box-degenerate", rows, describe)


def centre_on_edge(objects: Objects, unexplained: Flags) -> Iterator[Defect]:
    if not (objects.convention.relative and objects.convention.format == "cxcywh"):
        return
    centres = objects.boxes[:, :2]
    touches_image = ((objects.corners[:, :2] < 1) & (objects.corners[:, 2:] > 0)).all(1)
    rows = np.flatnonzero(unexplained & touches_image & ((centres <= 0) | (centres >= 1)).any(1))
    if len(rows):
        yield Defect(
            "box-center-on-edge",
            rows,
            lambda row: f"{name_box(objects, row)} has its centre on or past the image's edge",
        )


def overshoot(objects: Objects, corners: Floats) -> tuple[Floats, Floats]:
    """How far each box passes its image, and how far rounding explains, both in pixels.

    Relative boxes in an image of unknown size are measured as if it were 1,000 pixels wide.
    Other such boxes can only pass the top or the left.
    """
    canvas = objects.canvas_xyxy[:, :2]
    if objects.convention.relative:
        canvas = np.where(np.isnan(canvas), 1000.0, canvas)
        corners = corners * np.tile(canvas, 2)
    past = np.fmax(-corners[:, :2], corners[:, 2:] - canvas)
    allowed = np.fmax(_ROUNDING_PX, _ROUNDING_SHARE * np.fmax(canvas[:, 0], canvas[:, 1]))
    return np.fmax(past[:, 0], past[:, 1]), allowed


def outside_image(objects: Objects, unexplained: Flags) -> Iterator[Defect]:
    past, allowed = overshoot(objects, objects.corners)
    outside = unexplained & (past > _FLOAT_NOISE_PX)
    if not outside.any():
        return

    def describe(row: int) -> str:
        height, width = objects.image_size_hw[objects.image[row]]
        if np.isnan(width):
            return f"{name_box(objects, row)} reaches past its image"
        return (
            f"{name_box(objects, row)} reaches {past[row]:.4g} px "
            f"past its {width:g} x {height:g} image"
        )

    if len(far := np.flatnonzero(outside & (past > allowed))):
        yield Defect("box-outside-image", far, describe)
    if len(near := np.flatnonzero(outside & (past <= allowed))):
        yield Defect(
            "box-outside-image",
            near,
            describe,
            severity="note",
            why="This much is rounding, and does no harm.",
            help="Clip boxes to the image if a library refuses them.",
        )


def duplicates(objects: Objects, unexplained: Flags) -> Iterator[Defect]:
    """Each later copy of an object: the same image, label and box, and the same mask extent."""
    count = len(objects.boxes)
    if count <= _FEW and len(set(map(tuple, objects.boxes.tolist()))) == count:
        return
    candidates = np.flatnonzero(unexplained)
    if len(candidates) < 2:
        return
    # Sorting one mixed key is far quicker than sorting by every column, and leaves few to compare.
    key = objects.boxes @ (1.0, np.pi, np.e, np.sqrt(2)) + objects.image * 104729.1
    order = candidates[np.argsort(key[candidates], kind="stable")]
    key = key[order]
    tied = key[1:] - key[:-1] <= 1e-13 * np.abs(key[1:])
    if not tied.any():
        return
    suspects = np.union1d(order[1:][tied], order[:-1][tied])
    columns = [objects.image[suspects], objects.boxes[suspects]]
    if objects.labels is not None:
        columns.append(objects.labels[suspects])
    if objects.masks is not None:
        columns.append(np.nan_to_num(objects.masks.extent_xyxy[suspects]))
    _, firsts = np.unique(np.column_stack(columns), axis=0, return_index=True)
    if len(rows := np.delete(suspects, firsts)):
        yield Defect("box-duplicate", rows, lambda row: f"{name_box(objects, row)} is given twice")
