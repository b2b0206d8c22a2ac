import math
import sys
from functools import partial

import kit
import lightning
import numpy as np
import pytest
import scripts
import torch
import torch.nn.functional as F
import yolo_kit
from scripts import indices, is_blamed, only
from yolo_kit import Detector, Spoiled, at_objects

pytestmark = pytest.mark.usefixtures("_both_modes")
# These tests make a NaN from a bad box, which the target rules would report first.
watch = partial(scripts.watch, ignore=["box"])


def log_sizes(output, rows):
    wanted = torch.log(rows[:, 4:6] / 0.2)  # blame
    return F.mse_loss(at_objects(output, rows)[:, 3:5], wanted)


def log_sizes_with_a_finite_gradient(output, rows):
    wanted = rows[:, 4:6].clone().log_()  # blame
    return F.l1_loss(at_objects(output, rows)[:, 3:5], wanted)


def after_a_masked_nan(output, rows):
    zeros = torch.zeros(len(rows))
    masked = torch.where(zeros > 0, zeros / zeros, 1.0)
    wanted = torch.special.ndtri(rows[:, 4])  # blame
    return ((at_objects(output, rows)[:, 3] - wanted) * masked).square().mean()


def root_in_backward(output, rows):
    return (at_objects(output, rows)[:, 3].square() * rows[:, 4]).sqrt().mean()  # blame


def softmax_over_nothing(output, rows):
    scores = at_objects(output, rows).masked_fill(rows[:, 4:5] == 0, -math.inf)
    return scores.softmax(1)[:, 0].mean()  # blame


LOSSES = {
    log_sizes: "non-finite-value",
    after_a_masked_nan: "non-finite-value",
    root_in_backward: "non-finite-gradient",
}


def batches(index=10):
    return yolo_kit.loader(Spoiled(3, 0.0, index))


def last_sample():
    return [index for batch in batches().batch_sampler for index in batch][-1]


def fit_outside(model, loader, loss_of, accumulate=1):
    optimizer = torch.optim.AdamW(model.parameters())
    for step, (images, rows) in enumerate(loader, 1):
        loss_of(model(images), rows).backward()
        if step % accumulate == 0:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()


def assert_caught(findings, model, rule="non-finite-value", samples=(10,), severity="error"):
    finding = only(findings, rule, severity)
    assert is_blamed(finding)
    assert indices(finding) == list(samples)
    assert all(weight.isfinite().all() for weight in model.parameters())
    return finding


@pytest.mark.parametrize("loss", LOSSES)
def test_a_nan_made_inside_the_model(loss):
    model = Detector(loss)
    finding = assert_caught(watch(lambda: yolo_kit.fit(model, batches())), model, LOSSES[loss])
    assert finding.certainty == "proven"


@pytest.mark.parametrize("loss", LOSSES)
def test_a_nan_made_outside_the_model(loss):
    model = yolo_kit.network()
    finding = assert_caught(watch(lambda: fit_outside(model, batches(), loss)), model, LOSSES[loss])
    assert finding.certainty == "proven"


@pytest.mark.parametrize("loss", [log_sizes_with_a_finite_gradient, softmax_over_nothing])
def test_a_nan_loss_with_finite_gradients_does_not_stop_the_run(loss):
    model = Detector(loss)
    findings = watch(lambda: yolo_kit.fit(model, batches(), epochs=2))
    assert assert_caught(findings, model, severity="warning").count == 2


def test_the_message_gives_the_operator_and_its_input():
    (finding,) = watch(lambda: yolo_kit.fit(Detector(log_sizes), batches()))
    assert finding.message == "log makes infinity from 0"


def test_a_nan_made_in_a_loss_module():
    class Criterion(torch.nn.Module):
        forward = staticmethod(root_in_backward)

    model = yolo_kit.network()
    findings = watch(lambda: fit_outside(model, batches(), Criterion()))
    assert_caught(findings, model, "non-finite-gradient")


def test_with_accumulation():
    model = yolo_kit.network()
    assert_caught(watch(lambda: fit_outside(model, batches(), after_a_masked_nan, 3)), model)


def test_in_the_last_batch_of_the_run():
    model, index = yolo_kit.network(), last_sample()
    loader = list(batches(index).batch_sampler)
    data = Spoiled(3, 0.0, index)
    loader = torch.utils.data.DataLoader(data, batch_sampler=loader, collate_fn=yolo_kit.collate)
    assert_caught(
        watch(lambda: fit_outside(model, loader, after_a_masked_nan)), model, samples=[index]
    )


