"""Optimizers that skip a step, take one back, or train a model that is split over ranks."""

import math

import kit
import lightning
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import yolo_kit
from scripts import indices, only, watch
from torch import nn
from yolo_kit import Detector, Spoiled, at_objects

from detsan.sanitizer.checks.nonfinite import optimizers

pytestmark = pytest.mark.usefixtures("_both_modes")


def log_offsets(output, rows):
    return (at_objects(output, rows)[:, 1] - (rows[:, 2] - 0.5).abs().log()).square().mean()


def root_in_backward(output, rows):
    return (at_objects(output, rows)[:, 1].square() * (rows[:, 2] - 0.5).abs()).sqrt().mean()


def batches():
    """Sample 10 has a valid box in the middle, on which these losses fail."""
    return yolo_kit.loader(Spoiled(1, 0.5))


class Momentum(torch.optim.Optimizer):
    """On bad gradients it does what `on_bad` says: "skip", "use" or "raise"."""

    def __init__(self, weights, on_bad):
        super().__init__(weights, {"lr": 0.01})
        self.on_bad, self.skipped = on_bad, 0

    def step(self, closure=None):
        if closure:
            closure()
        weights = [w for w in self.param_groups[0]["params"] if w.grad is not None]
        if self.on_bad != "use" and not all(w.grad.isfinite().all() for w in weights):
            if self.on_bad == "raise":
                raise ArithmeticError
            self.skipped += 1
            return
        for weight in weights:
            speed = self.state[weight].setdefault("speed", torch.zeros_like(weight))
            weight.data -= 0.01 * speed.mul_(0.9).add_(weight.grad)


def fit(loss, on_bad, loader=None, **options):
    model = Detector(loss)
    optimizer = Momentum(model.parameters(), on_bad)

    def train():
        for batch in loader or batches():
            optimizer.zero_grad()
            model(*batch).backward()
            optimizer.step()

    findings = watch(train, [ArithmeticError], **options)
    values = [*model.parameters(), *(own["speed"] for own in optimizer.state.values())]
    return findings, optimizer, all(value.isfinite().all() for value in values)


def test_an_optimizer_may_skip_bad_gradients_itself():
    findings, optimizer, _ = fit(root_in_backward, "skip")
    assert (findings, optimizer.skipped) == ([], 1)
    assert indices(only(fit(log_offsets, "skip")[0], "non-finite-value", "warning")) == [10]


@pytest.mark.parametrize("on_error", ["stop", "report"])
def test_a_step_that_uses_them_is_an_error_and_is_undone(on_error):
    findings, _, is_finite = fit(root_in_backward, "use", on_error=on_error)
    assert indices(only(findings, "non-finite-gradient", "error")) == [10]
    assert is_finite


def test_a_step_that_is_too_large_to_undo_says_so(monkeypatch):
    monkeypatch.setattr(optimizers, "_MAX_COPY_BYTES", 100)
    finding = only(fit(root_in_backward, "use")[0], "non-finite-gradient", "error")
    assert "no longer finite" in finding.notes[-1]


def test_an_optimizer_that_raises_on_them_is_told_the_origin():
    assert fit(root_in_backward, "raise")[0][0].rule == "non-finite-gradient"


def test_an_optimizer_that_skips_every_step_is_reported():
    loader = yolo_kit.loader(yolo_kit.GridBlocks(36), 1)
    findings, _, _ = fit(lambda output, rows: (output * 0).sqrt().mean(), "skip", loader)
    assert "in a row" in only(findings, "non-finite-gradient", "warning").notes[0]


def test_a_step_with_a_closure_is_undone_and_traced():
    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return log_offsets(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return Momentum(self.parameters(), "use")

    module = Module()
    module.net = yolo_kit.network()
    finding = only(watch(lambda: kit.trainer().fit(module, batches())), "non-finite-value", "error")
    assert indices(finding) == [10]
    assert all(weight.isfinite().all() for weight in module.parameters())


def fit_rate(mean, **options):
    """The findings of fitting a Poisson rate with L-BFGS, the rate, and the highest loss."""
    log_rate, losses = torch.zeros(1, requires_grad=True), []

    def train():
        optimizer = torch.optim.LBFGS([log_rate], max_iter=50, **options)

        def closure():
            optimizer.zero_grad()
            loss = (log_rate.exp() - mean * log_rate).sum()
            losses.append(loss.item())
            loss.backward()
            return loss

        optimizer.step(closure)

    return watch(train), log_rate.exp().item(), max(losses)


def test_a_line_search_may_try_steps_that_are_far_too_long():
    findings, rate, worst = fit_rate(400, line_search_fn="strong_wolfe")
    assert (findings, rate) == ([], pytest.approx(400, rel=0.01))
    assert worst > 1e4


def test_without_a_line_search_such_steps_are_a_fault():
    assert fit_rate(400)[0][-1].severity == "error"


def test_a_line_search_that_overflows_is_a_fault():
    assert fit_rate(400, lr=100, line_search_fn="strong_wolfe")[0][-1].severity == "error"


@pytest.fixture
def split_head(tmp_path, monkeypatch):
    parallel = pytest.importorskip("torch.distributed.tensor.parallel")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    plan = parallel.ColwiseParallel(use_local_output=False)
    mesh = dist.device_mesh.init_device_mesh("cpu", (1,))
    with parallel.loss_parallel():
        yield parallel.parallelize_module(nn.Linear(8, 6), mesh, plan)
    dist.destroy_process_group()


@pytest.mark.skipif(torch.__version__ < "2.5", reason="DTensor is not public yet")
def test_the_loss_of_a_split_head_is_checked(split_head):
    def train(features):
        optimizer = torch.optim.SGD(split_head.parameters(), lr=0.1)
        for _ in range(2):
            optimizer.zero_grad()
            F.cross_entropy(split_head(features), torch.tensor([0, 5])).backward()
            optimizer.step()

    assert watch(lambda: train(torch.rand(2, 8))) == []
    only(watch(lambda: train(torch.full((2, 8), math.nan))), "non-finite-value", "error")
