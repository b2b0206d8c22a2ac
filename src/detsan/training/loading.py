"""Batches of images and targets, read from the files as they are needed."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset

from detsan.datasets import load_image, load_masks
from detsan.models import Target
from detsan.targets.objects import Integers
from detsan.training.devices import choose_device, loader_workers
from detsan.training.ignore_masks import resize_region
from detsan.training.selection import Selection
from detsan.training.settings import ImageSize, RunSettings
from detsan.training.transforms import augment, resize_mask, to_input

# A sliver that is sound in its file could lose its width to float32 rounding when mirrored.
_THINNEST_BOX_PX = 0.01
_BATCHES_AT_A_SIZE = 10


class Sample(NamedTuple):
    image: Tensor
    target: Target
    row: int


class Batch(NamedTuple):
    images: list[Tensor]
    targets: list[Target]
    rows: list[int]  # of the dataset's image table


class Samples(Dataset[Sample]):
    """Every image of the dataset, so that an index here is the one that findings name.

    With an `epoch`, samples are augmented. How depends on the seed, the epoch and the index alone,
    and not on the order of reading, the worker or the rank.
    """

    def __init__(self, selection: Selection, settings: RunSettings, epoch: int | None) -> None:
        self._selection, self._settings, self._epoch = selection, settings, epoch
        self.sizes: dict[int, ImageSize] = {}  # of the images that are not to have the usual one
        dataset = selection.dataset
        self.image_files: Sequence[Path] = [dataset.image_path(row) for row in range(len(self))]

    def __len__(self) -> int:
        return len(self._selection.dataset.images)

    def __getitem__(self, index: int) -> Sample:
        size = self.sizes.get(index, self._settings.image_size)
        image = to_input(load_image(self._selection.dataset, index), size)
        target = self._target(index, (image.shape[1], image.shape[2]))
        if self._epoch is not None:
            rng = np.random.default_rng((self._settings.seed, self._epoch, index))
            image, target = augment(image, target, self._settings.augmentation, rng)
        return Sample(image, target, index)

    def _target(self, index: int, size_hw: tuple[int, int]) -> Target:
        selection = self._selection
        rows, own_hw = selection.objects_of(index), selection.size_hw(index)
        boxes = selection.verdict.boxes_xyxy[rows] * np.tile(np.divide(size_hw, own_hw)[::-1], 2)
        boxes[:, 2:] = np.maximum(boxes[:, 2:], boxes[:, :2] + _THINNEST_BOX_PX)
        target = {
            "boxes": torch.tensor(boxes, dtype=torch.float32),
            "labels": torch.tensor(selection.dataset.objects.label[rows], dtype=torch.int64),
        }
        if selection.masks:
            masks = np.empty((len(rows), *size_hw), np.uint8)
            # One at a time, since a slide's worth at their own size would not fit in memory.
            for place in range(len(rows)):
                (mask,) = load_masks(selection.dataset, rows[place : place + 1], own_hw)
                masks[place] = resize_mask(mask, size_hw)
            target["masks"] = torch.from_numpy(masks)
        if (region := selection.ignored_in(index)) is not None:
            target["ignore"] = torch.from_numpy(resize_region(region, size_hw))
        return target


class DetectionData(LightningDataModule):
    """The trainer must ask for a new training loader each epoch."""

    def __init__(self, selection: Selection, settings: RunSettings) -> None:
        super().__init__()
        self._selection, self._settings = selection, settings

    def train_dataloader(self) -> DataLoader[Sample]:
        epoch = self.trainer.current_epoch if self.trainer else 0
        rng = np.random.default_rng((self._settings.seed, epoch))
        order = rng.permutation(self._selection.split.train)
        samples, batch_size = (
            Samples(self._selection, self._settings, epoch),
            self._settings.schedule.batch_size,
        )
        if sides := self._settings.augmentation.longer_sides:
            drawn = rng.choice(sides, len(order))[
                np.arange(len(order)) // (_BATCHES_AT_A_SIZE * batch_size)
            ]
            samples.sizes = {
                row: ImageSize(s, s) for row, s in zip(order.tolist(), drawn.tolist(), strict=True)
            }
        return self._loader(samples, order, batch_size)

    def val_dataloader(self) -> DataLoader[Sample]:
        # Padding an image to the size of another would change its detections.
        samples = Samples(self._selection, self._settings, epoch=None)
        return self._loader(samples, self._selection.split.validation, batch_size=1)

    def _loader(self, samples: Samples, rows: Integers, batch_size: int) -> DataLoader[Sample]:
        device = choose_device()
        return DataLoader(
            Subset(samples, rows.tolist()),
            batch_size,
            collate_fn=_collate,
            num_workers=loader_workers(device),
            pin_memory=device.type == "cuda",
        )


def _collate(samples: list[Sample]) -> Batch:
    images, targets, rows = zip(*samples, strict=True)
    return Batch(list(images), list(targets), list(rows))
