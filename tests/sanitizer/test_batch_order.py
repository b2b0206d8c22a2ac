"""A warning names the right sample when the collate function sorts the batch."""

import kit
import pytest
import torch
import torch.nn.functional as F
import yolo_kit
from scripts import indices, only, watch
from torch.utils.data import DataLoader


class Noisy(yolo_kit.GridBlocks):
    """No sample loads the same twice, and one has its boxes in pixels."""

    def __init__(self, faulty):
        super().__init__(160)
        self.faulty, self.loads = faulty, 0

    def __getitem__(self, index):
        self.loads += 1
        rows = super().__getitem__(index)[1]
        if index == self.faulty:
            rows[:, 1:] *= 64
        return torch.rand(3, 16, 16 - index % 3), rows


def padded(batch):
    return yolo_kit.collate([(F.pad(i, (0, 16 - i.shape[2])), rows) for i, rows in batch])


def sorted_in_place(batch):
    batch.sort(key=lambda sample: -len(sample[1]))
    return padded(batch)


def fit(dataset, collate, workers=0):
    model = yolo_kit.Detector(lambda output, rows: output.square().mean())
    loader = DataLoader(dataset, 4, collate_fn=collate, num_workers=workers)
    return watch(lambda: yolo_kit.fit(model, loader))


@pytest.mark.parametrize(
    ("collate", "workers"), [(padded, 0), (sorted_in_place, 0), (sorted_in_place, 1)]
)
def test_stacked_images_are_followed_and_no_sample_is_loaded_again(collate, workers):
    dataset = Noisy(faulty=149)
    assert indices(only(fit(dataset, collate, workers), "box-units", "warning")) == [149]
    assert dataset.loads == (0 if workers else len(dataset))


def test_a_sorted_batch_is_no_fault():
    assert fit(Noisy(faulty=None), sorted_in_place) == []


def test_lists_of_samples_are_followed():
    dataset = kit.Spoiled(lambda image, target: (image * 255, target))
    loader = DataLoader(dataset, 4, collate_fn=lambda batch: kit.collate(batch[::-1]))
    findings = watch(lambda: kit.fit(kit.faster_rcnn(), loader, lr=1e-6))
    assert indices(only(findings, "image-range", "warning")) == [5]
