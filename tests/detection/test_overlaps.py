"""The search for overlapping boxes, beside comparing all pairs."""

import numpy as np
import pytest

from detsan.detection.boxes import iou, overlapping_pairs

ODD_BOXES = [[np.nan, 0, 9, 9], [0, 0, np.inf, 9], [9, 9, 0, 0], [-1e308, -1e308, 1e308, 1e308]]


def boxes_of_any_shape(rng, count):
    near = rng.integers(0, 300, (count, 2))
    return np.vstack([np.hstack([near, near + 2 ** rng.integers(0, 9, (count, 2))]), ODD_BOXES])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("min_iou", [0.1, 0.5])
def test_it_finds_every_pair(min_iou, monkeypatch):
    monkeypatch.setattr("detsan.detection.boxes._PAIRS_AT_ONCE", 16)
    rng = np.random.default_rng(0)
    first, second = boxes_of_any_shape(rng, 700), boxes_of_any_shape(rng, 500)
    is_crowd = rng.random(len(second)) < 0.02
    found = np.zeros((len(first), len(second)))
    for rows, columns, overlap in overlapping_pairs(first, second, min_iou, is_crowd):
        found[rows, columns] += overlap
    every = iou(first[:, None], second, is_crowd)
    assert found.any()
    assert np.array_equal(found, np.where(every >= min_iou, every, 0))


@pytest.mark.parametrize("side", [8, 900])
def test_few_pairs_are_compared(side, monkeypatch):
    """Large boxes touch thousands of the small ones, and overlap none of them enough."""
    compared = []

    def counting(first, second, is_crowd):
        compared.append(len(first) * len(second))
        return iou(first, second, is_crowd)

    monkeypatch.setattr("detsan.detection.boxes.iou", counting)
    near = 10.0 * np.indices((100, 100)).reshape(2, -1).T
    pieces = overlapping_pairs(np.hstack([near, near + side]), np.hstack([near, near + 8]), 0.1)
    assert sum(len(rows) for rows, _, _ in pieces) == (10_000 if side == 8 else 0)
    assert sum(compared) < 100 * 10_000
