"""A head reshapes by the training batch size, but validation uses a different batch size."""

import torch
from common import is_fixed
from torch import nn

TRAINING_BATCH, REGIONS = 2, 10


class Head(nn.Linear):
    def forward(self, regions):
        images = len(regions) if is_fixed() else TRAINING_BATCH
        scores = super().forward(regions).reshape(images, -1)
        return scores.index_select(1, torch.arange(REGIONS))


head = Head(8, 1)
head(torch.rand(TRAINING_BATCH, REGIONS, 8)).sum().backward()
with torch.no_grad():
    head.eval()(torch.rand(1, REGIONS, 8))
