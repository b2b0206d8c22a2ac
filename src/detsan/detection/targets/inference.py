"""Inferring the convention of boxes that come with none, from the first batches."""

from dataclasses import replace
from typing import get_args

import numpy as np

from detsan.detection.targets.conventions import fit_images, is_other_format
from detsan.detection.targets.objects import (
    BoxConvention,
    BoxFormat,
    Flags,
    Floats,
    Objects,
    to_xyxy,
)

MAX_RELATIVE = 1.5
_FORMATS: tuple[BoxFormat, ...] = get_args(BoxFormat)
_MAX_BOXES = 256  # after these, the answer stands
_TOLERANCE = 0.1  # of the boxes: a format that fits this much worse than the best is still possible
_NEARLY_ALL = 0.95
_MOSTLY = 0.85
_MIN_SLOPE = 0.7
_MIN_SIZE_SHARE = 0.3


def is_placeholder(boxes: Floats) -> Flags:
    """Rows such as (0, 0, 1, 1), which scripts give to an image without objects."""
    return np.asarray(((boxes == 0) | (np.abs(boxes) == 1)).all(1))


def _are_corners_with_defects(boxes: Floats) -> bool:
    """Whether a few boxes are inverted corners, and not valid boxes with a width and a height.

    Small boxes near the top left fit in both ways. But only a far corner moves with the near one.
    """
    valid = boxes[(boxes[:, 2:] > boxes[:, :2]).all(1)]
    if not max(1, _MOSTLY * len(boxes)) <= len(valid) < len(boxes):
        return False
    sizes = valid[:, 2:] - valid[:, :2]
    if sizes.min() < _MIN_SIZE_SHARE * np.median(sizes):  # the sizes run on through 0
        return False
    near, far = np.hsplit(valid - valid.mean(0), 2)
    if np.allclose(near, 0):
        return np.allclose(far, 0)
    return bool((near * far).sum() > _MIN_SLOPE * (near * near).sum())


class ConventionInference:
    """Counts how many boxes fit their images in each format. The habit wins unless it is refuted.

    Few boxes often fit several formats. A box is then a defect only if it is one in all of them.
    """

    def __init__(self, habit: BoxConvention | None = None) -> None:
        self.habit = habit
        self.count = 0
        self._boxes: Floats = np.zeros((0, 4))
        self._are_corners = False
        self._relative = 0
        self._fits = dict.fromkeys(_FORMATS, 0)
        self._mirrored = dict.fromkeys(_FORMATS, 0)  # they would fit, but for a negative width
        self._upright = dict.fromkeys(_FORMATS, 0)

    def add(self, objects: Objects) -> None:
        if self.count >= _MAX_BOXES:
            return
        counts = np.isfinite(objects.boxes).all(1) & ~is_placeholder(objects.boxes)
        boxes = objects.boxes[counts]
        is_relative = (np.abs(boxes) <= MAX_RELATIVE).sum(1) >= 3
        self._boxes = np.concatenate([self._boxes, boxes])
        self._are_corners = _are_corners_with_defects(self._boxes)
        self.count += len(boxes)
        self._relative += int(is_relative.sum())
        # Each box is read in its own units, so that one in the wrong units refutes no format.
        for relative in set(is_relative.tolist()):
            rows = is_relative == relative
            image, convention = objects.image[counts][rows], BoxConvention(relative=relative)
            self._count_fits(Objects(boxes[rows], image, objects.image_size_hw, convention))

    def applied_to(self, objects: Objects) -> Objects:
        """The same objects, read in the likeliest convention."""
        return replace(objects, convention=self.convention)

    @property
    def is_relative(self) -> bool:
        if 2 * self._relative == self.count:
            return bool(self.habit and self.habit.relative)
        return 2 * self._relative > self.count

    @property
    def formats(self) -> list[BoxFormat]:
        """The formats that are still possible, the likeliest first."""
        if self._are_corners and not self.habit:
            return ["xyxy"]
        return self._formats_within(_TOLERANCE * self.count)

    @property
    def convention(self) -> BoxConvention:
        return BoxConvention(self.formats[0], self.is_relative)

    @property
    def conventions(self) -> list[BoxConvention]:
        """The conventions that are still possible, the likeliest first."""
        return [BoxConvention(name, self.is_relative) for name in self.formats]

    @property
    def candidates(self) -> list[BoxConvention]:
        """Those, and the ones that later boxes may bring back: a first sample may be faulty too."""
        close = self._formats_within(max(2, _TOLERANCE * self.count))
        formats = dict.fromkeys([*self.formats, *close])
        is_mixed = 0 < self._relative < self.count
        is_unusual = self.habit and self.habit.relative != self.is_relative
        units = [self.is_relative, not self.is_relative][: 2 if is_mixed or is_unusual else 1]
        return [BoxConvention(name, relative) for relative in units for name in formats]

    @property
    def fit_share(self) -> float:
        """The share of the boxes that lie inside their images, in the likeliest format."""
        return self._fits[self.formats[0]] / max(self.count, 1)

    @property
    def upright_share(self) -> float:
        """The share of the boxes with no negative size. If it is low, these may be no boxes."""
        return self._upright[self.formats[0]] / max(self.count, 1)

    @property
    def is_mirrored(self) -> bool:
        """Whether negative widths are all that is wrong, as after a flip that swaps no corners."""
        return self._is_mirrored(self.formats[0])

    def _is_mirrored(self, name: BoxFormat) -> bool:
        fits, mirrored = self._fits[name], self._mirrored[name]
        return bool(fits and mirrored) and fits + mirrored >= _NEARLY_ALL * self.count

    def _formats_within(self, tolerance: float) -> list[BoxFormat]:
        fits, best = self._fits, max(self._fits.values())
        if best < _NEARLY_ALL * self.count:
            fits = {n: fits[n] + self._mirrored[n] * self._is_mirrored(n) for n in _FORMATS}
            best = max(fits.values())
        if self.habit and not is_other_format(self.count, fits[self.habit.format], best):
            return [self.habit.format]
        return sorted((n for n in _FORMATS if fits[n] >= best - tolerance), key=lambda n: -fits[n])

    def _count_fits(self, objects: Objects) -> None:
        for name in _FORMATS:
            corners = to_xyxy(objects.boxes, name)
            fits = fit_images(objects, corners)
            self._fits[name] += int(fits.sum())
            self._mirrored[name] += int(
                (fit_images(objects, corners[:, [2, 1, 0, 3]]) & ~fits).sum()
            )
            self._upright[name] += int((corners[:, 2:] >= corners[:, :2]).all(1).sum())
