"""Each job of a sweep counts its own steps and epochs."""

import pytest
import torch
from scripts import only, watch
from torch import nn
from torch.utils.data import DataLoader


class Model(nn.Linear):
    """It reads out of bounds at the given call."""

    def __init__(self, fails_at=None):
        super().__init__(2, 1)
        self.fails_at, self.calls = fails_at, 0

    def forward(self, inputs):
        index = torch.tensor([5 * (self.calls == self.fails_at)])
        self.calls += 1
        return super().forward(inputs)[index].sum()


def sgd(*parameters):
    return torch.optim.SGD(parameters, 0.01)


def update(model, optimizer, batch):
    optimizer.zero_grad()
    model(batch).backward()
    optimizer.step()


def loader():
    return DataLoader(torch.ones(8, 2), 2)


def fit(model, epochs=2, optimizer=None, batches=loader):
    optimizer = optimizer or sgd(*model.parameters())
    for _ in range(epochs):
        for batch in batches():
            update(model, optimizer, batch)


def position(action):
    finding = only([f for f in watch(action) if f.severity != "note"], "index-out-of-bounds")
    return finding.epoch, finding.step


@pytest.mark.parametrize(("fails_at", "expected"), [(0, (0, 0)), (5, (1, 5))])
def test_each_job_starts_at_zero(fails_at, expected):
    models = [Model(), Model(), Model(fails_at)]
    assert position(lambda: [fit(model) for model in models]) == expected


def test_jobs_without_a_loader():
    def sweep():
        for fails_at in (None, 1):
            fit(Model(fails_at), batches=lambda: [torch.ones(2, 2)])

    assert position(sweep) == (None, 1)


def test_a_second_optimizer_for_the_same_model_continues_the_job():
    def stages():
        model = Model(fails_at=9)
        fit(model, optimizer=sgd(model.bias))
        fit(model, optimizer=sgd(model.weight))

    assert position(stages) == (2, 9)


@pytest.mark.parametrize("joins_at", [0, 1])
def test_a_gan_is_one_job(joins_at):
    def gan():
        generator, discriminator = Model(fails_at=9), Model()
        players = [(generator, sgd(*generator.parameters()))]
        for epoch in range(3):
            if epoch == joins_at:
                players.insert(0, (discriminator, sgd(*discriminator.parameters())))
            for batch in loader():
                for model, optimizer in players:
                    update(model, optimizer, batch)

    assert position(gan) == (2, 9)


def test_a_job_continues_after_a_temporary_model():
    def with_probes():
        model = Model(fails_at=9)
        optimizer = sgd(*model.parameters())
        for _ in range(3):
            fit(model, 1, optimizer)
            fit(Model())

    assert position(with_probes) == (2, 9)
