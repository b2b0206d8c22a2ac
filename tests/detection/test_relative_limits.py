"""The limits of 0..1, which differ by what is at stake."""

import numpy as np

from detsan.detection.boxes import are_pixels, are_surely_relative, points_exceed_relative


def test_a_tiny_box_in_pixels_is_not_called_relative():
    boxes = np.array([[0.2, 0.1, 1.2, 1.4], [0.2, 0.1, 0.5, 1.01]])
    assert are_surely_relative(boxes).tolist() == [False, True]


def test_an_unclipped_point_or_a_visibility_flag_is_no_pixel():
    assert points_exceed_relative([1.6, 2, -3, 2.5]).tolist() == [False, False, False, True]
    assert not are_pixels(np.array([1.6, 1.6, 1.9, 1.9]))
