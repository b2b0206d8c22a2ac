"""torchvision's multi-scale RoI pooling, with a faster backward pass on the CPU.

The forward pass is always torchvision's roi_align, so the sanitizer checks every RoI. Its CPU
backward kernel recomputes the interpolation weights for every channel, which can take a third of a
step. Here the weights are computed once, and applied to all channels together.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from torchvision.ops import MultiScaleRoIAlign
from torchvision.ops.poolers import LevelMapper


class RoIPooler(MultiScaleRoIAlign):  # type: ignore[misc]
    """Pools the K RoIs of a batch to (K, C, size, size), each from the FPN level for its size."""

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
