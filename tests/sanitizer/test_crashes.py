"""Common crashes get their cause, and a sample only if the others would pass."""

import argparse

import numpy as np
import pytest
import torch
from PIL import Image
from scripts import indices, only, watch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Images(Dataset):
    def __init__(self, load, length=8):
        self.load, self.length = load, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.load(index)


def image(channels=3, dtype=torch.float32):
    return torch.rand(channels, 8, 8, dtype=dtype), 0


def crash(load, model=None, length=8, **options):
    def train():
        net = model or nn.Conv2d(3, 2, 1)
        for images, _ in DataLoader(Images(load, length), 2, **options):
            net(images).mean().backward()

    return watch(train, raises=[Exception])


@pytest.mark.parametrize(
    ("load", "blamed"),
    [
        (lambda index: image(4 if index == 5 else 3), [5]),
        (lambda index: image(1 if index == 0 else 3), [0]),
        (lambda index: image(dtype=torch.float64 if index == 5 else torch.float32), [5]),
        (lambda index: image(dtype=torch.float64), []),
        (lambda index: image(4), []),
    ],
)
def test_images_with_other_channels_or_dtype(load, blamed):
    assert indices(only(crash(load), "image-range", "error")) == blamed


def test_images_of_different_sizes_are_not_odd():
    only(crash(lambda index: (torch.rand(3, 8, 8 + index), 0)), "target-malformed")


@pytest.mark.parametrize(("content", "rule"), [(None, "image-missing"), ("?", "image-unreadable")])
def test_a_reader_that_returns_none(tmp_path, content, rule):
    for index in (0, 1, 2):
        Image.new("RGB", (8, 8)).save(tmp_path / f"{index}.png")
    if content:
        (tmp_path / "3.png").write_text(content)

    def load(index):
        try:
            found = np.array(Image.open(tmp_path / f"{index}.png"))
        except OSError:
            found = None
        return torch.tensor(found.T / 255).float(), 0

    finding = only(crash(load, length=4), rule, "error")
    assert indices(finding) == [3]
    assert "3.png" in finding.message


@pytest.mark.parametrize(
    ("load", "rule", "blamed"),
    [
        (lambda index: {}["boxes"], "uncaught-exception", []),
        (lambda index: image() if index else {}["boxes"], "uncaught-exception", [0]),
        (lambda index: image() if index != 5 else np.int, "library-bug", []),
        (lambda index: Image.open(f"absent/{index}.png"), "image-missing", []),
    ],
)
def test_a_sample_that_fails_to_load_is_blamed_only_if_others_load(load, rule, blamed):
    assert indices(only(crash(load), rule, "error")) == blamed


def test_a_last_sample_is_not_blamed_for_being_alone():
    class Squeezing(nn.Conv2d):
        def forward(self, images):
            return super().forward(images).squeeze().permute(0, 2, 3, 1)

    findings = crash(lambda index: image(), Squeezing(3, 2, 1), length=5)
    assert indices(only(findings, "uncaught-exception")) == []


def test_a_refused_checkpoint(tmp_path):
    def model(classes):
        return nn.ModuleDict({"class_embed": nn.Linear(4, classes)})

    findings = watch(lambda: model(2).load_state_dict(model(3).state_dict()), [RuntimeError])
    finding = only(findings, "checkpoint-mismatch", "error")
    assert "num_classes" in finding.help
    assert "class_embed" in str(finding.notes)

    torch.save(argparse.Namespace(), tmp_path / "last.pt")
    findings = watch(lambda: torch.load(tmp_path / "last.pt", weights_only=True), [Exception])
    assert "weights_only=False" in only(findings, "checkpoint-mismatch").help
