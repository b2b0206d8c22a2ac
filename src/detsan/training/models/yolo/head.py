"""YOLOv3's head on any backbone, and its outputs as one flat list of slots."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detsan.training.models.backbone import Backbone

_MAX_LOG_SIZE = 8.0  # an untrained head must not overflow exp

_NORM_EPS = 1e-6  # checkpoints do not store it, so it must not change
_INITIAL_OBJECTNESS = 0.01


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
        centers = (raw[..., :2].sigmoid() + self.cells[slots]) * self.strides[slots]
        halves = raw[..., 2:4].clamp(max=_MAX_LOG_SIZE).exp() * self.anchors_wh[slots] / 2
        return torch.cat([centers - halves, centers + halves], -1)

    def touching(self, regions: Tensor) -> Tensor:
        """Return (B, S) whether any pixel of each slot's cell lies in the (B, H, W) regions."""
        planes = regions[:, None].float()
        pooled = (F.max_pool2d(planes, stride).flatten(1) > 0 for stride, _ in self.scales)
        each = zip(pooled, self.scales, strict=True)
        return torch.cat([cells.repeat_interleave(len(s.anchors), 1) for cells, s in each], 1)


class TimmNetwork(nn.Module):
    """Takes (B, 3, H, W) from 0 to 1, and returns one raw map per scale, finest first."""

    def __init__(
        self,
        backbone: Backbone,
        scales: Sequence[Scale],
        widths: Sequence[int],
        pairs: int,
        classes: int,
    ) -> None:
        """Each scale has `pairs` of convolutions: 1 x 1 to its width, and 3 x 3 to twice that."""
        super().__init__()
        self.backbone, self.scales, self.coarsest_stride = backbone, list(scales), scales[-1].stride
        self.register_buffer("mean", torch.tensor(backbone.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(backbone.std).view(3, 1, 1), persistent=False)
        self.trunks, self.predictors, self.bridges = (nn.ModuleList() for _ in range(3))
        for level, (channels, width) in enumerate(zip(backbone.channels, widths, strict=True)):
            if level + 1 < len(widths):
                self.bridges.append(_block(widths[level + 1], width, 1))
                channels += width
            trunk = [_block(channels, width, 1)]
            for _ in range(pairs - 1):
                trunk += [_block(width, 2 * width, 3), _block(2 * width, width, 1)]
            output = nn.Conv2d(2 * width, len(scales[level].anchors) * (5 + classes), 1)
            init_objectness_bias(output, len(scales[level].anchors))
            self.trunks.append(nn.Sequential(*trunk))
            self.predictors.append(nn.Sequential(_block(width, 2 * width, 3), output))

    def forward(self, images: Tensor) -> list[Tensor]:
        features = self.backbone((images - self.get_buffer("mean")) / self.get_buffer("std"))
        maps: list[Tensor] = []
        branch = None
        for level, feature in reversed(list(enumerate(features))):
            if branch is not None:
                feature = torch.cat(
                    [F.interpolate(self.bridges[level](branch), scale_factor=2), feature], 1
                )
            branch = self.trunks[level](feature)
            maps.insert(0, self.predictors[level](branch))
        return maps


def init_objectness_bias(output: nn.Module, anchors: int) -> None:
    """Start with a low objectness. Otherwise the background loss dominates the first steps."""
    if isinstance(bias := output.bias, Tensor):
        with torch.no_grad():
            bias.view(anchors, -1)[:, 4] = math.log(_INITIAL_OBJECTNESS / (1 - _INITIAL_OBJECTNESS))


def _block(inputs: int, outputs: int, size: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False),
        nn.BatchNorm2d(outputs, _NORM_EPS),
        nn.LeakyReLU(0.1, inplace=True),
    )
