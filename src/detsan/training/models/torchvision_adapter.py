"""Adapting a user's torchvision detector to `Detector`. Its label numbering is unchanged."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from detsan.training.models.detector import Detections, Detector, Target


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
        return [_detections(output) for output in self.network(images)]

    def pretrained_parameters(self) -> Iterator[nn.Parameter]:
        return iter(())


def torchvision_losses(
    network: nn.Module, images: list[Tensor], targets: list[Target]
) -> dict[str, Tensor]:
    """Compute the losses, also in eval mode, without changing the normalization layers' mode."""
    # Only these modules' flags select losses or detections. `train()` would also switch the norms.
    switched = [network, *(getattr(network, name, network) for name in ("rpn", "roi_heads"))]
    was_training = network.training
    for module in switched:
        module.training = True
    try:
        losses: dict[str, Tensor] = network(images, targets)
    finally:
        for module in switched:
            module.training = was_training
    return losses


def _detections(output: dict[str, Tensor]) -> Detections:
    boxes, labels, scores = output["boxes"], output["labels"], output["scores"]
    if "masks" not in output:
        return Detections(boxes, labels, scores)
    height, width = output["masks"].shape[2:]
    whole = boxes.new_tensor([0, 0, width, height]).expand_as(boxes)
    return Detections(boxes, labels, scores, output["masks"][:, 0], whole)
