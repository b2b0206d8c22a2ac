"""The behaviour of the simulated device that other tests rely on."""

import fakecuda
import pytest
import torch
from gpu_kit import run_python

pytestmark = pytest.mark.simulated


def test_launches_and_waits_are_counted_by_line():
    values = torch.arange(4.0, device="cuda:1")
    fakecuda.launches.clear()
    fakecuda.waits.clear()
    assert (values * 2).sum().item() == 12
    [(line, count)] = (+fakecuda.launches).items()
    assert line.startswith(__file__)
    assert (count, fakecuda.waits) == (2, {line: 1})


def test_a_bad_index_fails_at_the_next_wait_and_ever_after(tmp_path):
    source = """
        import torch

        values, index = torch.ones(3, device="cuda"), torch.tensor([3], device="cuda")
        picked = values[index]
        print("launched")
        for tensor in (picked, values):
            try:
                tensor.cpu()
            except RuntimeError as error:
                print("device-side assert" in str(error))
    """
    assert run_python(tmp_path, source).stdout.split() == ["launched", "True", "True"]
