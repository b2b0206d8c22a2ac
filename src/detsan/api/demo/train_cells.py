"""A typical Mask R-CNN script in Lightning. It has one bug, and does not import detsan."""

import logging
import warnings
from pathlib import Path
from typing import Any

import lightning
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision.models.detection import maskrcnn_resnet50_fpn
from torchvision.ops import masks_to_boxes
from torchvision.transforms.functional import pil_to_tensor, to_tensor


class Cells(Dataset[Any]):
    def __init__(self, folder: Path) -> None:
        self.image_files = sorted(folder.glob("images/*.png"))
        self.mask_files = sorted(folder.glob("masks/*.png"))

    def __len__(self) -> int:
        return len(self.image_files)

    def __getitem__(self, index: int) -> Any:
        id_map = Image.open(self.mask_files[index])
        ids = pil_to_tensor(id_map).unique()[1:]
        planes = pil_to_tensor(id_map) == ids[:, None, None]
        target = {
            "boxes": masks_to_boxes(planes),
            "labels": torch.ones(len(ids), dtype=torch.int64),
            "masks": planes.any(0, keepdim=True),  # the bug: one plane for all the cells
        }
        return to_tensor(Image.open(self.image_files[index])), target


class Segmenter(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = maskrcnn_resnet50_fpn(weights_backbone=None, num_classes=2, min_size=128)

    def training_step(self, batch: Any) -> Any:
        images, targets = batch
        losses = self.model(images, targets)
        return sum(losses.values())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


def collate(samples: list[Any]) -> Any:
    return tuple(zip(*samples, strict=True))


if __name__ == "__main__":
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")
    loader = DataLoader(Cells(Path("cells/train")), batch_size=2, collate_fn=collate)
    trainer = lightning.Trainer(max_epochs=1, devices=1, barebones=True)
    trainer.fit(Segmenter(), loader)
