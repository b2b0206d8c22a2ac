"""A dataset's images and targets, read from the files on demand."""

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from detsan.datasets import load_image, load_masks
from detsan.models import Target
from detsan.training.data.ignore_masks import resize_region
from detsan.training.data.selection import Selection
from detsan.training.data.transforms import augment, resize_mask, to_input
from detsan.training.settings import ImageSize, RunSettings

# A very thin but valid box could get zero width from float32 rounding when it is flipped.
_MIN_BOX_SIDE_PX = 0.01


class Samples(Dataset[tuple[Tensor, Target]]):
    """Holds every image of the dataset, so that its indices match those in findings."""

    def __init__(self, selection: Selection, settings: RunSettings) -> None:
        self._selection, self._settings = selection, settings
        self.class_count = len(selection.dataset.class_names)
        self.image_files = selection.dataset.images.file

    def __len__(self) -> int:
        return len(self.image_files)

    def load(
        self, row: int, epoch: int | None = None, longer_side: int | None = None
    ) -> tuple[Tensor, Target]:
        """Load one image and its target, and augment them if `epoch` is given.

        The augmentation does not depend on the loading order, the worker or the rank.
        """
        size = ImageSize(longer_side, longer_side) if longer_side else self._settings.image_size
        image = to_input(load_image(self._selection.dataset, row, self._settings.pixels), size)
        target = self._target(row, (image.shape[1], image.shape[2]))
        if epoch is None:
            return image, target
        rng = np.random.default_rng((self._settings.seed, epoch, row))
        return augment(image, target, self._settings.augmentation, rng)

    def _target(self, index: int, size_hw: tuple[int, int]) -> Target:
        selection = self._selection
        rows, original_hw = selection.objects_of(index), selection.size_hw(index)
        boxes = selection.subset.boxes_xyxy[rows] * np.tile(
            np.divide(size_hw, original_hw)[::-1], 2
        )
        boxes[:, 2:] = np.maximum(boxes[:, 2:], boxes[:, :2] + _MIN_BOX_SIDE_PX)
        target = {
            "boxes": torch.tensor(boxes, dtype=torch.float32),
            "labels": torch.tensor(selection.dataset.objects.label[rows], dtype=torch.int64),
        }
        if selection.masks:
            masks = np.empty((len(rows), *size_hw), np.uint8)
            # One at a time, since all full-size masks of a large image may not fit in memory.
            for n in range(len(rows)):
                (mask,) = load_masks(selection.dataset, rows[n : n + 1], original_hw)
                masks[n] = resize_mask(mask, size_hw)
            target["masks"] = torch.from_numpy(masks)
        if (region := selection.ignore_region(index)) is not None:
            target["ignore"] = torch.from_numpy(resize_region(region, size_hw))
        return target
