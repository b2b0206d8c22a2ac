"""Scripts that compute the same get the same findings, whatever they call things."""

import copy
from types import SimpleNamespace

import pytest
import torch
from learning_kit import Net, batches, sgd, train
from scripts import only, watch
from torch import nn

import detsan


class TwoParts(nn.Module):
    def __init__(self, name, is_teacher):
        super().__init__()
        self.body, self.name, self.is_teacher = Net(), name, is_teacher
        self.add_module(name, copy.deepcopy(self.body) if is_teacher else nn.Conv2d(3, 3, 1))

    def forward(self, images):
        part, features = getattr(self, self.name), self.body(images)
        return features - part(images) if self.is_teacher else part(features)


@pytest.mark.parametrize("name", ["head", "head_on_pretrained", "teacher"])
@pytest.mark.parametrize(("is_teacher", "severity"), [(False, "warning"), (True, "note")])
def test_a_part_that_no_optimizer_holds(name, is_teacher, severity):
    model = TwoParts(name, is_teacher)
    findings = watch(lambda: train(model, sgd(model.body.parameters())))
    assert f" in {name} get" in only(findings, "parameter-not-optimized", severity).message


def test_a_pickled_network_counts_as_loaded():
    def script():
        model.judge = torch.load("judge.pt", weights_only=False)
        train(model, sgd(model.body.parameters()))

    model = TwoParts("judge", is_teacher=False)
    torch.save(model.judge, "judge.pt")
    only(watch(script), "parameter-not-optimized", "note")


@pytest.mark.parametrize(("is_frozen", "rules"), [(True, ["frozen-norm-untrained"]), (False, [])])
def test_a_frozen_norm_under_another_name(is_frozen, rules):
    class Fixed(nn.BatchNorm2d):
        def forward(self, features):
            statistics = self.running_mean, self.running_var
            return nn.functional.batch_norm(features, *statistics, training=not is_frozen)

    model = Net()
    model.backbone[1] = Fixed(4, affine=False)
    assert [finding.rule for finding in watch(lambda: train(model))] == rules


def written_out(body, *arguments):
    """Run a function with this body, in a file of the user's."""
    scope = {}
    exec(compile(f"def run(first, step, job):\n    {body}", "loop.py", "exec"), scope)
    scope["run"](*arguments, SimpleNamespace())


@pytest.mark.parametrize("name", ["_", "output"])
@pytest.mark.parametrize("is_used", [True, False])
def test_calls_in_training_mode(name, is_used):
    with detsan.sanitize() as report:
        model = train(Net())
        use = f"{name}.sum()" if is_used else ""
        with torch.no_grad():
            written_out(f"for (x,) in first: {name} = step(x); {use}", batches(3), model)
    assert [finding.rule for finding in report.findings] == ["train-mode-in-evaluation"] * is_used
    assert any("unused results" in text for text in report.summary["not_seen"]) != is_used


def resumed(loop, first, key="epoch", restores=False):
    model = Net()
    train(model, optimizer := sgd(model.parameters()), count=1)
    torch.save(
        {"model": model.state_dict(), "optimizer": optimizer.state_dict(), key: 2}, "last.pt"
    )
    with detsan.sanitize() as report:
        optimizer, checkpoint = sgd(model.parameters()), torch.load("last.pt")
        if restores:
            optimizer.load_state_dict(checkpoint["optimizer"])
        written_out(loop, first, lambda: train(model, optimizer, count=1))
    return report


@pytest.mark.parametrize(
    ("loop", "key"),
    [
        ("for epoch_no in range(first, 4): step()", "epoch"),
        ("for epoch_number in range(first, 4): step()", "epoch_number"),
        ("for t in range(first, 4): step()", "epoch"),
        ("for t in range(first, 4): step()", "t"),
        ("for epoch in range(first, 4): step()", "t"),
        ("for t, _ in enumerate([0], first): step()", "epoch"),
        ("for job.t in range(first, 4): step()", "epoch"),
        ("t = first\n    while t < 4: step(); t += 1", "epoch"),
        ("for t in range(first, 4):\n        for step_id in range(2): step()", "step"),
    ],
)
def test_the_counter_of_a_resumed_run(loop, key):
    only(resumed(loop, 3, key).findings, "resume-incomplete", "warning")
    assert resumed(loop, 3, key, restores=True).findings == []
    assert resumed(loop, 0, key).findings == []


@pytest.mark.parametrize(
    "loop",
    [
        "for n in range(2): t = first + n; step()",
        "for seed in 3, 4:\n        for epoch in range(2): step()",
        "for layer in range(4): pass\n    for t in range(2): step()",
        "start_epoch = first\n    for t in range(2): step()",
    ],
)
def test_a_number_that_may_be_the_counter_is_not_seen(loop):
    report = resumed(loop, 3)
    assert report.findings == []
    assert any("the run resumes from last.pt" in text for text in report.summary["not_seen"])


@pytest.mark.parametrize("restores", [False, True])
def test_a_second_copy_of_the_weights(restores):
    def script():
        model, shadow, checkpoint = Net(), Net(), torch.load("last.pt")
        model.load_state_dict(checkpoint["model"])
        if restores:
            shadow.load_state_dict(checkpoint["shadow"])
        for _ in range(3, 4):
            train(model)

    torch.save({"epoch": 2, "model": Net().state_dict(), "shadow": Net().state_dict()}, "last.pt")
    expected = [] if restores else [("resume-incomplete", "note")]
    assert [(finding.rule, finding.severity) for finding in watch(script)] == expected
