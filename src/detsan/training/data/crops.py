"""Cutting training crops from large images."""

from typing import NamedTuple

import numpy as np

from detsan.detection.targets.objects import Flags, Floats

# The other crops lie anywhere, since most tiles of an image may show only background.
_SHARE_AROUND_OBJECTS = 2 / 3
_MIN_VISIBLE_SHARE = 0.3  # of a box that the crop cuts
_MIN_SHARE_OF_CROP = 1 / 64  # a piece this large is learned, however large its object is


class Window(NamedTuple):
    left: int
    top: int
    width: int
    height: int

    @property
    def slices(self) -> tuple[slice, slice]:
        return np.s_[self.top : self.top + self.height, self.left : self.left + self.width]

    def cuts(self, boxes_xyxy: Floats) -> Flags:
        inside = boxes_xyxy - [self.left, self.top] * 2
        return np.asarray(((inside < 0) | (inside > [self.width, self.height] * 2)).any(1))

    def clip(self, boxes_xyxy: Floats) -> tuple[Floats, Flags, Flags]:
        """Return the boxes in the window's pixels, which are targets, and which are slivers."""
        clipped = (boxes_xyxy - [self.left, self.top] * 2).clip(0, [self.width, self.height] * 2)
        before, after = ((boxes[:, 2:] - boxes[:, :2]).prod(1) for boxes in (boxes_xyxy, clipped))
        needed = np.minimum(
            _MIN_VISIBLE_SHARE * before, _MIN_SHARE_OF_CROP * self.width * self.height
        )
        is_target = (after >= needed) | ~self.cuts(boxes_xyxy)
        return clipped, is_target, (after > 0) & ~is_target


def choose_window(
    size_hw: tuple[int, int], side: int, boxes_xyxy: Floats, rng: np.random.Generator
) -> Window:
    """Place a crop at random, most often so that it shows one of the objects."""
    image = np.array(size_hw[::-1])
    size = np.minimum(side, image)
    point = rng.uniform(0, image)
    if len(boxes_xyxy) and rng.random() < _SHARE_AROUND_OBJECTS:
        point = rng.choice(boxes_xyxy).reshape(2, 2).mean(0)
    corner = (point - rng.uniform(0.1, 0.9, 2) * size).clip(0, image - size).astype(int)
    return Window(*corner.tolist(), *size.tolist())
