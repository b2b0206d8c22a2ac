"""The events that checks get, and which of them a steady step is spared."""

import math
import multiprocessing
from collections import Counter
from itertools import pairwise

import pytest
import torch
from scripts import only, watch
from torch import nn
from torch.utils.data import DataLoader

import detsan
from detsan.sanitizer.engine.check import Check, sampled
from detsan.sanitizer.runtime.schedule import is_due
from detsan.sanitizer.session import Session, sanitize_trainer


def loader(count):
    return DataLoader(torch.rand(count, 2), batch_size=1)


def add(kind):
    engine = Session.active.engine
    engine.add([kind])
    return engine.hooks.checks[-1]


def train(model, batches, accumulate=1, each=lambda number, loss: loss):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for number, inputs in enumerate(batches, 1):
        each(number, model(inputs).square().mean()).backward()
        if number % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()


class Counting(Check):
    def init_state(self):
        self.calls = Counter()

    def on_forward(self, forward):
        self.calls["forward"] += 1

    @sampled
    def before_backward(self, backward):
        self.calls["backward"] += 1

    @sampled
    def before_step(self, optimizer):
        self.calls["step"] += 1


def test_the_schedule_thins_out_and_never_ends():
    due = [number for number in range(1, 100_000) if is_due(number)]
    assert due[:21] == [*range(1, 17), 20, 24, 28, 32, 40]
    assert max(b - a for a, b in pairwise(due)) == 256


@pytest.mark.parametrize("has_loader", [True, False])
def test_a_sampled_hook_is_spared_most_steps(has_loader):
    with detsan.sanitize():
        check = add(Counting)
        train(nn.Linear(2, 1), loader(128) if has_loader else torch.rand(128, 1, 2))
    assert check.calls == {"forward": 128, "backward": 28, "step": 28}


def test_an_update_is_sampled_if_one_of_its_batches_is():
    with detsan.sanitize():
        check = add(Counting)
        train(nn.Linear(2, 1), loader(100), accumulate=25)
    assert check.calls["step"] == 4


def test_a_paused_hook_is_not_called():
    model = nn.Linear(2, 1)
    with detsan.sanitize():
        check = add(Counting)
        check.pause_hooks(check.on_forward)
        train(model, loader(2))
        check.resume_hooks()
        train(model, loader(1))
    assert check.calls == {"forward": 1, "backward": 3, "step": 3}


def test_the_trainer_is_spared_the_checks_that_it_makes_itself():
    class Needless(Counting):
        runs_under_trainer = False

    model = nn.Linear(2, 1)
    with detsan.sanitize():
        check = add(Needless)
        with sanitize_trainer(Session.active.engine.settings.policy, dict):
            train(model, loader(2))
        train(model, loader(1))
    assert check.calls["forward"] == 1


def test_a_forked_child_begins_with_a_fresh_state():
    with detsan.sanitize():
        check = add(Counting)
        train(nn.Linear(2, 1), loader(1))
        fork = multiprocessing.get_context("fork")
        calls = fork.Value("i", -1)
        child = fork.Process(target=lambda: setattr(calls, "value", check.calls.total()))
        child.start()
        child.join()
    assert (calls.value, check.calls.total()) == (0, 3)


def test_each_call_has_its_phase():
    phases = []

    class Phases(Check):
        def on_forward(self, forward):
            phases.append(forward.phase)

    student, teacher = nn.Linear(2, 1), nn.Linear(2, 1).eval()
    optimizer = torch.optim.SGD(student.parameters(), lr=0.01)
    with detsan.sanitize():
        add(Phases)
        for inputs in loader(2):
            outputs = student(inputs)
            with torch.no_grad():
                wanted = teacher(inputs)
            (outputs - wanted).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                teacher(inputs)  # as for a second part of the batch
                student.eval()(inputs)
            student.train()
    assert phases == ["train", "teacher", "teacher", "evaluation"] * 2


def test_a_teacher_is_known_on_the_first_batch_of_a_later_epoch():
    phases = []

    class Phases(Check):
        def on_forward(self, forward):
            phases.append(forward.phase)

    def taught(batches):
        for inputs in batches:
            with torch.no_grad():
                teacher(inputs)
            yield inputs

    student, teacher, batches = nn.Linear(2, 1), nn.Linear(2, 1).eval(), loader(1)
    with detsan.sanitize():
        train(student, taught(batches))
        add(Phases)
        train(student, taught(batches))
    assert phases == ["teacher", "train"]


