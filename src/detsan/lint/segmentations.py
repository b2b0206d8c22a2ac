"""Rules over polygons and run lengths, and the extents that the object rules need of them."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain

import numpy as np

from detsan.datasets import Dataset
from detsan.datasets.segmentation import Polygon, Rle, extent_of, is_drawable, parse
from detsan.findings import counted
from detsan.lint.faults import Fault
from detsan.targets import Defect
from detsan.targets.objects import Flags, Floats

_OBJECTS_AT_ONCE = 10_000  # bounds the memory that decoded polygons take


class MaskSurvey:
    """One pass over the segmentation column, which draws nothing."""

    def __init__(self, dataset: Dataset, size_hw: Floats) -> None:
        self._dataset, self._size_hw = dataset, size_hw
        self._messages: dict[tuple[str, bool], dict[int, str]] = defaultdict(dict)
        # In pixels; NaN where an object has no mask, or a faulty one.
        self.extent_xyxy: Floats = np.full((len(dataset.objects), 4), np.nan)
        rows = np.flatnonzero(dataset.objects.has_mask).tolist()
        for start in range(0, len(rows), _OBJECTS_AT_ONCE):
            batch = rows[start : start + _OBJECTS_AT_ONCE]
            self._measure([(row, polygon) for row in batch for polygon in self._read(row)])
        self._to_image()

    def faults(self) -> Iterator[Fault]:
        for (rule, left_out), messages in self._messages.items():
            rows = np.array(sorted(messages))
            defect = Defect(rule, rows, messages.__getitem__, "error" if left_out else "warning")
            yield Fault(defect, "objects", left_out)

    def _read(self, row: int) -> list[Polygon]:
        """An object's polygons that can be drawn. Run lengths are measured on the way."""
        try:
            shape = parse(self._dataset.objects.segmentation.raw(row))
            if isinstance(shape, Rle):
                self._measure_rle(row, shape)
                return []
        except ValueError as error:
            self._messages["annotation-syntax", True][row] = f"a mask cannot be read: {error}"
            return []
        drawable = list(filter(is_drawable, shape))
        if len(drawable) < len(shape):
            size = len(next(polygon for polygon in shape if not is_drawable(polygon)))
            what = f"an odd count of numbers, {size}" if size % 2 else counted(size // 2, "point")
            rest = "; the object's other polygons are used" if drawable else ""
            self._messages["polygon-degenerate", not drawable][row] = f"a polygon has {what}{rest}"
        return drawable

    def _measure_rle(self, row: int, rle: Rle) -> None:
        height, width = self._size_hw[self._dataset.objects.image[row]]
        if np.isnan(height) or rle.size == (height, width):
            self.extent_xyxy[row] = extent_of(rle)
        else:
            self._messages["mask-size-mismatch", True][row] = (
                f"a mask is {rle.size[1]} x {rle.size[0]}, but its image is {width:g} x {height:g}"
            )

    def _measure(self, polygons: list[tuple[int, Polygon]]) -> None:
        if not polygons:
            return
        rows = np.array([row for row, _ in polygons])
        sizes = np.array([len(polygon) // 2 for _, polygon in polygons])
        numbers = chain.from_iterable(polygon for _, polygon in polygons)
        points = np.fromiter(numbers, float, 2 * sizes.sum()).reshape(-1, 2)
        starts = sizes.cumsum() - sizes
        # Unsigned triangles from the first vertex: a figure of eight has an area too.
        x, y = (points - np.repeat(points[starts], sizes, axis=0)).T
        areas = np.add.reduceat(np.abs(x * np.roll(y, -1) - y * np.roll(x, -1)), starts)
        objects, firsts = np.unique(rows, return_index=True)
        near = np.minimum.reduceat(points, starts[firsts])
        far = np.maximum.reduceat(points, starts[firsts])
        solid = np.add.reduceat(areas, firsts) > 1e-9 * (far - near).prod(1)
        self.extent_xyxy[objects[solid]] = np.hstack([near, far])[solid]
        for row in objects[~solid].tolist():
            self._messages["polygon-degenerate", True][row] = "a polygon has no area"

    def _to_image(self) -> None:
        """Into pixels, and cut to the image as drawing would."""
        canvas = self._size_hw[:, [1, 0, 1, 0]][self._dataset.objects.image]
        extents = self.extent_xyxy * (canvas if self._dataset.convention.relative else 1)
        extents = extents.clip(0, np.where(np.isnan(canvas), np.inf, canvas))
        extents[(extents[:, 2:] <= extents[:, :2]).any(1)] = 0
        self.extent_xyxy = extents


def lacking_masks(dataset: Dataset, unexplained: Flags) -> Iterator[Fault]:
    """Objects with only a box, where masks are to be trained on. A crowd needs none."""
    objects = dataset.objects
    lacking = unexplained & ~objects.has_mask & ~objects.crowd
    if dataset.format == "yolo":
        mixed = lacking & np.isin(objects.source, objects.source[objects.has_mask])
        message = "a row is a box, among rows that are polygons"
        yield Fault(Defect("annotation-mixed", np.flatnonzero(mixed), lambda _: message), "objects")
        lacking &= ~mixed
    defect = Defect(
        "annotation-missing",
        np.flatnonzero(lacking),
        lambda _: "an object has a box but no mask, while others have both",
        why="A mask head cannot learn from it.",
        help="Draw its mask, or train a model of boxes only.",
    )
    yield Fault(defect, "objects")
