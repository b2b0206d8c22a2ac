"""A convolution whose backward pass visits only the places that have a gradient.

The proposer's head runs at every place of every level, but its loss reads 256 anchors an image.
A dense backward pass, at twice the cost of the forward one, multiplies little else than zeros.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable


class SparseBackwardConv(nn.Conv2d):
    """A 3 x 3 convolution that keeps the size of its maps. Its gradients are the usual ones."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, kernel_size=3, padding=1)

    def forward(self, maps: Tensor) -> Tensor:
        # A GPU would have to stop and tell us how many places there are.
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
        # Channels go last throughout. K is the number of places.
        maps, kernel, gradient = (t.permute(0, 2, 3, 1) for t in (*ctx.saved_tensors, gradient))
        places = gradient.abs().amax(-1).nonzero()  # (K, 3); NaN is not zero
        of_places = gradient[places.unbind(1)].to(kernel.dtype)  # (K, C)
        rows, inside = _windows(places, *maps.shape[1:3])

        channels = maps.shape[-1]
        windows = maps.reshape(-1, channels)[rows] * inside  # (K, 9, C)
        of_kernel = (of_places.T @ windows.flatten(1)).view(kernel.shape)
        of_windows = (of_places @ kernel.flatten(1)).view(windows.shape) * inside
        of_maps = maps.new_zeros(maps.shape)
        of_maps.view(-1, channels).index_add_(0, rows.flatten(), of_windows.flatten(0, 1).to(maps))
        return of_maps.permute(0, 3, 1, 2), of_kernel.permute(0, 3, 1, 2), of_places.sum(0)


def _windows(places: Tensor, height: int, width: int) -> tuple[Tensor, Tensor]:
    """The (K, 9) flat indices around each (image, y, x), and (K, 9, 1) which are in the maps."""
    image, y, x = places.T[..., None]
    cells = torch.arange(9, device=places.device)
    y, x = y + cells // 3 - 1, x + cells % 3 - 1
    inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    return ((image * height + y) * width + x) * inside, inside[..., None]
