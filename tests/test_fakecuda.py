"""The behaviour of the simulated device that other tests rely on."""

import subprocess
import sys
import textwrap

import fakecuda
import pytest
import torch
from scripts import ENVIRONMENT

pytestmark = pytest.mark.simulated


def test_launches_and_waits_are_counted_by_line():
    values = torch.arange(4.0, device="cuda:1")
    fakecuda.launches.clear()
    fakecuda.waits.clear()
    assert (values * 2).sum().item() == 12
    [(line, count)] = (+fakecuda.launches).items()
    assert line.startswith(__file__)
    assert (count, fakecuda.waits) == (2, {line: 1})


def test_a_bad_index_fails_at_the_next_wait_and_ever_after():
    source = """
        import fakecuda, torch

        values, index = torch.ones(3, device="cuda"), torch.tensor([3], device="cuda")
        picked = values[index]
        print("launched")
        for tensor in (picked, values):
            try:
                tensor.cpu()
            except RuntimeError as error:
                print("device-side assert" in str(error))
    """
    command = [sys.executable, "-c", textwrap.dedent(source)]
    printed = subprocess.check_output(command, env=ENVIRONMENT, text=True)
    assert printed.split() == ["launched", "True", "True"]
