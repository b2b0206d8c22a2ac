"""Losses that raise nothing, and teach nothing or the wrong thing."""

import math
from operator import methodcaller

import kit
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yolo_kit
from scripts import is_blamed, only, watch

pytestmark = pytest.mark.filterwarnings("ignore:Using a target size")


def combined_by(combine, steps=4):
    model = kit.faster_rcnn().train()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def train():
        for images, targets in kit.loader(kit.Blocks(2 * steps)):
            total = combine(model(images, targets))
            optimizer.zero_grad()
            total.backward()
            optimizer.step()

    return watch(train)


def stacked(losses):
    return torch.stack(list(losses.values()))


def clamp_each(losses):
    return sum(term.clamp(max=0.5) for term in losses.values())  # blame


def clamp_the_stack(losses):
    return stacked(losses).clamp(0, 0.5).mean()  # blame


def minimum(losses):
    return torch.minimum(sum(losses.values()), torch.tensor(0.5))  # blame


def where(losses):
    return torch.where(stacked(losses) > 0.5, 0.5, stacked(losses)).sum()  # blame


def write_into_the_stack(losses):
    terms = stacked(losses)
    terms[terms > 0.5] = 0.5  # blame
    return terms.sum()


def overwrite(losses):
    losses["loss_objectness"] = torch.tensor(0.5)  # blame
    return sum(losses.values())


def detach(losses):
    losses["loss_objectness"] = losses["loss_objectness"].detach()  # blame
    return 2 * sum(losses.values())


def builtin_min(losses):
    terms = [min(term, torch.tensor(0.7)) for term in losses.values()]  # blame
    return 3 * sum(terms)


def replace_the_total(losses):
    total = sum(losses.values())
    return torch.tensor(0.5, requires_grad=True) if total > 0.5 else total  # blame


def add_a_number(losses):
    first, *rest = losses.values()
    return first.item() + 2 * sum(rest)  # blame


def add_a_copy(losses):
    first, *rest = losses.values()
    return first.detach() + sum(rest).sqrt()  # blame


CAPS = [clamp_each, clamp_the_stack, minimum, where, write_into_the_stack]
CUTS = [overwrite, detach, builtin_min, replace_the_total, add_a_number, add_a_copy]


@pytest.mark.usefixtures("_both_modes")
@pytest.mark.parametrize("combine", CAPS + CUTS)
def test_a_term_without_a_gradient(combine):
    assert is_blamed(only(combined_by(combine), "loss-clamped", "warning"))


def test_a_loss_rebuilt_from_numbers():
    def rebuilt(losses):
        return torch.tensor(sum(term.item() for term in losses.values()), requires_grad=True)

    assert "detached" in only(combined_by(rebuilt), "loss-clamped", "warning").message


def test_a_cap_that_is_first_hit_late():
    calls = []

    def late(losses):
        calls.append(None)
        return (sum(losses.values()) * (100 if len(calls) == 7 else 1)).clamp(max=10)  # blame

    finding = only(combined_by(late, steps=8), "loss-clamped")
    assert is_blamed(finding)
    assert (finding.step, finding.count) == (6, 1)


def reweighted(losses):
    losses["loss_objectness"] = 2 * losses["loss_objectness"]
    return sum(losses.values())


VALID = {
    "a cap that is never hit": lambda losses: stacked(losses).clamp(0, 100).sum(),
    "a hinge": lambda losses: sum((term - 0.5).clamp(min=0) for term in losses.values()),
    "the better of two": lambda losses: torch.minimum(*stacked(losses).view(2, 2).sum(0)),
    "weights": lambda losses: (stacked(losses)[None] * torch.tensor([1, 0, 2, 1])).sum(),
    "a weight written back": reweighted,
    "a bounded divisor": lambda losses: stacked(losses).sum() / stacked(losses).sum().clamp(0, 0.1),
    "a bound in a formula": lambda losses: -(stacked(losses).sum().clamp(max=0.5)).log(),
    "a bounded factor": lambda losses: stacked(losses).sum() * stacked(losses).sum().clamp(max=0.5),
    "a term of 0 that is replaced": lambda losses: (
        stacked(losses).sum() + torch.where(torch.tensor(False), 0 * stacked(losses).sum(), 0)
    ),
    "an empty mean whose NaN is replaced": lambda losses: (
        stacked(losses).sum() + stacked(losses)[None][:0].mean().nan_to_num()
    ),
    "a running total for the log": lambda losses: (
        sum(term.detach() for term in losses.values()),
        sum(losses.values()),
    )[1],
    "a bounded learned scale": lambda losses: (
        sum(losses.values()) * torch.tensor(5.0, requires_grad=True).clamp(max=1)
    ),
}


