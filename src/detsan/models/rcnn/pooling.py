"""torchvision's pooling of regions, with a quicker gradient on a CPU.

The forward pass is always torchvision's roi_align, so the sanitizer checks every region. Its
backward kernel for the CPU works out each interpolation again for every channel, which can take a
third of a step. Here the weights are worked out once, and applied to whole rows of channels.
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
    """Gives (K, C, size, size) for the K regions of a batch, each from the level that suits it."""

    def __init__(
        self, strides: tuple[int, ...], size: int, samples_per_bin: int, stride_16_side: int
    ) -> None:
        super().__init__(list(map(str, range(len(strides)))), size, samples_per_bin)
        # Left alone, it guesses these from the first batch, and padding misleads it on thin images.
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
        images = torch.repeat_interleave(torch.tensor([len(own) for own in ctx.boxes]))
        level_of, side = pooler.map_levels(ctx.boxes), gradient.shape[-1]
        of_bins = gradient.permute(0, 2, 3, 1).flatten(0, 2).contiguous()  # (K * side * side, C)
        of_levels = []
        for level, (count, channels, height, width) in enumerate(ctx.shapes):
            (here,) = torch.where(level_of == level)
            x1, y1, x2, y2 = (boxes[here] * pooler.scales[level]).unbind(1)
            region, bins, pixels, weights = _outer(
                _axis_weights(y1, y2, side, pooler.sampling_ratio, height),
                _axis_weights(x1, x2, side, pooler.sampling_ratio, width),
            )
            bins += here[region] * side * side
            pixels += images[here][region] * height * width
            of_pixels = _weighted_sums(of_bins, bins, weights, pixels, count * height * width)
            of_levels.append(of_pixels.view(count, height, width, channels).permute(0, 3, 1, 2))
        return None, None, None, *of_levels


def _axis_weights(start: Tensor, end: Tensor, bins: int, samples: int, pixels: int) -> Tensor:
    """(K, bins, pixels) what each bin takes from each pixel, as an unaligned roi_align has it."""
    step = ((end - start).clamp(min=1) / bins)[:, None, None]
    counts = torch.full_like(step, samples) if samples > 0 else step.ceil()
    sample = torch.arange(max(counts.flatten().tolist(), default=0))
    at = start[:, None, None] + torch.arange(bins)[:, None] * step + (sample + 0.5) * step / counts
    shares = ((sample < counts) & (at >= -1) & (at <= pixels)) / counts  # (K, bins, samples)
    at = at.clamp(0, pixels - 1)
    weights = at.new_zeros(len(at), bins, pixels)
    weights.scatter_add_(2, at.floor().long(), shares * (1 - at.frac()))
    return weights.scatter_add_(2, at.ceil().long(), shares * at.frac())


def _outer(down: Tensor, across: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The non-zero products of the two axes' weights: region, flat bin, flat pixel, value."""
    region, row, y = down_at = down.nonzero(as_tuple=True)
    across_region, column, x = across_at = across.nonzero(as_tuple=True)
    # Both are in order of region, so each entry of `down` meets one run of entries of `across`.
    firsts = torch.searchsorted(across_region.contiguous(), torch.arange(len(down) + 1))
    runs = firsts.diff()[region]
    i = torch.repeat_interleave(runs)
    j = torch.arange(len(i)) + (firsts[region] - (runs.cumsum(0) - runs))[i]
    _, bins, width = across.shape
    weights = down[down_at][i] * across[across_at][j]
    return region[i], (row * bins)[i] + column[j], (y * width)[i] + x[j], weights


def _weighted_sums(rows: Tensor, taken: Tensor, weights: Tensor, into: Tensor, sums: int) -> Tensor:
    """(sums, C), with each `weights * rows[taken]` added at `into`, and never held all at once."""
    into, order = into.sort(stable=True)
    firsts = torch.searchsorted(into, torch.arange(sums))
    weights = weights[order].to(rows.dtype)
    return F.embedding_bag(taken[order], rows, firsts, mode="sum", per_sample_weights=weights)
