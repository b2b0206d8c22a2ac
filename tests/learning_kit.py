"""A tiny model and the loops around it, for the rules about weights and optimizers."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Net(nn.Module):
    def __init__(self, classes=3, width=4, dropout=0.0):
        super().__init__()
        self.backbone = nn.Sequential(
            nn.Conv2d(3, width, 3, padding=1),
            nn.BatchNorm2d(width),
            nn.Conv2d(width, width, 3, padding=1),
        )
        self.neck = nn.Sequential(nn.Conv2d(width, width, 1), nn.Dropout(dropout))
        self.head = nn.Conv2d(width, classes, 1)

    def forward(self, images):
        return self.head(self.neck(self.backbone(images)))


def batches(count=4, device="cpu"):
    return DataLoader(TensorDataset(torch.rand(2 * count, 3, 4, 4).to(device)), 2)


def loss_of(model, images):
    return (model(images) - 1).square().mean()


def sgd(parameters, lr=0.01):
    return torch.optim.SGD(parameters, lr=lr, momentum=0.9)


def train(model, optimizer=None, epochs=1, count=4, each_step=None, device="cpu"):
    optimizer = optimizer or sgd(model.parameters())
    model.train()
    for _ in range(epochs):
        for (images,) in batches(count, device):
            optimizer.zero_grad()
            loss_of(model, images).backward()
            optimizer.step()
            if each_step:
                each_step()
    return model


@torch.no_grad()
def predict(model, device="cpu"):
    model.eval()
    return [model(images) for (images,) in batches(2, device)]
