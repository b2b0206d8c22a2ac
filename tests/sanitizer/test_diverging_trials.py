"""A sweep goes on after a trial that diverges, exactly as it does without us."""

import copy
import math
from contextlib import suppress

import pytest
import torch
import torch.nn.functional as F
from scripts import indices, only, watch
from torch import nn
from torch.utils.data import DataLoader

import detsan

RATES = (100.0, 0.01, 1e30, 0.02, 200.0)  # the first, the middle and the last diverge


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 8), nn.Linear(8, 1))


def loader(size=32):
    inputs = torch.randn(size, 4, generator=torch.Generator().manual_seed(0))
    return DataLoader(list(zip(inputs, inputs.sum(1, True).sigmoid(), strict=True)), 4)


def fit(rate, at_nan=None, is_early=False, loss_of=F.mse_loss, model=None, epochs=2):
    """Train, and return the validation loss. At a NaN, return what `at_nan` does."""
    model = model or network()
    optimizer = torch.optim.SGD(model.train().parameters(), rate)
    for _ in range(epochs):
        for inputs, wanted in loader():
            loss = loss_of(model(inputs), wanted)
            if at_nan and is_early and not loss.isfinite():
                return at_nan()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if at_nan and not loss.isfinite():
                return at_nan()
    with torch.no_grad():
        return sum(F.mse_loss(model.eval()(x), y).item() for x, y in loader())


def give_up():
    raise FloatingPointError


def by_entropy(output, wanted):
    """At a NaN, the operator itself raises."""
    return F.binary_cross_entropy(output.sigmoid(), wanted) + F.mse_loss(output, wanted)


def catching(kind, **options):
    scores = []
    for rate in RATES:
        try:
            scores.append(fit(rate, **options))
        except kind:
            scores.append(None)
    return scores


def reloading():
    model = network()
    initial, scores = copy.deepcopy(model.state_dict()), []
    for rate in RATES:
        model.load_state_dict(initial)
        scores.append(fit(rate, model=model))
    return scores


def with_optuna(catch=(), **options):
    optuna = pytest.importorskip("optuna")
    optuna.logging.set_verbosity(optuna.logging.CRITICAL)
    study = optuna.create_study()
    study.optimize(lambda t: fit(RATES[t.number], **options), len(RATES), catch=catch)
    return [trial.value for trial in study.trials]


def prune():
    raise pytest.importorskip("optuna").TrialPruned


SWEEPS = {
    "returns NaN": lambda: [fit(rate) for rate in RATES],
    "leaves after the step": lambda: [fit(rate, lambda: math.inf) for rate in RATES],
    "leaves before backward": lambda: [fit(rate, lambda: math.inf, True) for rate in RATES],
    "catches its own exception": lambda: catching(FloatingPointError, at_nan=give_up),
    "catches torch's": lambda: catching(RuntimeError, loss_of=by_entropy),
    "catches it from a loss module": lambda: catching(
        RuntimeError, loss_of=lambda x, y: nn.BCELoss()(x.sigmoid(), y) + F.mse_loss(x, y)
    ),
    "reloads one model": reloading,
    "optuna gets NaN": with_optuna,
    "optuna prunes": lambda: with_optuna(at_nan=prune, is_early=True),
    "optuna catches": lambda: with_optuna(FloatingPointError, at_nan=give_up),
}


def serious(findings):
    return [finding for finding in findings if finding.severity != "note"]


@pytest.mark.parametrize("name", SWEEPS)
def test_each_diverging_trial_is_one_warning_and_the_scores_are_unchanged(name):
    with detsan.sanitize(bundles=False) as report:
        scores = SWEEPS[name]()
    assert repr(scores) == repr(SWEEPS[name]())
    findings = serious(report.findings)
    assert [(f.rule, f.severity, f.evidence["trial"]) for f in findings] == [
        ("loss-diverged", "warning", trial) for trial in (0, 2, 4)
    ]
    assert findings[1].message.endswith("(trial 2, learning rate 1e+30)")
    assert findings[1].step < 3
    assert "check-failed" not in [finding.rule for finding in report.findings]


def test_a_job_before_the_sweep_is_not_counted():
    def search():
        fit(0.01, epochs=1)
        return [fit(rate, epochs=1) for rate in (0.01, 1e30)]

    assert only(watch(search), "loss-diverged").evidence["trial"] == 1


def test_a_block_inside_the_loop_gives_no_number():
    for _ in range(2):
        finding = only(watch(lambda: fit(1e30, epochs=1)), "loss-diverged", "warning")
        assert finding.message.endswith(" (learning rate 1e+30)")


