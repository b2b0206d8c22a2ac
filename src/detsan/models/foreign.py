"""A user's own torchvision detector, behind our interface. Its labels stay as it numbers them."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from detsan.models.detector import Detections, Detector, Target


class TorchvisionDetector(Detector):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network: Any = network

    @property
    def has_masks(self) -> bool:
        return getattr(getattr(self.network, "roi_heads", None), "mask_predictor", None) is not None

    def forward(self, images: list[Tensor], targets: list[Target]) -> dict[str, Tensor]:
        # Only these flags choose losses over detections. `train()` would reach the norms too.
        choosers = [
            self.network,
            *(getattr(self.network, n, self.network) for n in ("rpn", "roi_heads")),
        ]
        for module in choosers:
            module.training = True
        try:
            losses: dict[str, Tensor] = self.network(images, targets)
        finally:
            for module in choosers:
                module.training = self.training
        return losses

    def detect(self, images: list[Tensor]) -> list[Detections]:
        return [_detections(found) for found in self.network(images)]

    def pretrained_parameters(self) -> Iterator[nn.Parameter]:
        return iter(())


def _detections(found: dict[str, Tensor]) -> Detections:
    boxes, labels, scores = found["boxes"], found["labels"], found["scores"]
    if "masks" not in found:
        return Detections(boxes, labels, scores)
    height, width = found["masks"].shape[2:]
    whole = boxes.new_tensor([0, 0, width, height]).expand_as(boxes)
    return Detections(boxes, labels, scores, found["masks"][:, 0], whole)
