"""Inferring the convention of boxes that come with none, from the first batches."""

from dataclasses import replace
from typing import get_args

import numpy as np

from detsan.targets.conventions import fit_images, is_other_format
from detsan.targets.objects import BoxConvention, BoxFormat, Objects, to_xyxy

_MAX_BOXES = 256  # after these, the answer stands
_MAX_RELATIVE = 1.5
_TOLERANCE = 0.1  # of the boxes: a format that fits this much worse than the best is still possible


class ConventionInference:
    """Counts how many boxes fit their images in each format. The habit wins unless it is refuted.

    Few boxes often fit several formats. A box is then a defect only if it is one in all of them.
    """

    def __init__(self, habit: BoxConvention | None = None) -> None:
        self.habit = habit
        self.count = 0
        self._relative = 0
        self._fits = dict.fromkeys(get_args(BoxFormat), 0)
        self._upright = dict.fromkeys(get_args(BoxFormat), 0)

    def add(self, objects: Objects) -> None:
        if self.count >= _MAX_BOXES:
            return
        finite = np.isfinite(objects.boxes).all(1)
        is_relative = (np.abs(objects.boxes) <= _MAX_RELATIVE).sum(1) >= 3
        self.count += int(finite.sum())
        self._relative += int((finite & is_relative).sum())
        convention = BoxConvention(relative=self.is_relative)
        objects = replace(objects, convention=convention)
        for name in self._fits:
            corners = to_xyxy(objects.boxes, name)
            self._fits[name] += int((finite & fit_images(objects, corners)).sum())
            self._upright[name] += int((corners[:, 2:] >= corners[:, :2]).all(1).sum())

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
        best = max(self._fits.values())
        if self.habit and not is_other_format(self.count, self._fits[self.habit.format], best):
            return [self.habit.format]
        possible = [n for n, fits in self._fits.items() if fits >= best - _TOLERANCE * self.count]
        return sorted(possible, key=lambda name: -self._fits[name])

    @property
    def convention(self) -> BoxConvention:
        return BoxConvention(self.formats[0], self.is_relative)

    @property
    def fit_share(self) -> float:
        """The share of the boxes that lie inside their images, in the likeliest format."""
        return self._fits[self.formats[0]] / max(self.count, 1)

    @property
    def upright_share(self) -> float:
        """The share of the boxes with no negative size. If it is low, these may be no boxes."""
        return self._upright[self.formats[0]] / max(self.count, 1)
