"""A convolution whose backward pass visits only the positions with a non-zero gradient.

The RPN head runs at every position of every level, but its loss uses 256 anchors per image. A dense
backward pass costs twice as much as the forward pass, and multiplies mostly zeros.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable


class SparseBackwardConv(nn.Conv2d):
    """A 3 x 3 convolution with 'same' padding. Its gradients equal those of `nn.Conv2d`."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, kernel_size=3, padding=1)

    def forward(self, maps: Tensor) -> Tensor:
        # CPU only: on a GPU, counting the non-zero positions would force a synchronisation.
        if maps.is_cpu and torch.is_grad_enabled() and not torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            convolved: Tensor = _Convolution.apply(maps, self.weight, self.bias)
            return convolved
        return super().forward(maps)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, maps: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(maps, kernel)
        return F.conv2d(maps, kernel, bias, padding=1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # Channels go last throughout. K is the number of positions.
        maps, kernel, gradient = (t.permute(0, 2, 3, 1) for t in (*ctx.saved_tensors, gradient))
        positions = gradient.abs().amax(-1).nonzero()  # (K, 3); NaN is not zero
        grad_out = gradient[positions.unbind(1)].to(kernel.dtype)  # (K, C)
        rows, inside = _windows(positions, *maps.shape[1:3])

        channels = maps.shape[-1]
        windows = maps.reshape(-1, channels)[rows] * inside  # (K, 9, C)
        grad_kernel = (grad_out.T @ windows.flatten(1)).view(kernel.shape)
        grad_windows = (grad_out @ kernel.flatten(1)).view(windows.shape) * inside
        grad_maps = maps.new_zeros(maps.shape)
        grad_maps.view(-1, channels).index_add_(
            0, rows.flatten(), grad_windows.flatten(0, 1).to(maps)
        )
        return grad_maps.permute(0, 3, 1, 2), grad_kernel.permute(0, 3, 1, 2), grad_out.sum(0)


def _windows(positions: Tensor, height: int, width: int) -> tuple[Tensor, Tensor]:
    """Return (K, 9) flat indices around each (image, y, x), and a (K, 9, 1) in-bounds mask."""
    image, y, x = positions.T[..., None]
    cells = torch.arange(9, device=positions.device)
    y, x = y + cells // 3 - 1, x + cells % 3 - 1
    inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    return ((image * height + y) * width + x) * inside, inside[..., None]
