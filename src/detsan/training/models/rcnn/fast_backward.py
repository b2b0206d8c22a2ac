"""Two layers of an R-CNN with a faster backward pass on the CPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torchvision.ops import MultiScaleRoIAlign
from torchvision.ops.poolers import LevelMapper


class RoIPooler(MultiScaleRoIAlign):  # type: ignore[misc]
    """Pools the K RoIs of a batch to (K, C, size, size), each from the FPN level for its size.

    The forward pass is always torchvision's roi_align, so the sanitizer checks every RoI. Its CPU
    backward kernel recomputes the interpolation weights for every channel, which can take a third
    of a step. Here the weights are computed once, and applied to all channels together.
    """

    def __init__(
        self, strides: tuple[int, ...], size: int, samples_per_bin: int, stride_16_side: int
    ) -> None:
        super().__init__(list(map(str, range(len(strides)))), size, samples_per_bin)
        # torchvision would infer these from the first batch, wrongly for thin, padded images.
        self.scales = [1 / stride for stride in strides]
        levels = [stride.bit_length() - 1 for stride in strides]
        self.map_levels = LevelMapper(levels[0], levels[-1], stride_16_side)

    def forward(self, levels: dict[str, Tensor], boxes: list[Tensor], sizes_hw: Any) -> Any:
        pool = partial(super().forward, levels, boxes, sizes_hw)
        if boxes[0].is_cpu and torch.is_grad_enabled() and not torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            return _Pooling.apply(pool, self, boxes, *(levels[name] for name in self.featmap_names))
        return pool()


class _Pooling(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        pool: Callable[[], Tensor],
        pooler: RoIPooler,
        boxes: list[Tensor],
        *levels: Tensor,
    ) -> Tensor:
        ctx.pooler, ctx.boxes, ctx.shapes = pooler, boxes, [maps.shape for maps in levels]
        return pool()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        pooler, boxes = ctx.pooler, torch.cat(ctx.boxes)
        images = torch.repeat_interleave(torch.tensor([len(rois) for rois in ctx.boxes]))
        level_of, side = pooler.map_levels(ctx.boxes), gradient.shape[-1]
        grad_bins = gradient.permute(0, 2, 3, 1).flatten(0, 2).contiguous()  # (K * side * side, C)
        grad_levels = []
        for level, (count, channels, height, width) in enumerate(ctx.shapes):
            (at_level,) = torch.where(level_of == level)
            x1, y1, x2, y2 = (boxes[at_level] * pooler.scales[level]).unbind(1)
            roi, bins, pixels, weights = _outer(
                _axis_weights(y1, y2, side, pooler.sampling_ratio, height),
                _axis_weights(x1, x2, side, pooler.sampling_ratio, width),
            )
            bins += at_level[roi] * side * side
            pixels += images[at_level][roi] * height * width
            grad_maps = _weighted_sums(grad_bins, bins, weights, pixels, count * height * width)
            grad_levels.append(grad_maps.view(count, height, width, channels).permute(0, 3, 1, 2))
        return None, None, None, *grad_levels


def _axis_weights(start: Tensor, end: Tensor, bins: int, samples: int, pixels: int) -> Tensor:
    """Return the (K, bins, pixels) weight of each pixel in each bin, for unaligned roi_align."""
    step = ((end - start).clamp(min=1) / bins)[:, None, None]
    counts = torch.full_like(step, samples) if samples > 0 else step.ceil()
    sample = torch.arange(max(counts.flatten().tolist(), default=0))
    at = start[:, None, None] + torch.arange(bins)[:, None] * step + (sample + 0.5) * step / counts
    scale = ((sample < counts) & (at >= -1) & (at <= pixels)) / counts  # (K, bins, samples)
    at = at.clamp(0, pixels - 1)
    weights = at.new_zeros(len(at), bins, pixels)
    weights.scatter_add_(2, at.floor().long(), scale * (1 - at.frac()))
    return weights.scatter_add_(2, at.ceil().long(), scale * at.frac())


def _outer(down: Tensor, across: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Multiply the two axes' weights. Return RoI, flat bin, flat pixel and value of non-zeros."""
    roi, row, y = down_at = down.nonzero(as_tuple=True)
    across_roi, column, x = across_at = across.nonzero(as_tuple=True)
    # Both are sorted by RoI, so each entry of `down` pairs with one slice of `across`.
    firsts = torch.searchsorted(across_roi.contiguous(), torch.arange(len(down) + 1))
    runs = firsts.diff()[roi]
    i = torch.repeat_interleave(runs)
    j = torch.arange(len(i)) + (firsts[roi] - (runs.cumsum(0) - runs))[i]
    _, bins, width = across.shape
    weights = down[down_at][i] * across[across_at][j]
    return roi[i], (row * bins)[i] + column[j], (y * width)[i] + x[j], weights


def _weighted_sums(rows: Tensor, taken: Tensor, weights: Tensor, into: Tensor, sums: int) -> Tensor:
    """Add `weights * rows[taken]` at `into`, giving (sums, C), without storing the products."""
    into, order = into.sort(stable=True)
    firsts = torch.searchsorted(into, torch.arange(sums))
    weights = weights[order].to(rows.dtype)
    return F.embedding_bag(taken[order], rows, firsts, mode="sum", per_sample_weights=weights)


class SparseBackwardConv(nn.Conv2d):
    """A 3 x 3 convolution with 'same' padding, whose backward pass skips zero gradients.

    The RPN head runs at every position of every level, but its loss uses 256 anchors per image. A
    dense backward pass costs twice as much as the forward pass, and multiplies mostly zeros.
    """

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, kernel_size=3, padding=1)

    def forward(self, maps: Tensor) -> Tensor:
        # CPU only: on a GPU, counting the non-zero positions would force a synchronization.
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
