"""What the examples share: synthetic cell images, and detectors small enough to start at once."""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision.models.detection import FasterRCNN, MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import masks_to_boxes

SIDE = 64


def is_fixed():
    return "--fixed" in sys.argv


class Cells(Dataset):
    """Three square cells per image. A subclass can change how the id map becomes a target."""

    def __len__(self):
        return 4

    def __getitem__(self, index):
        id_map = torch.zeros(SIDE, SIDE, dtype=torch.long)
        for cell in range(3):
            left, top = 2 + 20 * cell, 4 + 9 * index
            id_map[top : top + 16, left : left + 16] = cell + 1
        image = (id_map > 0).float().expand(3, -1, -1) * 0.8
        return image, self.target(id_map, index)

    def target(self, id_map, index):
        masks = (id_map == id_map.unique()[1:, None, None]).to(torch.uint8)
        labels = torch.ones(len(masks), dtype=torch.long)
        return {"boxes": masks_to_boxes(masks), "labels": labels, "masks": masks}


def batches(dataset):
    return DataLoader(dataset, 2, collate_fn=lambda batch: tuple(zip(*batch, strict=True)))


def detector(with_masks=True):
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Conv2d(3, 8, 4, stride=4), nn.ReLU())
    backbone.out_channels = 8
    return (MaskRCNN if with_masks else FasterRCNN)(
        backbone,
        num_classes=2,
        min_size=SIDE,
        rpn_anchor_generator=AnchorGenerator(((16,),), ((1.0,),)),
        box_batch_size_per_image=16,
    )


def train(model, loader):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    for images, targets in loader:
        loss = sum(model(images, targets).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
