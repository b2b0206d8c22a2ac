"""A dataset's images and targets, read from the files on demand."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from detsan.datasets import load_image, load_masks
from detsan.datasets.pixels import Pixels
from detsan.detection.arrays import Flags, Floats, Integers
from detsan.training.data.selection import Selection, resize_region
from detsan.training.data.transforms import (
    Window,
    augment,
    choose_window,
    resize_mask,
    resized_input,
)
from detsan.training.models import Target
from detsan.training.settings import ImageSize, RunSettings

# A very thin but valid box could get zero width from float32 rounding when it is flipped.
_MIN_BOX_SIDE_PX = 0.01
# Decoding a large image takes about as long as training on one of its crops.
_CACHE_BYTES = 256 * 2**20


class Samples(Dataset[tuple[Tensor, Target]]):
    """Holds every image of the dataset, so that its indices match those in findings."""

    def __init__(self, selection: Selection, settings: RunSettings) -> None:
        self._selection, self._settings = selection, settings
        self.class_count = len(selection.dataset.class_names)
        self.image_files = selection.dataset.images.file
        self._cache: dict[int, Pixels] = {}

    def __len__(self) -> int:
        return len(self.image_files)

    def load(
        self, row: int, epoch: int | None = None, longer_side: int | None = None, place: int = 0
    ) -> tuple[Tensor, Target]:
        """Load one image, or a crop of it, and its target. Augment them if `epoch` is given.

        Each `place` gives another crop. Nothing depends on the loading order, worker or rank.
        """
        settings, pixels = self._settings, self.pixels(row)
        height, width = self._selection.size_hw(row)
        if tiling := settings.tiling:
            rng = np.random.default_rng((settings.seed, epoch or 0, row, place))
            boxes = self._selection.subset.boxes_xyxy[self._selection.objects_of(row)]
            window = choose_window((height, width), tiling.side, boxes, rng)
            zoom = longer_side / settings.image_size.longer if longer_side else 1
            image = resized_input(pixels[window.slices], tiling.scale * zoom)
        else:
            rng = np.random.default_rng((settings.seed, epoch or 0, row))
            window = Window(0, 0, width, height)
            size = ImageSize(longer_side, longer_side) if longer_side else settings.image_size
            image = resized_input(pixels, size.scale(*pixels.shape[:2]))
        target = self._target(row, window, (image.shape[1], image.shape[2]))
        if epoch is None:
            return image, target
        return augment(image, target, settings.augmentation, rng)

    def pixels(self, row: int) -> Pixels:
        if row in self._cache:
            return self._cache[row]
        pixels = load_image(self._selection.dataset, row, self._settings.pixels)
        if self._settings.tiling and sum(p.nbytes for p in self._cache.values()) < _CACHE_BYTES:
            self._cache[row] = pixels
        return pixels

    def _target(self, index: int, window: Window, size_hw: tuple[int, int]) -> Target:
        selection = self._selection
        rows = selection.objects_of(index)
        boxes, is_target, is_sliver = window.clip(selection.subset.boxes_xyxy[rows])
        region = self._ignore_region(index, window, boxes[is_sliver])
        rows, boxes = rows[is_target], boxes[is_target]
        target = {}
        if selection.masks:
            rows, boxes, masks = self._with_masks(index, rows, boxes, window, size_hw)
            target["masks"] = torch.from_numpy(masks.view(np.uint8))
        boxes = boxes * np.tile(np.divide(size_hw, (window.height, window.width))[::-1], 2)
        boxes[:, 2:] = np.maximum(boxes[:, 2:], boxes[:, :2] + _MIN_BOX_SIDE_PX)
        target["boxes"] = torch.tensor(boxes, dtype=torch.float32)
        target["labels"] = torch.tensor(selection.dataset.objects.label[rows], dtype=torch.int64)
        if region is not None:
            target["ignore"] = torch.from_numpy(resize_region(region, size_hw))
        return target

    def _with_masks(
        self, index: int, rows: Integers, boxes: Floats, window: Window, size_hw: tuple[int, int]
    ) -> tuple[Integers, Floats, Flags]:
        """Add the masks. A cut object gets the box of what is left of it, if anything is."""
        selection = self._selection
        masks, is_left = np.empty((len(rows), *size_hw), bool), np.ones(len(rows), bool)
        is_cut = window.cuts(selection.subset.boxes_xyxy[rows])
        # One at a time, since all full-size masks of a large image may not fit in memory.
        for n in range(len(rows)):
            (mask,) = load_masks(selection.dataset, rows[n : n + 1], selection.size_hw(index))
            masks[n] = resize_mask(mask[window.slices], size_hw)
            if is_cut[n]:
                ys, xs = mask[window.slices].nonzero()
                is_left[n] = len(ys) > 0
                if is_left[n]:
                    boxes[n] = xs.min(), ys.min(), xs.max() + 1, ys.max() + 1
        return rows[is_left], boxes[is_left], masks if is_left.all() else masks[is_left]

    def _ignore_region(self, index: int, window: Window, slivers_xyxy: Floats) -> Flags | None:
        """Slivers of cut objects are too small to learn, but they are not background either."""
        whole = self._selection.ignore_region(index)
        if whole is None and not len(slivers_xyxy):
            return None
        region = np.zeros((window.height, window.width), bool)
        if whole is not None:
            region |= whole[window.slices]
        for left, top, right, bottom in slivers_xyxy:
            region[int(top) : math.ceil(bottom), int(left) : math.ceil(right)] = True
        return region
