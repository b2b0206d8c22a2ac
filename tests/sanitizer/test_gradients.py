import pytest
import torch
from scripts import is_blamed, only, watch
from torch import nn

pytestmark = pytest.mark.usefixtures("_both_modes")


def train(clear, accumulate=1, steps=12):
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(1, steps * accumulate + 1):
        model(torch.rand(8, 4)).square().mean().backward()
        if step % accumulate == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()  # blame
            clear(model)


@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_loop_that_never_clears_is_reported_once(accumulate):
    findings = watch(lambda: train(lambda model: None, accumulate))
    finding = only(findings, "gradients-not-cleared", "warning")
    assert is_blamed(finding)
    assert finding.count == 1


CLEARING = {
    "to none": lambda model: model.zero_grad(),
    "to zero": lambda model: model.zero_grad(set_to_none=False),
    "through data": lambda model: [weight.grad.data.zero_() for weight in model.parameters()],
    "as momentum": lambda model: [weight.grad.mul_(0.9) for weight in model.parameters()],
}


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("how", CLEARING)
def test_every_way_of_clearing_is_accepted(how, accumulate):
    assert watch(lambda: train(CLEARING[how], accumulate)) == []


def test_a_discriminator_is_cleared_only_before_its_own_backward_pass():
    generator, critic = nn.Linear(4, 4), nn.Linear(4, 1)
    optimizers = [torch.optim.SGD(net.parameters(), lr=0.01) for net in (generator, critic)]

    def play():
        for _ in range(12):
            for optimizer, sign in zip(optimizers, (1, -1), strict=True):
                optimizer.zero_grad(set_to_none=False)
                (sign * critic(generator(torch.rand(8, 4))).tanh().mean()).backward()
                optimizer.step()

    assert watch(play) == []


def test_master_weights_whose_gradients_are_overwritten():
    model = nn.Linear(4, 1, bias=False)
    master = model.weight.detach().clone().requires_grad_()
    master.grad = torch.zeros_like(master)
    optimizer = torch.optim.SGD([master], lr=0.01)

    def fit():
        for _ in range(12):
            model.zero_grad()
            model(torch.rand(8, 4)).square().mean().backward()
            master.grad.copy_(model.weight.grad)
            optimizer.step()

    assert watch(fit) == []
