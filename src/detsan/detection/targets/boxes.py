"""Rules that check each box on its own."""

from collections.abc import Iterator

import numpy as np

from detsan.detection.arrays import Flags, Floats
from detsan.detection.boxes import box_sizes
from detsan.detection.targets.objects import Defect, Objects

# Exporters round, and VOC counts pixels from 1, so boxes often cross the edge by about a pixel.
_ROUNDING_PX = 2.0
_ROUNDING_SHARE = 0.005
_FLOAT_NOISE_PX = 0.01
_MAX_BOXES_FOR_SET = 64  # up to this many boxes, a Python set is faster than NumPy


def not_finite(objects: Objects, unexplained: Flags) -> Iterator[Defect]:
    finite = np.isfinite(objects.boxes)
    if not finite.all():
        rows = np.flatnonzero(unexplained & ~finite.all(1))
        yield Defect("box-not-finite", rows, lambda row: f"{objects.name_box(row)} is not finite")


def degenerate(objects: Objects, unexplained: Flags) -> Iterator[Defect]:
    sizes = box_sizes(objects.corners)
    rows = np.flatnonzero(unexplained & ((sizes[:, 0] <= 0) | (sizes[:, 1] <= 0)))

    def describe(row: int) -> str:
        side = 0 if sizes[row, 0] <= 0 else 1
        return f"{objects.name_box(row)} has a {('width', 'height')[side]} of {sizes[row, side]:g}"

    if len(rows):
        yield Defect("box-degenerate", rows, describe)


def center_on_edge(objects: Objects, unexplained: Flags) -> Iterator[Defect]:
    if not (objects.convention.relative and objects.convention.format == "cxcywh"):
        return
    centers = objects.boxes[:, :2]
    touches_image = ((objects.corners[:, :2] < 1) & (objects.corners[:, 2:] > 0)).all(1)
    rows = np.flatnonzero(unexplained & touches_image & ((centers <= 0) | (centers >= 1)).any(1))
    if len(rows):
        yield Defect(
            "box-center-on-edge",
            rows,
            lambda row: f"{objects.name_box(row)} has its center on or past the image's edge",
        )


def overshoot(objects: Objects, corners: Floats) -> tuple[Floats, Floats]:
    """Return how far each box extends outside its image, and how much rounding allows, in pixels.

    If the image size is unknown, relative boxes are measured in an image of 1,000 x 1,000 pixels.
    Pixel boxes are then checked only against the top and left edges.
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
            return f"{objects.name_box(row)} reaches past its image"
        return (
            f"{objects.name_box(row)} reaches {past[row]:.4g} px "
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
            why="An amount this small comes from rounding, and does no harm.",
            help="Clip boxes to the image if a library refuses them.",
        )


def duplicates(objects: Objects, unexplained: Flags) -> Iterator[Defect]:
    """Find each later copy of an object: the same image, label, box and mask extent."""
    count = len(objects.boxes)
    if count <= _MAX_BOXES_FOR_SET and len(set(map(tuple, objects.boxes.tolist()))) == count:
        return
    candidates = np.flatnonzero(unexplained)
    if len(candidates) < 2:
        return
    # Sorting by one hash is much faster than by every column, and leaves few rows to compare.
    key = objects.boxes @ (1.0, np.pi, np.e, np.sqrt(2)) + objects.image * 104729.1
    order = candidates[np.argsort(key[candidates], kind="stable")]
    key = key[order]
    tied = key[1:] - key[:-1] <= 1e-13 * np.abs(key[1:])
    if not tied.any():
        return
    tied_rows = np.union1d(order[1:][tied], order[:-1][tied])
    columns = [objects.image[tied_rows], objects.boxes[tied_rows]]
    if objects.labels is not None:
        columns.append(objects.labels[tied_rows])
    if objects.masks is not None:
        columns.append(np.nan_to_num(objects.masks.extent_xyxy[tied_rows]))
    _, firsts = np.unique(np.column_stack(columns), axis=0, return_index=True)
    if len(rows := np.delete(tied_rows, firsts)):
        yield Defect("box-duplicate", rows, lambda row: f"{objects.name_box(row)} appears twice")
