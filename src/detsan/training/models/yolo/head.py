"""YOLOv3's head on any backbone. Each scale is joined with the upsampled coarser one."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detsan.training.models.backbone import Backbone
from detsan.training.models.yolo.grid import Scale

_NORM_EPS = 1e-6  # checkpoints do not store it, so it must not change
_INITIAL_OBJECTNESS = 0.01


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
