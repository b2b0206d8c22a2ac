"""The detector interface that training and prediction use."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# "boxes": (N, 4) xyxy pixels. "labels": (N,) from 0, with no background class.
# "masks": (N, H, W) of 0 and 1, for a detector that segments. N may be 0.
# "ignore": (H, W) booleans, optional: pixels that must not be learned as background.
Target = dict[str, Tensor]

COCO_MAX_DETECTIONS = 100


@dataclass(frozen=True)
class Detections:
    """The objects detected in one image, best first.

    Masks are kept as small grids until they are needed, since 100 full-size masks can take
    gigabytes.
    """

    boxes_xyxy: Tensor  # (N, 4)
    labels: Tensor  # (N,) from 0
    scores: Tensor  # (N,)
    mask_grids: Tensor | None = None  # (N, M, M) probabilities
    mask_spans_xyxy: Tensor | None = None  # (N, 4) the region that each grid covers

    def resized(self, from_hw: Sequence[int], to_hw: Sequence[int]) -> "Detections":
        """Rescale the detections from an image of `from_hw` to the same image at `to_hw`."""
        scale = self.boxes_xyxy.new_tensor([to_hw[1] / from_hw[1], to_hw[0] / from_hw[0]] * 2)
        spans = None if self.mask_spans_xyxy is None else self.mask_spans_xyxy * scale
        return replace(self, boxes_xyxy=self.boxes_xyxy * scale, mask_spans_xyxy=spans)

    def masks(self, size_hw: Sequence[int]) -> Iterator[Tensor]:
        """Yield each object's (H, W) boolean mask on the CPU. Yield nothing without mask grids."""
        if self.mask_grids is not None and self.mask_spans_xyxy is not None:
            spans = self.mask_spans_xyxy.tolist()
            for grid, span in zip(self.mask_grids.float().cpu(), spans, strict=True):
                yield _paste(grid, span, size_hw)


class Detector(nn.Module, ABC):
    """A detector. It takes (3, H, W) float images from 0 to 1, of any size, and never resizes."""

    weights_note: str | None = None  # a message for the user about the initial weights

    @abstractmethod
    def forward(self, images: list[Tensor], targets: list[Target]) -> dict[str, Tensor]:
        """Return the loss terms by name. In eval mode this does not update running statistics."""

    @abstractmethod
    def detect(self, images: list[Tensor]) -> list[Detections]:
        """Return the detections of each image, in its pixels. Call `eval()` first."""

    @abstractmethod
    def pretrained_parameters(self) -> Iterator[nn.Parameter]:
        """Yield the pretrained parameters, which may get a lower learning rate."""


def _paste(grid: Tensor, span_xyxy: list[float], size_hw: Sequence[int]) -> Tensor:
    # torchvision rounds the box to whole pixels first, which is a large error in a small object.
    x1, y1, x2, y2 = span_xyxy
    rows, grid_y = _covered_pixels(y1, y2, size_hw[0])
    columns, grid_x = _covered_pixels(x1, x2, size_hw[1])
    mask = torch.zeros(*size_hw, dtype=torch.bool)
    if len(grid_x) and len(grid_y):
        points = torch.stack(torch.meshgrid(grid_x, grid_y, indexing="xy"), dim=-1)
        sampled = F.grid_sample(grid[None, None], points[None], align_corners=False)
        mask[rows, columns] = sampled[0, 0] >= 0.5
    return mask


def _covered_pixels(start: float, end: float, limit: int) -> tuple[slice, Tensor]:
    """Return the pixels that a span touches, and their centres relative to it, from -1 to 1."""
    first = max(0, int(start))
    last = max(first, min(limit, int(end) + 1))
    centres = torch.arange(first, last) + 0.5
    return slice(first, last), (centres - start) / (end - start) * 2 - 1
