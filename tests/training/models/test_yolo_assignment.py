"""The vectorised assignment, compared with a simple loop over the objects."""

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from detsan.training.models.yolo.head import Grid, Scale
from detsan.training.models.yolo.loss import LossConfig, assign, yolo_loss

SCALES = [
    Scale(32, ((116, 90), (156, 198))),
    Scale(16, ((30, 61), (62, 45), (59, 119))),
    Scale(8, ((10, 13), (16, 30), (33, 23))),
]
CPU = torch.device("cpu")


def reference_assignment(objects, size_hw, shared_iou):
    """From (image, stride, row, column, anchor) to the number of the object there."""
    anchors = [(stride, anchor) for stride, own in SCALES for anchor in own]
    claims = {}
    for number, (image, (x1, y1, x2, y2)) in enumerate(objects):
        width, height = x2 - x1, y2 - y1
        shared = [min(width, w) * min(height, h) for _, (w, h) in anchors]
        unions = [
            width * height + w * h - s for (_, (w, h)), s in zip(anchors, shared, strict=True)
        ]
        fits = [np.float32(s) / np.float32(u) for s, u in zip(shared, unions, strict=True)]
        for place, (stride, anchor) in enumerate(anchors):
            is_first = place == fits.index(max(fits))
            if is_first or (shared_iou is not None and fits[place] > np.float32(shared_iou)):
                column = min(int((x1 + x2) / 2 // stride), size_hw[1] // stride - 1)
                row = min(int((y1 + y2) / 2 // stride), size_hw[0] // stride - 1)
                claim = (is_first, fits[place], -number)
                claims.setdefault((image, stride, row, column, anchor), []).append(claim)
    return {slot: -max(own)[2] for slot, own in claims.items()}


def vectorised_assignment(objects, size_hw, shared_iou, dtype):
    grid = Grid.of(SCALES, size_hw, CPU)
    boxes = torch.tensor([box for _, box in objects], dtype=dtype).view(-1, 4)
    images = torch.tensor([image for image, _ in objects], dtype=torch.long)
    result, found = assign(boxes, images, 3, grid, shared_iou), {}
    for number, candidate in result.chosen.nonzero().tolist():
        slot = result.slots[number, candidate]
        column, row = grid.cells[slot].tolist()
        key = objects[number][0], grid.strides[slot].item(), row, column
        key += (tuple(grid.anchors_wh[slot].tolist()),)
        assert key not in found
        found[key] = number
    return found


@st.composite
def batches(draw):
    """Few distinct centers and sizes, so that objects often share a cell, and even a box."""
    size_hw = tuple(32 * draw(st.integers(1, 6)) for _ in range(2))
    shares = st.sampled_from([0, 1, 0.25, 0.5]) | st.floats(0, 1)
    halves = st.sampled_from([5, 8, 30]) | st.integers(1, 60)
    objects = []
    for _ in range(draw(st.integers(0, 12))):
        x, y = (round(draw(shares) * side) for side in size_hw[::-1])
        half_w, half_h = draw(halves), draw(halves)
        objects.append((draw(st.integers(0, 2)), (x - half_w, y - half_h, x + half_w, y + half_h)))
    return objects, size_hw


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    batches(),
    st.sampled_from([None, 0.3]),
    st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
)
@example(([], (32, 64)), None, torch.float32)
@example(([(0, (59, 25, 69, 39)), (2, (-5, -7, 5, 7))], (32, 64)), None, torch.float16)
@example(([(1, (2, 2, 12, 14))] * 2, (32, 64)), 0.3, torch.float32)
def test_it_agrees_with_the_reference(batch, shared_iou, dtype):
    assert vectorised_assignment(*batch, shared_iou, dtype) == reference_assignment(
        *batch, shared_iou
    )


def test_a_center_that_half_precision_would_round_into_the_next_cell():
    objects = [(0, (2041, 0, 2054, 13))]
    assert vectorised_assignment(objects, (32, 4096), None, torch.float16) == {
        (0, 8, 0, 255, (10, 13)): 0
    }


def test_two_objects_in_one_cell_each_get_their_own_anchor():
    objects = [(0, (7, 5, 17, 18)), (0, (4, -3, 20, 27))]
    assert vectorised_assignment(objects, (32, 32), None, torch.float32) == {
        (0, 8, 1, 1, (10, 13)): 0,
        (0, 8, 1, 1, (16, 30)): 1,
    }


@pytest.mark.parametrize("config", [LossConfig(), LossConfig("diou", 0.3, None, True)])
@pytest.mark.parametrize("counts", [(3, 0), (0, 0)])
def test_the_loss_never_reads_a_value_from_the_device(config, counts):
    """Reading a value from a meta tensor would raise."""
    with torch.device("meta"):
        targets = [{"boxes": torch.empty(n, 4), "labels": torch.empty(n).long()} for n in counts]
    grid = Grid.of(SCALES, (64, 96), torch.device("meta"))
    raw = torch.empty(2, len(grid), 7, device="meta", requires_grad=True)
    ignored = grid.touching(torch.empty(2, 64, 96, device="meta"))
    sum(yolo_loss(raw, grid, targets, ignored, config).values()).backward()
    assert raw.grad.shape == raw.shape
