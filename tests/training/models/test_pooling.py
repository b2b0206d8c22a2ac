import pytest
import torch
from torchvision.ops import MultiScaleRoIAlign

import detsan
from detsan.errors import SanitizerError
from detsan.training.models.rcnn.fast_backward import RoIPooler

SIZES_HW = [(64, 96)] * 3


def pyramid(strides):
    return {
        str(level): torch.randn(3, 5, 64 // stride, 96 // stride, requires_grad=True)
        for level, stride in enumerate(strides)
    }


def regions(count):
    """From less than a pixel to more than the image, and some far outside it."""
    corners = torch.empty(count, 2).uniform_(-30, 90)
    return torch.cat([corners, corners + torch.empty(count, 2).uniform_(-2, 5.5).exp()], 1)


@pytest.mark.parametrize("strides", [(4, 8, 16), (8,)])
@pytest.mark.parametrize("samples_per_bin", [0, 2])
@pytest.mark.parametrize("counts", [(60, 0, 40), (1, 0, 0), (0, 0, 0)])
def test_outputs_and_gradients_are_torchvisions(strides, samples_per_bin, counts):
    torch.manual_seed(0)
    pooler, levels = RoIPooler(strides, 7, samples_per_bin, 56), pyramid(strides)
    boxes, gradient = list(map(regions, counts)), torch.randn(sum(counts), 5, 7, 7)
    ours = pooler(levels, boxes, SIZES_HW)
    stock = MultiScaleRoIAlign.forward(pooler, levels, boxes, SIZES_HW)
    assert torch.equal(ours, stock)
    torch.testing.assert_close(
        torch.autograd.grad(ours, list(levels.values()), gradient),
        torch.autograd.grad(stock, list(levels.values()), gradient),
        atol=1e-4,
        rtol=1e-4,
    )


def test_the_sanitizer_still_checks_the_regions():
    of_four_images = [regions(1) for _ in range(4)]
    with pytest.raises(SanitizerError, match="roi_align"), detsan.sanitize():
        RoIPooler((8,), 7, 2, 56)(pyramid((8,)), of_four_images, SIZES_HW)