def test_a_single_job_is_still_stopped():
    model = network()
    only(watch(lambda: fit(1e30, model=model)), "loss-diverged", "error")
    assert all(weight.isfinite().all() for weight in model.parameters())


def test_a_loop_that_has_ended_is_no_sweep():
    def train():
        model = network()
        optimizers = [torch.optim.SGD(layer.parameters(), 1e30) for layer in model]
        for inputs, wanted in loader():
            F.mse_loss(model(inputs), wanted).backward()
            for optimizer in optimizers:
                optimizer.step()

    only(watch(train), "loss-diverged", "error")


@pytest.mark.parametrize("rates", [(0.01, 1e30, 0.01), (1e30, 0.01, 0.01)])
def test_a_new_optimizer_for_each_epoch_is_no_sweep(rates):
    model, done = network(), []
    findings = watch(lambda: [done.append(fit(rate, model=model, epochs=1)) for rate in rates])
    assert findings[-1].severity == "error"
    assert len(done) == 1


def test_a_setting_makes_a_trial_stop_the_run(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.detsan.severity]\nloss-diverged = "error"')
    only(watch(lambda: [fit(rate) for rate in (1e30, 0.01)]), "loss-diverged", "error")


def test_the_gradients_of_a_lost_trial_are_not_the_next_ones():
    def sweep():
        kept = []
        for rate in (1e30, 0.01):
            model = network()
            kept.append(torch.optim.SGD(model.parameters(), rate))
            for inputs, wanted in loader(160):
                kept[-1].zero_grad()
                F.mse_loss(model(inputs), wanted).backward()
                kept[-1].step()

    assert only(watch(sweep), "loss-diverged", "warning").evidence["trial"] == 0


def test_a_nan_from_a_sample_stops_a_sweep_even_after_a_lost_trial():
    def sweep():
        for rate, spoiled in (1e30, -1), (0.01, loader().dataset[9][1]):
            fit(rate, loss_of=lambda x, y, bad=spoiled: F.mse_loss(x, (y * (y != bad)).log()))

    diverged, bad = serious(watch(sweep))
    assert (diverged.evidence["trial"], diverged.severity) == (0, "warning")
    assert (bad.rule, bad.severity, indices(bad), bad.step) == ("non-finite-value", "error", [9], 2)


def out_of_bounds(output, wanted):
    return output[torch.tensor([4])].sum()


def retrying(losses, scores):
    for loss in losses:
        with suppress(RuntimeError):
            scores.append(fit(0.01, loss_of=loss))


def test_another_error_ends_only_its_trial_if_the_sweep_catches_it():
    scores = []
    with pytest.raises(detsan.SanitizerError), detsan.sanitize(bundles=False) as report:
        retrying([out_of_bounds, F.mse_loss, out_of_bounds, F.mse_loss], scores)
    assert scores == [fit(0.01)] * 2
    assert only(report.findings, "index-out-of-bounds", "error").count == 2


def test_a_script_that_retries_forever_is_stopped():
    findings = watch(lambda: retrying(iter(lambda: out_of_bounds, None), []), raises=[SystemExit])
    assert only(findings, "index-out-of-bounds").count == 3


def test_a_trial_that_swallows_each_steps_error_is_still_stopped():
    steps = []

    def sweep():
        for rate in RATES:
            model = network()
            optimizer = torch.optim.SGD(model.parameters(), rate)
            for inputs, wanted in loader():
                with suppress(Exception):
                    out_of_bounds(model(inputs), wanted).backward()
                    optimizer.step()
                steps.append(rate)

    only(watch(sweep), "index-out-of-bounds", "error")
    assert len(steps) == 1


def with_schedule(rates, restores):
    model = network()
    initial = copy.deepcopy(model.state_dict())
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    for rate, (inputs, wanted) in zip(rates, loader(4 * len(rates)), strict=True):
        if restores and rate < optimizer.param_groups[0]["lr"]:
            model.load_state_dict(initial)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        F.mse_loss(model(inputs), wanted).backward()
        optimizer.step()
    return model


SEARCH = [1e-4 * 3**n for n in range(24)]


def test_a_learning_rate_finder_may_diverge():
    with detsan.sanitize(bundles=False) as report:
        model = with_schedule([*SEARCH, *[0.01] * 4], restores=True)
    assert all(weight.isfinite().all() for weight in model.parameters())
    assert "learning-rate finder" in only(report.findings, "loss-diverged", "warning").notes[1]


@pytest.mark.parametrize("rates", [[*SEARCH, *[0.01] * 4], [1e-6 + 50 * n for n in range(24)]])
def test_a_warm_up_may_not_and_nor_may_weights_that_are_not_restored(rates):
    assert watch(lambda: with_schedule(rates, restores=False))[-1].severity == "error"
