"""What the users' tests in tests/testing do."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


def look_up(index):
    return torch.zeros(3)[torch.tensor([index])]


def train(steps=3, scale=1.0, clears=True, rate=0.01):
    torch.manual_seed(0)
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), rate)
    for inputs in DataLoader(torch.rand(2 * steps, 2), 2):
        if clears:
            optimizer.zero_grad()
        F.mse_loss(model(inputs), (inputs[:, :1] * scale).log()).backward()
        optimizer.step()


def broadcast():
    F.mse_loss(nn.Linear(2, 1)(torch.rand(4, 2)), torch.rand(4)).backward()


def refuse_nan():
    model = nn.Linear(2, 1)
    for inputs in DataLoader(torch.zeros(4, 2), 2):
        loss = nn.MSELoss()(model(inputs), inputs[:, :1].log())
        if not loss.isfinite():
            raise ValueError("the loss is not finite")