def test_behind_a_prefetcher():
    def one_ahead(loader):
        waiting = None
        for batch in loader:
            if waiting:
                yield waiting
            waiting = [tensor.clone() for tensor in batch]
        yield waiting

    model = yolo_kit.network()
    assert_caught(
        watch(lambda: fit_outside(model, one_ahead(batches()), after_a_masked_nan)), model
    )


def test_with_cached_batches():
    model = yolo_kit.network()
    finding = assert_caught(watch(lambda: fit_outside(model, list(batches()), log_sizes)), model)
    assert finding.certainty == "likely"


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = yolo_kit.network()

    def training_step(self, batch):
        return after_a_masked_nan(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


@pytest.mark.parametrize("index", [0, 23])
def test_under_lightning(index):
    module = Module()
    loader = torch.utils.data.DataLoader(Spoiled(3, 0.0, index), 4, collate_fn=yolo_kit.collate)
    assert_caught(watch(lambda: kit.trainer().fit(module, loader)), module, samples=[index])


def test_a_script_that_raises_on_a_nan_loss_is_told_the_origin_first():
    model = yolo_kit.network()

    def train():
        for images, rows in batches():
            loss = log_sizes(model(images), rows)
            if not loss.isfinite():
                raise ValueError("the loss is not finite")
            loss.backward()

    cause, effect = watch(train, raises=[ValueError])
    assert_caught([cause], model)
    assert effect.rule == "uncaught-exception"
    assert "follows from the error before" in effect.why


@pytest.mark.parametrize(("leave", "severity"), [(sys.exit, "error"), (None, "warning")])
def test_a_script_that_tests_its_loss_before_backward(leave, severity):
    model = Detector(log_sizes)

    def train():
        for batch in batches():
            loss = model(*batch)
            if loss.isfinite():
                loss.backward()
            elif leave:
                leave(1)

    assert_caught(watch(train, raises=[SystemExit]), model, severity=severity)


@pytest.mark.parametrize(("leave", "severity"), [(sys.exit, "error"), (None, "warning")])
def test_a_script_that_tests_its_own_loss_before_backward(leave, severity):
    model = yolo_kit.network()

    def train():
        for images, rows in batches():
            loss = log_sizes(model(images), rows)
            if loss.isfinite():
                loss.backward()
            elif leave:
                leave(1)

    assert_caught(watch(train, raises=[SystemExit]), model, severity=severity)


def for_each_anchor(output, rows):
    return log_sizes(output, rows.repeat(3, 1)[1:])


def for_each_image(output, rows):
    counts = rows[:, 0].long().bincount(minlength=len(output))
    return sum(cells.square().sum() / n for cells, n in zip(output, counts, strict=True))  # blame


def mean_of_each_image(output, rows):
    own = [rows[rows[:, 0] == n] for n in range(len(output))]
    return sum(at_objects(output, each).mean() for each in own)  # blame


class WithoutObjects(yolo_kit.GridBlocks):
    def __getitem__(self, index):
        image, rows = super().__getitem__(index)
        return image, rows[:0] if index == 10 else rows


@pytest.mark.parametrize("keep", [iter, list])
def test_a_flat_box_is_found_among_repeated_rows(keep):
    model = yolo_kit.network()
    assert_caught(watch(lambda: fit_outside(model, keep(batches()), for_each_anchor)), model)


def test_a_flat_box_is_not_blamed_for_another_kind_of_fault():
    def steep(output, rows):
        return (output.mean() + 1000).exp()

    loader = torch.utils.data.DataLoader(Spoiled(3, 0.0, 0), 4, collate_fn=yolo_kit.collate)
    finding = only(
        watch(lambda: fit_outside(yolo_kit.network(), loader, steep)), "non-finite-value"
    )
    assert not finding.samples


@pytest.mark.parametrize(
    ("loss", "rule", "severity"),
    [
        (for_each_image, "non-finite-value", "error"),
        (mean_of_each_image, "empty-reduction", "warning"),
    ],
)
def test_an_image_with_no_objects(loss, rule, severity):
    model, loader = yolo_kit.network(), yolo_kit.loader(WithoutObjects())
    assert_caught(watch(lambda: fit_outside(model, loader, loss)), model, rule, severity=severity)


@pytest.mark.parametrize("order", [1, -1])
def test_a_step_with_two_batches(order):
    model = yolo_kit.network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    valid = yolo_kit.loader(torch.utils.data.Subset(yolo_kit.GridBlocks(54), range(30, 54)))

    def train():
        for pair in zip(*[batches(), valid][::order], strict=True):
            sum(log_sizes(model(images), rows) for images, rows in pair).backward()
            optimizer.step()
            optimizer.zero_grad()

    assert_caught(watch(train), model)


def test_a_validation_loss_is_a_warning_and_a_metric_is_not():
    def validate(loss):
        model = Detector(loss)
        return model, watch(torch.no_grad()(lambda: [model(*batch) for batch in batches()]))

    model, findings = validate(log_sizes)
    assert_caught(findings, model, severity="warning")
    assert not validate(lambda output, rows: {"recall": log_sizes(output, rows)})[1]


def exponential_sizes(output, rows):
    sizes = at_objects(output, rows)[:, 3:5].exp()  # blame
    return F.mse_loss(sizes, rows[:, 4:6] * 64)


def test_one_large_step_that_makes_exp_overflow_is_divergence():
    model = Detector(exponential_sizes)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.5)

    def train():
        for batch in batches():
            model(*batch).backward()
            optimizer.step()

    assert_caught(watch(train), model, "loss-diverged", samples=())


