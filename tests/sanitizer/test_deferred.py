"""Deferred checks read a tensor long after its operator has run."""

import gc
import importlib
import threading
import weakref

import pytest
import torch
from scripts import is_blamed, only, watch
from torchvision import ops

import detsan
from detsan.sanitizer.checks.operators import table
from detsan.sanitizer.checks.operators.op_call import OpCall, Sink


def steps(last_index, change):
    weights = torch.ones(4, requires_grad=True)
    for step in range(6):
        index = torch.tensor([0, last_index if step == 4 else 3])
        picked = weights.detach().gather(0, index)  # blame
        change(index, step)
        (weights.sum() * picked.sum()).backward()


CHANGES = {
    "never": lambda index, step: None,
    "always": lambda index, step: index.add_(100),
    "to valid values": lambda index, step: index.zero_(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_an_index_is_judged_as_its_operator_got_it(change):
    assert watch(lambda: steps(3, CHANGES[change]), checks="deferred") == []
    finding = only(
        watch(lambda: steps(4, CHANGES[change]), checks="deferred"), "index-out-of-bounds"
    )
    assert is_blamed(finding)
    assert finding.message.startswith("index 4 ")


def test_a_write_through_data_is_no_false_alarm():
    assert watch(lambda: steps(3, lambda index, _: index.data.add_(100)), checks="deferred") == []


def test_an_index_that_is_overwritten_only_late_is_a_blind_spot():
    with detsan.sanitize(checks="deferred") as report:
        steps(3, lambda index, step: index.add_(100) if step == 4 else None)
    assert report.findings == []
    assert "overwritten" in " ".join(report.summary["not_seen"])


@pytest.mark.parametrize("length", [8, 5000, 300_000])
def test_an_index_of_any_size(length):
    index = torch.zeros(length, dtype=torch.long)
    index[-1] = 4
    only(watch(lambda: torch.ones(4)[index], checks="deferred"), "index-out-of-bounds")


def test_checks_stay_on_in_a_loop_with_no_safe_point_and_keep_no_graph():
    boxes = torch.tensor([[0.0, 0, 4, 4]], requires_grad=True)

    def run():
        for _ in range(1100):
            scaled = boxes * 1
            ops.nms(scaled, torch.ones(1), 0.5)
        last = weakref.ref(scaled)
        del scaled
        gc.collect()
        assert last() is None
        torch.zeros(3).gather(0, torch.tensor([7]))

    only(watch(run, checks="deferred"), "index-out-of-bounds")


@pytest.mark.parametrize("value", [2**63 - 1, 2**31 - 1, -(2**63)])
def test_an_infinity_that_was_cast_to_either_end_keeps_its_origin(value):
    class Model(torch.nn.Linear):
        def forward(self, x):
            cell = 1 / x  # blame
            return self.weight[0][cell.long().masked_fill(cell.isinf(), value)].sum()

    finding = only(watch(lambda: Model(4, 1)(torch.zeros(1)).backward()), "non-finite-value")
    assert is_blamed(finding)


@pytest.mark.usefixtures("_both_modes")
def test_the_python_roi_align_of_deterministic_mode_is_guarded(monkeypatch):
    module = importlib.import_module("torchvision.ops.roi_align")
    monkeypatch.setattr(module, "_roi_align", module._roi_align)  # which replaces itself
    monkeypatch.setattr(module, "_has_ops", lambda: False)
    monkeypatch.setattr(torch, "compile", lambda function, **_: lambda *args: function(*args))

    def pool(*images):
        for image in images:
            ops.roi_align(torch.ones(2, 1, 8, 8), torch.tensor([[image, 0, 0, 4.0, 4]]), 2)

    assert watch(lambda: pool(0, 1)) == []
    only(watch(lambda: pool(0, 1, 2)), "roi-batch-index")


@pytest.mark.usefixtures("_both_modes")
def test_a_mask_past_the_reach_of_a_32_bit_offset():
    masks = torch.zeros(1, 1, 1, 1).expand(1000, 1, 1500, 1500)
    regions = torch.tensor([[999.0, 0, 0, 4, 4]])
    seen = []
    op = OpCall(
        "torchvision::roi_align",
        (masks, regions, 1.0, 2, 2, 2, False),
        {},
        Sink(lambda v: bool(seen.append(v))),
    )
    table.TORCHVISION[op.name](op)
    assert [(violation.finding.rule, violation.range_check.high) for violation in seen] == [
        ("roi-too-large", 954)
    ]


def test_an_index_that_is_reused_after_a_write_through_data_gives_fresh_values():
    table, index, seen = torch.arange(8.0), torch.tensor([0, 1]), []

    def run():
        seen.append(table[index].tolist())
        index.data.add_(5)
        seen.append(table[index].tolist())

    assert watch(run, checks="deferred") == []
    assert seen == [[0, 1], [5, 6]]


def test_a_thread_that_ends_before_any_read_is_not_forgotten():
    def look_up():
        torch.nn.Linear(2, 3)(torch.ones(2))[torch.tensor([7])]

    def run():
        thread = threading.Thread(target=look_up)
        thread.start()
        thread.join()

    only(watch(run, checks="deferred"), "index-out-of-bounds")
