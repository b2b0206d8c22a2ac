"""One box's center is on the image's right edge, which is one past YOLO's last grid cell."""

import torch
import torch.nn.functional as F
from common import SIDE, is_fixed
from torch import nn
from torch.utils.data import DataLoader, Dataset

GRID = 8


class Frames(Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        center = [1.0 if index == 3 else 0.1 * index + 0.2, 0.5]
        return torch.rand(3, SIDE, SIDE), torch.tensor(center)


model = nn.Conv2d(3, 1, SIDE // GRID, stride=SIDE // GRID)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for images, centers in DataLoader(Frames(), batch_size=2):
    scores = model(images)[:, 0]
    cells = (centers * GRID).long()
    if is_fixed():
        cells = cells.clamp(max=GRID - 1)
    objects = torch.zeros_like(scores)
    objects[torch.arange(len(images)), cells[:, 1], cells[:, 0]] = 1
    optimizer.zero_grad()
    F.binary_cross_entropy_with_logits(scores, objects).backward()
    optimizer.step()