def test_one_huge_image_that_makes_exp_overflow_is_not():
    class Bright(yolo_kit.GridBlocks):
        def __getitem__(self, index):
            image, rows = super().__getitem__(index)
            return image * (1e8 if index == 10 else 1), rows

    model = Detector(lambda output, rows: output.abs().exp().mean())  # blame
    loader = torch.utils.data.DataLoader(Bright(), 4, collate_fn=yolo_kit.collate)
    assert_caught(watch(lambda: yolo_kit.fit(model, loader)), model)


def attention(tokens):
    return F.scaled_dot_product_attention(tokens, tokens, tokens).mean()  # blame


def steep_similarity(tokens):
    return (tokens @ tokens.mT).sin().mean() * 1e17


class Deep(torch.nn.Module):
    """Without norms, as a backbone with frozen BatchNorm is, small updates multiply up."""

    def __init__(self, depth, loss):
        super().__init__()
        torch.manual_seed(0)
        self.body = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(depth)))
        self.loss = loss
        for layer in self.body:
            torch.nn.init.orthogonal_(layer.weight)

    def forward(self, images, ids, areas):
        return self.loss(self.body(images))


def fit_deep(model, rate, brightness=1):
    images, ids = torch.rand(8, 3, 16, 64), torch.tensor([3, 500_000] * 4)
    images[5] *= brightness
    optimizer = torch.optim.Adam(model.parameters(), rate)
    for batch in torch.utils.data.DataLoader(list(zip(images, ids, ids.float(), strict=True)), 2):
        optimizer.zero_grad()
        model(*batch).backward()
        optimizer.step()


@pytest.mark.parametrize(("depth", "loss"), [(22, attention), (14, steep_similarity)])
def test_huge_activations_after_one_large_step_are_divergence(depth, loss):
    finding = only(watch(lambda: fit_deep(Deep(depth, loss), rate=0.3)), "loss-diverged", "error")
    assert not finding.samples


def test_one_huge_image_that_makes_attention_overflow_is_not():
    model = Deep(2, attention)
    assert_caught(watch(lambda: fit_deep(model, 1e-4, brightness=1e25)), model, samples=[5])


def test_the_huge_values_of_a_mask_are_not():
    def masked(output, rows):
        scores = at_objects(output, rows).masked_fill(torch.arange(7) > 1, -1e30)
        return scores.masked_fill(rows[:, 4:5] == 0, -math.inf).softmax(1)[:, 0].mean()  # blame

    model = Detector(masked)
    assert_caught(watch(lambda: yolo_kit.fit(model, batches())), model, severity="warning")


def test_a_huge_target_that_overflows_the_loss_is_not_divergence():
    def squared(output, rows):
        return F.mse_loss(at_objects(output, rows)[:, 3:5], rows[:, 4:6])  # blame

    model = Detector(squared)
    findings = watch(lambda: yolo_kit.fit(model, yolo_kit.loader(Spoiled(3, 3e38))))
    assert_caught(findings[:1], model, severity="warning")


def test_a_second_models_loss_is_not_compared_with_the_firsts():
    def train():
        for offset in (0, 1e6):
            model = Detector(lambda output, rows, offset=offset: output.mean() + offset)
            yolo_kit.fit(model, batches())

    assert not watch(train)


def test_gradients_that_the_script_fixes_are_no_fault():
    model = Detector(root_in_backward)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def train():
        for batch in batches():
            optimizer.zero_grad()
            model(*batch).backward()
            for weight in model.parameters():
                weight.grad.nan_to_num_(0, 0, 0)
            optimizer.step()

    assert not watch(train)


def test_reporting_drops_the_step_and_goes_on():
    model = Detector(log_sizes)
    findings = watch(lambda: yolo_kit.fit(model, batches(), epochs=2), on_error="report")
    finding = assert_caught(findings, model)
    assert finding.count == 2
    assert "dropped" in finding.notes[0]