def test_a_new_loader_is_not_taken_for_a_deleted_one():
    ids = []

    class Passes(Check):
        def on_pass_end(self, loader_pass):
            ids.append(loader_pass.loader_id)

    kept = loader(1)
    with detsan.sanitize():
        add(Passes)
        for _ in range(20):
            list(kept), list(loader(1))
    assert (len(set(ids[::2])), len(set(ids[1::2]))) == (1, 20)


def test_each_pass_ends_once_however_it_is_left():
    ended = []

    class Passes(Check):
        def on_pass_end(self, loader_pass):
            ended.append(loader_pass.served)

    with detsan.sanitize():
        add(Passes)
        list(loader(3))
        assert ended == [3]
        for _ in zip(range(2), loader(9), strict=False):
            pass
        still_open = iter(loader(9))
        next(still_open)
        assert ended == [3, 2]
    assert ended == [3, 2, 1]


def test_a_batch_is_parsed_once_for_all_checks():
    seen = []

    class Reading(Check):
        def on_forward(self, forward):
            seen.append(forward.batch)

    class Model(nn.Linear):
        def forward(self, images, targets):
            return self.weight.sum()

    targets = [{"boxes": torch.tensor([[1.0, 1, 9, 9]]), "labels": torch.tensor([1])}]
    with detsan.sanitize():
        add(Reading), add(Reading)
        Model(1, 1)([torch.rand(3, 32, 32)], targets)
    assert seen[0] is seen[1]
    assert seen[0].targets[0]["boxes"].tolist() == [[1, 1, 9, 9]]


def test_a_cap_in_one_late_step_is_found():
    class Criterion(nn.Module):
        def forward(self, number, loss):
            return (loss + 5).clamp(max=1) if number == 75 else loss + 5

    assert not is_due(75)
    only(watch(lambda: train(nn.Linear(2, 1), loader(80), each=Criterion())), "loss-clamped")


def test_each_optimizer_counts_its_own_steps():
    with detsan.sanitize():
        model = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(3):
            optimizer.zero_grad()
            for inputs in torch.rand(4, 1, 2):
                model(inputs).sum().backward()
            optimizer.step()
        assert Session.active.engine.state.timeline.updates[optimizer] == 3


def test_a_nan_in_one_late_step_is_found():
    def spoil(number, loss):
        return loss * (math.nan if number == 75 else 1)

    finding = only(
        watch(lambda: train(nn.Linear(2, 1), loader(80), each=spoil)), "non-finite-value"
    )
    assert finding.step == 74


def test_a_gradient_that_turns_sparse_late_is_still_read():
    table = nn.Embedding(4, 2)

    def run():
        optimizer = torch.optim.SGD(table.parameters(), lr=0.01)
        for number, _ in enumerate(loader(80), 1):
            table.sparse = number >= 75
            optimizer.zero_grad()
            table(torch.tensor([1])).sum().backward()
            optimizer.step()

    assert watch(run) == []


INDEX = torch.tensor([1, 0])
KINDS = {
    "sparse": lambda: torch.eye(2).to_sparse().log1p().to_dense(),
    "sparse index": lambda: torch.eye(2)[INDEX.to_sparse()],
    "sparse values": lambda: torch.eye(2).index_put_((INDEX,), torch.eye(2).to_sparse()),
    "quantized": lambda: torch.quantize_per_tensor(torch.eye(2), 0.5, 0, torch.qint8)[INDEX],
    "nested": lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(1)]).sqrt().unbind(),
    "meta": lambda: torch.eye(2, device="meta")[INDEX],
    "meta values": lambda: torch.eye(2).index_put_((INDEX,), torch.eye(2, device="meta")),
    "parameter": lambda: nn.Parameter(torch.eye(2))[INDEX].mean(),
    "conjugate": lambda: (torch.eye(2) * 1j).conj()[INDEX],
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_an_operator_runs_the_kernel_that_it_would_without_us(kind):
    def outcome():
        try:
            return repr(KINDS[kind]())
        except RuntimeError as error:
            return type(error), str(error)[:40]

    plain = outcome()
    with detsan.sanitize() as report:
        assert outcome() == plain
    assert not report.findings
