"""Eval mode that outlasts an evaluation, and dropout that ignores it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from learning_kit import Net, batches, loss_of, predict, sgd, train
from scripts import is_blamed, only, watch
from torch import nn

# eval-mode-in-training


def fit(prepare=lambda model, epoch: None, validate=predict, device="cpu", **options):
    model = Net(**options).to(device)
    model.backbone[1].running_var += 1  # as if pretrained
    optimizer = sgd(model.parameters())
    for epoch in range(3):
        prepare(model, epoch)
        for (images,) in batches(4, device):
            optimizer.zero_grad()
            model(images).square().mean().backward()  # blame
            optimizer.step()
        validate(model)


def with_gradients(model):
    model.eval()
    return [model(images).detach() for (images,) in batches(2)]


@torch.no_grad()
def on_one_tensor(model):
    return model.eval()(torch.rand(2, 3, 4, 4))


@pytest.mark.parametrize("validate", [predict, with_gradients, on_one_tensor])
def test_eval_that_is_never_undone(validate):
    finding = only(watch(lambda: fit(validate=validate, dropout=0.5)), "eval-mode-in-training")
    assert (finding.severity, finding.epoch, is_blamed(finding)) == ("warning", 1, True)
    assert finding.evidence["layers"] == ["backbone.1", "neck.1"]
    assert "eval() was called at" in finding.notes[0]


def test_an_evaluation_between_two_steps_that_are_not_sampled():
    def script():
        model = Net()
        optimizer = sgd(model.parameters())
        for step in range(46):
            optimizer.zero_grad()
            loss_of(model, torch.rand(2, 3, 4, 4)).backward()
            optimizer.step()
            if step == 41:
                on_one_tensor(model)

    only(watch(script), "eval-mode-in-training")


def test_training_that_begins_after_an_evaluation_is_a_note():
    def adapt():
        predict(model := train(Net()))
        optimizer = sgd(model.parameters())
        for (images,) in batches():
            optimizer.zero_grad()
            loss_of(model, images).backward()
            optimizer.step()

    only(watch(lambda: fit(lambda model, _: predict(model))), "eval-mode-in-training", "note")
    only(watch(adapt), "eval-mode-in-training", "note")


@pytest.mark.parametrize(
    "prepare",
    [
        lambda model, epoch: model.train(),
        lambda model, epoch: model.eval(),
        lambda model, epoch: model.train(epoch == 0),
        lambda model, epoch: model.train().backbone.eval(),
        lambda model, epoch: model.head.train(),
        lambda model, epoch: epoch or model.eval(),
    ],
)
def test_modes_that_are_chosen(prepare):
    assert watch(lambda: fit(prepare, dropout=0.5)) == []


def test_a_teacher_stays_in_eval_mode_and_nothing_stays_patched():
    def script():
        model = train(Net())
        predict(teacher := copy.deepcopy(model))
        train(model, count=12, each_step=lambda: teacher(torch.rand(2, 3, 4, 4)))
        assert nn.Module.train is original

    original = nn.Module.train
    assert watch(script) == []


# Dropout in eval mode


def attention(x, is_training):
    return F.scaled_dot_product_attention(x, x, x, dropout_p=0.25)  # blame


def functional(x, is_training):
    return F.dropout(x, 0.25)  # blame


def by_mode(x, is_training):
    return F.scaled_dot_product_attention(x, x, x, dropout_p=0.25 * is_training)


def noisy(x, is_training):
    return F.dropout(x, 0.25, is_training) + torch.randn_like(x)


class With(nn.Conv2d):
    def __init__(self, function):
        super().__init__(3, 3, 1)
        self.function = function

    def forward(self, images):
        return self.function(super().forward(images), self.training)


def evaluate(model, repeats=1, mode=torch.no_grad, device="cpu"):
    with mode():
        return [model(images) for (images,) in batches(3, device) for _ in range(repeats)]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("function", "advice"), [(attention, "dropout_p="), (functional, "training=self.training")]
)
def test_dropout_that_ignores_the_mode(function, advice, mode):
    def script():
        torch.manual_seed(0)
        results.append(torch.cat(evaluate(With(function).eval(), mode=mode)))

    results = []
    script()
    finding = only(watch(script), "train-mode-in-evaluation", "warning")
    assert (is_blamed(finding), "of 0.25" in finding.message) == (True, True)
    assert advice in finding.help
    assert results[0].equal(results[1])


def test_randomness_that_is_meant():
    sampling = Net(dropout=0.5).eval()
    sampling.neck.train()
    assert watch(lambda: evaluate(sampling)) == []
    assert watch(lambda: evaluate(With(functional).eval(), repeats=4)) == []
    assert watch(lambda: evaluate(train(With(by_mode)).eval())) == []
    assert watch(lambda: evaluate(With(noisy).eval())) == []


def sampled(x, is_training):
    return F.dropout(
        x,
        0.25,
        training=True,
    )


def sampled_by_a_flag(x, is_training, is_sampling=True):
    return F.dropout2d(x, 0.25, is_training or is_sampling)


def with_a_new_layer(x, is_training):
    return nn.Dropout(0.25)(x)


def sampled_and_forgotten(x, is_training):
    return functional(sampled(x, is_training), is_training)


@pytest.mark.parametrize("repeats", [1, 2])
@pytest.mark.parametrize(
    ("function", "severity"),
    [
        (sampled, "note"),
        (sampled_by_a_flag, "note"),
        (with_a_new_layer, "warning"),
        (sampled_and_forgotten, "warning"),
    ],
)
def test_dropout_that_is_turned_on_by_hand_is_a_note(function, severity, repeats):
    findings = watch(lambda: evaluate(With(function).eval(), repeats))
    only(findings, "train-mode-in-evaluation", severity)


@pytest.mark.gpu
def test_the_same_rules_on_a_gpu():
    findings = watch(lambda: fit(validate=lambda model: predict(model, "cuda"), device="cuda"))
    only(findings, "eval-mode-in-training")
    findings = watch(lambda: evaluate(With(functional).cuda().eval(), device="cuda"))
    assert is_blamed(only(findings, "train-mode-in-evaluation"))
