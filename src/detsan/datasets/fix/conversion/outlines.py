"""Turns any mask into the single polygon that a YOLO row can hold."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from detsan.detection.targets.objects import Flags, Floats

Point = tuple[int, int]


def trace(mask: Flags) -> list[Floats]:
    """Return the (N, 2) corners of every outline and hole, along the edges of the pixels."""
    rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
    if not len(rows):
        return []
    padded = np.pad(mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1], 1)
    onward: dict[Point, list[Point]] = defaultdict(list)
    # Each side of a pixel that faces background is a step, clockwise around the pixel.
    corners = [(0, 0), (1, 0), (1, 1), (0, 1), (0, 0)]
    for side, (shift, axis) in enumerate([(1, 0), (-1, 1), (-1, 0), (1, 1)]):
        (x0, y0), (x1, y1) = corners[side : side + 2]
        for y, x in np.argwhere(padded & ~np.roll(padded, shift, axis)).tolist():
            onward[x + x0, y + y0].append((x + x1, y + y1))
    outlines = []
    for start in list(onward):
        point, path = start, []
        while onward[point]:
            path.append(point := onward[point].pop())
        if path:
            points = np.array(path, float)
            turns = (np.roll(points, 1, 0) + np.roll(points, -1, 0) != 2 * points).any(1)
            outlines.append(points[turns] + (columns[0] - 1, rows[0] - 1))
    return outlines


def join(outlines: Sequence[Floats]) -> Floats:
    """Connect outlines by lines that are walked there and back, and so enclose nothing."""
    joined = outlines[0]
    for outline in outlines[1:]:
        near = int(np.abs(joined - outline.mean(0)).sum(1).argmin())
        start = int(np.abs(outline - joined[near]).sum(1).argmin())
        detour = [outline[start:], outline[: start + 1]]
        joined = np.concatenate([joined[: near + 1], *detour, joined[near:]])
    return joined
