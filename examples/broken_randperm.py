"""The data is valid, but the library has a bug: torch 1.8.1's CUDA randperm returned garbage."""

from contextlib import nullcontext
from unittest.mock import patch

import torch
from common import Cells, batches, detector, is_fixed, train


def garbage(count, **options):
    return torch.arange(count, **options) + 2**40


with nullcontext() if is_fixed() else patch("torch.randperm", garbage):
    train(detector(with_masks=False), batches(Cells()))
