"""All anchors of all cells and scales as one flat list. Each entry is called a slot."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_MAX_LOG_SIZE = 8.0  # an untrained head must not overflow exp


class Scale(NamedTuple):
    stride: int
    anchors: tuple[tuple[float, float], ...]  # widths and heights, in pixels


@dataclass(frozen=True)
class Grid:
    """The S slots, ordered by scale, row, column and anchor. All tensors are float32."""

    scales: Sequence[Scale]
    size_hw: tuple[int, int]  # of the padded input; a multiple of every stride
    cells: Tensor  # (S, 2) column and row
    strides: Tensor  # (S, 1)
    anchors_wh: Tensor  # (S, 2)

    @classmethod
    def of(cls, scales: Sequence[Scale], size_hw: tuple[int, int], device: torch.device) -> "Grid":
        parts = []
        for stride, anchors in scales:
            ranges = (torch.arange(side // stride, dtype=torch.float32) for side in size_hw)
            cells = torch.cartesian_prod(*ranges).flip(1).repeat_interleave(len(anchors), 0)
            per_anchor = torch.tensor(
                [(stride, *anchor) for anchor in anchors], dtype=torch.float32
            )
            parts.append(torch.cat([cells, per_anchor.repeat(len(cells) // len(anchors), 1)], 1))
        return cls(scales, size_hw, *torch.cat(parts).to(device).split([2, 1, 2], 1))

    def __len__(self) -> int:
        return len(self.cells)

    def flatten(self, maps: Sequence[Tensor]) -> Tensor:
        """Join (B, A * F, H, W) maps into (B, S, F). F is x, y, w, h, objectness and classes."""
        fields = maps[0].shape[1] // len(self.scales[0].anchors)
        flat = [each.permute(0, 2, 3, 1).reshape(each.shape[0], -1, fields) for each in maps]
        return torch.cat(flat, 1).float()

    def decode(self, raw: Tensor, slots: Tensor | slice = slice(None)) -> Tensor:
        """Decode the raw outputs of these slots to (..., 4) xyxy pixels."""
        centres = (raw[..., :2].sigmoid() + self.cells[slots]) * self.strides[slots]
        halves = raw[..., 2:4].clamp(max=_MAX_LOG_SIZE).exp() * self.anchors_wh[slots] / 2
        return torch.cat([centres - halves, centres + halves], -1)

    def touching(self, regions: Tensor) -> Tensor:
        """Return (B, S) whether any pixel of each slot's cell lies in the (B, H, W) regions."""
        planes = regions[:, None].float()
        pooled = (F.max_pool2d(planes, stride).flatten(1) > 0 for stride, _ in self.scales)
        each = zip(pooled, self.scales, strict=True)
        return torch.cat([cells.repeat_interleave(len(s.anchors), 1) for cells, s in each], 1)