@pytest.mark.parametrize("name", VALID)
def test_valid_ways_to_combine_terms(name):
    assert not combined_by(VALID[name])


def filtered(losses):
    return sum(term for name, term in losses.items() if name != "loss_box_reg")


def popped(losses):
    losses.pop("loss_box_reg")
    return sum(losses.values())


def weighted_from_zero(losses):
    return torch.zeros(()) + 2 * filtered(losses) + 0.0


@pytest.mark.parametrize("combine", [filtered, popped, weighted_from_zero])
def test_a_term_that_is_plainly_left_out_is_a_note(combine):
    assert "loss_box_reg" in only(combined_by(combine), "loss-clamped", "note").message


def outputs_combined_by(pack, combine):
    model = yolo_kit.Detector(
        lambda output, rows: pack(output.square().mean(), output.abs().mean())
    )
    batches = yolo_kit.loader(yolo_kit.GridBlocks(8))
    return watch(lambda: [combine(model(*batch)).backward() for batch in batches])


def test_terms_in_a_tuple():
    findings = outputs_combined_by(lambda *terms: terms, lambda t: t[0] + t[1].item())  # blame
    assert is_blamed(only(findings, "loss-clamped", "warning"))
    assert not outputs_combined_by(lambda *terms: terms, lambda terms: terms[0])


@pytest.mark.parametrize(
    ("used", "name", "warnings"),
    [("classification", "bbox_regression", 1), ("box", "mean_iou", 0), ("loss", "loss_box", 0)],
)
def test_a_metric_or_a_part_of_a_total_is_not_a_loss_term(used, name, warnings):
    def combine(output):
        output[name] = output[name].item()
        return output[used]

    findings = outputs_combined_by(lambda a, b: {used: a, name: b}, combine)
    assert [finding.rule for finding in findings] == ["loss-clamped"] * warnings


def test_one_backward_pass_per_term():
    def one_by_one(losses):
        *first, last = losses.values()
        for term in first:
            term.backward(retain_graph=True)
        return last

    assert not combined_by(one_by_one)


@pytest.mark.parametrize("loss", [F.mse_loss, F.l1_loss, F.smooth_l1_loss, torch.nn.HuberLoss()])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_broadcasting(loss, mode):
    def compare():
        with mode():
            loss(torch.ones(4, 1), torch.ones(4))  # blame

    finding = only(watch(compare), "loss-broadcast", "warning")
    assert is_blamed(finding)
    assert "(4, 1) with (4,)" in finding.message


def test_broadcasting_that_repeats_nothing_or_is_intended():
    def compare():
        F.mse_loss(torch.ones(1, 4), torch.ones(4))
        F.mse_loss(torch.ones(4), torch.tensor(0.0))
        F.mse_loss(torch.ones(4, 4), torch.ones(4).expand(4, 4))
        torch.broadcast_tensors(torch.ones(4, 1), torch.ones(4))

    assert not watch(compare)


NOTHING = torch.zeros(0, 3)
MEANS = [
    lambda: NOTHING.mean(),  # blame
    lambda: NOTHING.mean(0).sum(),  # blame
    lambda: F.l1_loss(NOTHING, NOTHING),  # blame
    lambda: F.cross_entropy(NOTHING, torch.zeros(0, dtype=torch.long)),  # blame
    lambda: F.binary_cross_entropy_with_logits(NOTHING, NOTHING),  # blame
]


@pytest.mark.parametrize("mean", MEANS)
@pytest.mark.parametrize("read", [float, str, methodcaller("tolist"), methodcaller("numpy")])
def test_a_mean_over_nothing_that_is_read(mean, read):
    assert is_blamed(only(watch(lambda: read(mean() + 1)), "empty-reduction", "warning"))


def test_a_mean_over_nothing_that_is_handled():
    def handle():
        NOTHING.mean(1).sum().item()
        F.mse_loss(NOTHING, NOTHING, reduction="sum").item()
        NOTHING.mean().nan_to_num().item()
        if not NOTHING.mean().isfinite():
            torch.tensor(float("nan")).item()

    assert not watch(handle)


def test_a_mean_over_nothing_that_is_handled_as_a_number():
    assert not watch(lambda: math.isnan(NOTHING.mean()))
    assert not watch(lambda: np.nanmean([each.mean().item() for each in (NOTHING, torch.ones(1))]))


def test_a_mean_over_nothing_in_a_training_loss_does_not_stop_the_run():
    def loss(output, rows):
        return output.square().mean() + output[output > 1e9].mean()  # blame

    batches = yolo_kit.loader(yolo_kit.GridBlocks(8))
    findings = watch(lambda: yolo_kit.fit(yolo_kit.Detector(loss), batches))
    assert is_blamed(only(findings, "empty-reduction", "warning"))
