"""Corrects the keypoints in a row of a pose dataset."""

import math

import numpy as np

from detsan.datasets.fix.formats.yolo.rows import format_number, with_words
from detsan.datasets.formats.yolo.keypoints import (
    Shape,
    are_in_pixels,
    are_refused,
    unlabeled,
    with_visibility,
)
from detsan.datasets.formats.yolo.rows import read_numbers

_FIRST_WORD = 5  # after the class and the box


def without_refused(row: str, shape: Shape) -> str:
    """Mark the keypoints that are not in the image as unlabeled. Rows in pixels are unchanged."""
    values = read_numbers(row)[1][4:]
    if len(values) != math.prod(shape) or are_in_pixels(with_visibility(values, shape)):
        return row
    words = {
        _FIRST_WORD + number * shape[1] + place: str(value)
        for number in np.flatnonzero(are_refused(np.reshape(values, shape))).tolist()
        for place, value in enumerate(unlabeled(shape))
    }
    return with_words(row, words)


def in_relative_units(row: str, shape: Shape, size_hw: tuple[int, int]) -> str:
    """Convert keypoints from pixels to 0..1, if they then lie around their box."""
    numbers = read_numbers(row)[1]
    center, size, values = numbers[:2], numbers[2:4], numbers[4:]
    if len(values) != math.prod(shape):
        return row
    points = with_visibility(values, shape)
    labeled = np.flatnonzero(points[:, 2])
    relative = points[labeled, :2] / size_hw[::-1]
    if not are_in_pixels(points) or not (np.abs(np.median(relative, 0) - center) <= size).all():
        return row
    words = {
        _FIRST_WORD + number * shape[1] + axis: format_number(value)
        for number, point in zip(labeled.tolist(), relative.tolist(), strict=True)
        for axis, value in enumerate(point)
    }
    return with_words(row, words)