def test_a_nan_made_in_the_dataset():
    class Standardised(yolo_kit.GridBlocks):
        def __getitem__(self, index):
            image, rows = super().__getitem__(index)
            image = image * (index != 7)
            return image / image.max(), rows  # blame

    model = Detector(log_sizes)
    findings = watch(lambda: yolo_kit.fit(model, yolo_kit.loader(Standardised())))
    assert_caught(findings, model, samples=[7])


def test_a_nan_that_becomes_an_index():
    def by_level(output, rows):
        level = (rows[:, 4] / rows[:, 4]).long()  # blame
        return at_objects(output, rows).gather(1, level[:, None]).mean()

    model = Detector(by_level)
    assert (
        "caught at" in assert_caught(watch(lambda: yolo_kit.fit(model, batches())), model).notes[0]
    )


def test_a_nan_that_trips_an_assertion():
    def with_assertion(output, rows):
        ratio = rows[:, 4] / rows[:, 4]  # blame
        assert (ratio >= 0).all()
        return output.mean()

    model = Detector(with_assertion)
    assert_caught(watch(lambda: yolo_kit.fit(model, batches()), raises=[AssertionError])[:1], model)


@pytest.mark.filterwarnings("ignore:divide by zero")
def test_a_nan_made_in_numpy_is_placed_at_its_first_use():
    def by_numpy(output, rows):
        wanted = torch.from_numpy(np.log(rows[:, 4].numpy()))
        return F.mse_loss(at_objects(output, rows)[:, 3], wanted)  # blame

    model = Detector(by_numpy)
    assert_caught(watch(lambda: yolo_kit.fit(model, batches())), model)


def test_a_nan_made_in_a_custom_functions_own_gradient():
    class Root(torch.autograd.Function):
        @staticmethod
        def forward(context, values):
            return values.abs().sqrt()

        @staticmethod
        def backward(context, gradient):
            return gradient / 0  # blame

    model = Detector(lambda output, rows: Root.apply(output).mean())
    assert_caught(watch(lambda: yolo_kit.fit(model, batches())), model, "non-finite-gradient", ())


def test_a_cross_entropy_that_ignores_every_target_is_a_mean_over_nothing():
    def ignoring(output, rows):
        return F.cross_entropy(at_objects(output, rows), torch.full((len(rows),), -100))  # blame

    model = Detector(ignoring)
    findings = watch(lambda: yolo_kit.fit(model, batches()))
    assert_caught(findings, model, "empty-reduction", (), "warning")


def test_weights_that_were_loaded_with_nan():
    model = Detector(log_sizes)
    model.net[1].bias.data[3] = math.nan
    finding = only(watch(lambda: yolo_kit.fit(model, batches())), "non-finite-value")
    assert "net.1.bias" in finding.message
    assert not finding.samples


def area_in_half(output, rows):
    sizes = (rows[:, 4:6] * 640).half()
    area = sizes[:, 0] * sizes[:, 1]  # blame
    return -(at_objects(output, rows)[:, 0].sigmoid().half() * 1000 / area).float().log().mean()


def test_half_overflow_is_followed_through_finite_values():
    model = Detector(area_in_half)
    findings = watch(lambda: yolo_kit.fit(model, yolo_kit.loader(Spoiled(3, 2.0))))
    assert_caught(findings, model, "half-overflow")


def fit_scaled(model, loader, loss_of, fused=False, epochs=1):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)
    for _ in range(epochs):
        for images, rows in loader:
            with torch.autocast("cpu", torch.float16):
                loss = loss_of(model(images), rows)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    return scaler.get_scale()


@pytest.mark.parametrize("fused", [False, True])
def test_steps_that_a_scaler_skips_are_no_fault(fused):
    scales, loader = [], yolo_kit.loader(yolo_kit.GridBlocks(48))
    assert not watch(
        lambda: scales.append(fit_scaled(yolo_kit.network(), loader, log_sizes, fused))
    )
    assert scales[0] < 2.0**22


def test_an_overflowing_loss_under_a_scaler_is_a_warning():
    model, loader = yolo_kit.network(), yolo_kit.loader(Spoiled(3, 2.0))
    findings = watch(lambda: fit_scaled(model, loader, area_in_half))
    assert_caught(findings, model, "half-overflow", severity="warning")


