import pytest
import torch
import torch.nn.functional as F

from detsan.training.models.rcnn.fast_backward import SparseBackwardConv


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("size_hw", [(5, 7), (1, 1)])
@pytest.mark.parametrize("share", [0.0, 0.2, 1.0])
def test_the_gradients_are_those_of_a_convolution(layout, size_hw, share):
    torch.manual_seed(0)
    conv = SparseBackwardConv(4).to(memory_format=layout)
    maps = torch.randn(2, 4, *size_hw).contiguous(memory_format=layout).requires_grad_()
    gradient = torch.randn(maps.shape) * (torch.rand(2, 1, *size_hw) < share)
    inputs = (maps, conv.weight, conv.bias)
    torch.testing.assert_close(
        torch.autograd.grad(conv(maps), inputs, gradient),
        torch.autograd.grad(F.conv2d(*inputs, padding=1), inputs, gradient),
    )


def test_a_nan_gradient_is_propagated():
    conv, gradient = SparseBackwardConv(2), torch.zeros(1, 2, 3, 3)
    gradient[0, 1, 2, 2] = torch.nan
    conv(torch.rand(1, 2, 3, 3)).backward(gradient)
    assert conv.weight.grad.isnan().any()
