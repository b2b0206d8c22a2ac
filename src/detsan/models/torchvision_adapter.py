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
        return torchvision_losses(self.network, images, targets)

    def detect(self, images: list[Tensor]) -> list[Detections]:
        return [_detections(found) for found in self.network(images)]

    def pretrained_parameters(self) -> Iterator[nn.Parameter]:
        return iter(())


def torchvision_losses(
    network: nn.Module, images: list[Tensor], targets: list[Target]
) -> dict[str, Tensor]:
    """The losses even after `eval()`, with the normalisation layers left in their mode."""
    # Only these modules' flags choose losses over detections. `train()` would reach the norms too.
    choosers = [network, *(getattr(network, name, network) for name in ("rpn", "roi_heads"))]
    was_training = network.training
    for module in choosers:
        module.training = True
    try:
        losses: dict[str, Tensor] = network(images, targets)
    finally:
        for module in choosers:
            module.training = was_training
    return losses


def _detections(found: dict[str, Tensor]) -> Detections:
    boxes, labels, scores = found["boxes"], found["labels"], found["scores"]
    if "masks" not in found:
        return Detections(boxes, labels, scores)
    height, width = found["masks"].shape[2:]
    whole = boxes.new_tensor([0, 0, width, height]).expand_as(boxes)
    return Detections(boxes, labels, scores, found["masks"][:, 0], whole)