def test_a_scaler_that_skips_every_step_is_reported():
    def always(output, rows):
        return (output * 0).sqrt().mean()  # blame

    loader = yolo_kit.loader(yolo_kit.GridBlocks(), 1)
    findings = watch(lambda: fit_scaled(yolo_kit.network(), loader, always, epochs=2))
    finding = only(findings, "non-finite-gradient", "warning")
    assert "in a row" in finding.notes[0]
    assert is_blamed(finding)


def test_large_finite_gradients_are_no_fault():
    model = Detector(lambda output, rows: (output - output.detach()).sum() * 1e25)
    assert not watch(lambda: model(*next(iter(batches()))).backward())


@pytest.mark.parametrize("rate", [3.0, 50.0, 1e7])
@pytest.mark.parametrize("build", [kit.faster_rcnn, kit.mask_rcnn])
def test_divergence_blames_no_sample(build, rate):
    findings = watch(lambda: kit.fit(build(), kit.loader(kit.Blocks()), epochs=4, lr=rate))
    assert {finding.rule for finding in findings if finding.severity != "note"} == {"loss-diverged"}
    assert not any(finding.samples for finding in findings)
    assert {finding.location.function for finding in findings} == {"fit"}


def test_a_nan_made_in_a_library_is_placed_at_the_call_of_the_model():
    model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1))
    model[0].weight.data.fill_(1e38)

    def train():
        output = model(torch.full((1, 1), 9.0))  # blame
        output.backward()

    assert is_blamed(only(watch(train), "non-finite-value"))


def test_a_fault_in_every_sample_blames_none():
    model = Detector(lambda output, rows: (output * 0).sqrt().mean())
    finding = only(watch(lambda: yolo_kit.fit(model, batches())), "non-finite-gradient")
    assert finding.notes[0].startswith("No sample is at fault")
    assert len(finding.evidence["batch"]) == 4


def test_a_nan_is_followed_through_a_heads_permute_and_reshape():
    def head(output, rows):
        scaled = output * (rows[:, 4] / rows[:, 4]).mean()  # blame
        return scaled.permute(0, 2, 3, 1).reshape(-1, 7).square().mean()

    model = Detector(head)
    assert_caught(watch(lambda: yolo_kit.fit(model, batches())), model)


def mse_in_half(output, rows):
    return F.mse_loss(at_objects(output, rows)[:, 3].half(), (rows[:, 4] * 200).half())  # blame


def cast_to_half(output, rows):
    return (at_objects(output, rows)[:, 3] + rows[:, 4] * 1e5).half().mean()  # blame


@pytest.mark.parametrize("loss", [mse_in_half, cast_to_half])
def test_a_half_overflow_outside_any_module(loss):
    loader = yolo_kit.loader(Spoiled(3, 2.0))
    findings = watch(lambda: fit_outside(yolo_kit.network(), loader, loss))
    assert is_blamed(only(findings, "half-overflow"))


@pytest.mark.parametrize("collate", [None, yolo_kit.collate])
def test_a_mean_over_no_objects_names_the_image_in_a_batch_of_one(collate):
    def loss(output, rows):
        return (output.mean() - rows[..., -1]).abs().mean()  # blame

    model = yolo_kit.network()
    loader = torch.utils.data.DataLoader(WithoutObjects(), collate_fn=collate)
    findings = watch(lambda: fit_outside(model, loader, loss))
    assert_caught(findings, model, "empty-reduction", severity="warning")


def test_a_skipped_bad_gradient_is_not_blamed_for_the_next_steps_nan():
    losses = iter([lambda output, rows: (output * 0).sqrt().mean(), log_sizes])
    model = Detector(lambda output, rows: loss(output, rows))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = torch.utils.data.DataLoader(Spoiled(3, 0.0, 5, 8), 4, collate_fn=yolo_kit.collate)
    loss = None

    def train():
        nonlocal loss
        for batch in loader:
            loss = next(losses)
            optimizer.zero_grad()
            model(*batch).backward()
        optimizer.step()

    assert_caught(watch(train), model, samples=[5])


def test_two_steps_that_a_scaler_skips_under_accumulation_are_no_fault():
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**17)

    def train():
        for _ in range(4):
            for _ in range(20):
                with torch.autocast("cpu", torch.float16):
                    scaler.scale(model(torch.ones(4)).float().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    assert not watch(train)
    assert scaler.get_scale() == 2.0**15


@pytest.mark.parametrize("index", [1, 5, 9])
def test_under_accumulation_the_repeated_batch_keeps_its_samples(index):
    model = yolo_kit.network()
    loader = torch.utils.data.DataLoader(Spoiled(3, 0.0, index), 4, collate_fn=yolo_kit.collate)
    findings = watch(lambda: fit_outside(model, loader, after_a_masked_nan, 3))
    assert_caught(findings, model, samples=[index])
