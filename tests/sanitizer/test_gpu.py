"""What only a CUDA device can show, whether it is real or simulated."""

import warnings

import kit
import pytest
import torch
import yolo_kit
from gpu_kit import on_gpu, run_on_gpu
from operator_cases import CASES
from scripts import indices, only, watch

from detsan.sanitizer.internals import devices

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("checks", ["auto", "eager"])
@pytest.mark.parametrize("name", CASES)
def test_the_context_survives_each_fault(name, checks):
    call, good, bad, rule = CASES[name]
    with torch.device("cuda"):
        assert not watch(lambda: call(good), checks=checks)
        assert watch(lambda: call(bad), checks=checks)[0].rule == rule
        assert torch.ones(2).sum().item() == 2


def test_a_centre_on_the_edge_names_its_sample():
    model = yolo_kit.Detector(lambda output, rows: yolo_kit.at_objects(output, rows).mean()).cuda()
    batches = on_gpu(yolo_kit.loader(yolo_kit.Spoiled(1, 1.0)))
    assert indices(only(watch(lambda: yolo_kit.fit(model, batches)), "box-center-on-edge")) == [10]


def test_a_nan_gradient_is_traced_through_autograds_own_thread():
    def loss(output, rows):
        return (yolo_kit.at_objects(output, rows)[:, 3].square() * rows[:, 4]).sqrt().sum()

    model, batches = (
        yolo_kit.Detector(loss).cuda(),
        on_gpu(yolo_kit.loader(yolo_kit.Spoiled(3, 0.0))),
    )
    finding = only(
        watch(lambda: yolo_kit.fit(model, batches), ignore=["box"]), "non-finite-gradient"
    )
    assert (finding.location.function, indices(finding)) == ("loss", [10])


def test_merged_masks_are_stopped_before_roi_align():
    def merge(image, target):
        target["masks"] = target["masks"].amax(0, keepdim=True)

    model, batches = kit.mask_rcnn().cuda(), on_gpu(kit.loader(kit.Spoiled(merge)))
    assert indices(only(watch(lambda: kit.fit(model, batches)), "target-count-mismatch")) == [5]


def test_a_step_gains_at_most_three_synchronisations(monkeypatch):
    monkeypatch.setattr(devices, "forbids_waits", lambda: False)  # so that ours warn too

    def count():
        model = kit.mask_rcnn().cuda()
        batches = list(on_gpu(kit.loader(kit.Blocks(20))))
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with warnings.catch_warnings(record=True) as seen:
                warnings.simplefilter("always")
                kit.fit(model, batches, lr=0.0)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        counts.append(sum("synchroniz" in str(warning.message) for warning in seen))

    counts = []
    count()
    assert not watch(count)
    assert 0 < counts[1] - counts[0] <= 3 * 10


def test_a_script_is_stopped_before_its_kernel_asserts(tmp_path):
    source = """
        import gpu_kit, yolo_kit

        model = yolo_kit.Detector(lambda output, rows: yolo_kit.at_objects(output, rows).mean())
        yolo_kit.fit(model.cuda(), gpu_kit.on_gpu(yolo_kit.loader(yolo_kit.Spoiled(1, 1.0))))
    """
    outcome = run_on_gpu(tmp_path, source)
    assert indices(only(outcome.report.errors, "box-center-on-edge")) == [10]
    assert outcome.status == 1
