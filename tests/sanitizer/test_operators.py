from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
import torch.nn.functional as F
import yolo_kit
from operator_cases import CASES, features, grid
from scripts import indices, is_blamed, only, watch
from torchvision import ops

import detsan

pytestmark = pytest.mark.usefixtures("_both_modes")


@pytest.mark.parametrize("name", CASES)
def test_the_first_bad_value_is_an_error(name):
    call, _, bad, rule = CASES[name]
    finding = only(watch(lambda: call(bad)), rule, "error")
    assert finding.location.file.endswith("operator_cases.py")


@pytest.mark.parametrize("name", CASES)
def test_the_last_good_value_gives_the_same_result(name):
    call, good, _, _ = CASES[name]
    results = []
    assert not watch(lambda: results.append(call(good)))
    torch.manual_seed(0)
    assert torch.equal(results[0], call(good))


@pytest.mark.parametrize("name", CASES)
def test_a_run_that_only_reports_survives_the_kernel(name):
    call, _, bad, rule = CASES[name]
    results = []
    assert watch(lambda: results.append(call(bad)), on_error="report")[0].rule == rule
    assert results


def test_the_message_gives_value_axis_and_size():
    finding = only(watch(lambda: grid()[:, torch.tensor([1, 7])]), "index-out-of-bounds")
    assert finding.message == "index 7 is out of bounds for axis 1 of size 4, in an indexed read"
    assert finding.evidence["valid"] == [-4, 3]


def test_an_empty_axis_has_no_safe_index():
    only(watch(lambda: torch.zeros(0, 4)[torch.tensor([0])]), "index-out-of-bounds")


def test_regions_of_no_images():
    regions = torch.tensor([[0.0, 0, 0, 4, 4]])
    only(watch(lambda: ops.roi_align(features()[:0], regions, 2)), "roi-batch-index")


def test_an_output_past_32_bits_is_refused_before_it_is_allocated():
    wide, regions = torch.zeros(1, 256, 2, 2), torch.zeros(50_000, 5)
    only(watch(lambda: ops.roi_align(wide, regions, 14)), "roi-too-large", "error")


def test_mixed_signs_in_a_write_are_a_warning_and_change_nothing():
    values, columns = torch.zeros(4), torch.arange(2) - 1

    def write():
        values[columns] = 1.0  # blame

    assert is_blamed(only(watch(write), "index-negative", "warning"))
    assert values.tolist() == [1, 0, 0, 1]


def test_negative_indices_that_are_intended():
    def use():
        values = torch.zeros(4, requires_grad=True) * 1
        values[torch.arange(2) - 1].sum().backward()
        values[-torch.arange(1, 3)] = 1.0
        values[torch.tensor([0, -1])] = 2.0

    assert not watch(use)


def test_it_sees_threads_and_inference_mode():
    def in_thread():
        with torch.inference_mode():
            F.one_hot(torch.tensor([9]), 4)  # blame

    def start():
        with ThreadPoolExecutor() as pool:
            pool.submit(in_thread)

    assert is_blamed(only(watch(start), "label-out-of-range"))


def test_it_sees_torchscript():
    @torch.jit.script
    def pick(values: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        return values[index]

    findings = watch(lambda: pick(grid(), torch.tensor([3])), raises=[RuntimeError])  # blame
    assert is_blamed(only(findings, "index-out-of-bounds"))


def objectness(output, rows):
    present = torch.zeros_like(output[:, 0])
    present[yolo_kit.cells(rows)] = 1.0  # blame
    return F.binary_cross_entropy_with_logits(output[:, 0], present)


def test_a_loop_that_swallows_every_exception_is_still_stopped():
    model, steps = yolo_kit.Detector(objectness), []

    def train():
        for batch in yolo_kit.loader(yolo_kit.Spoiled(1, 1.0, length=200)):
            with suppress(Exception):
                model(*batch).backward()
            steps.append(batch)

    with pytest.raises(detsan.SanitizerError) as stop, detsan.sanitize(bundles=False):
        train()
    assert is_blamed(stop.value.finding)
    assert indices(stop.value.finding) == [10]
    assert len(steps) == stop.value.finding.step + 1


def test_reporting_goes_through_backward_and_counts_repeats():
    def classify(output, rows):
        return F.cross_entropy(yolo_kit.at_objects(output, rows)[:, 5:], rows[:, 1].long())

    model, batches = yolo_kit.Detector(classify), yolo_kit.loader(yolo_kit.Spoiled(0, 7))
    findings = watch(lambda: yolo_kit.fit(model, batches, epochs=3), on_error="report")
    finding = only(findings, "label-out-of-range", "error")
    assert (finding.count, indices(finding)) == (3, [10])
    assert "clamped" in finding.notes[0]


def test_a_comment_suppresses_its_line_only():
    values, columns = torch.zeros(4), torch.arange(2) - 1

    def write():
        values[columns] = 1.0  # detsan: ignore[index-negative]
        values[columns] = 2.0  # detsan: ignore
        values[columns] = 3.0  # detsan: ignore[box]  # blame

    assert is_blamed(only(watch(write), "index-negative"))
    assert not watch(write, ignore=["index"])
