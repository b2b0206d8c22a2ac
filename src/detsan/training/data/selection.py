"""The part of a dataset that a run trains and validates on."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path

import numpy as np

from detsan.datasets import Dataset, Split, load_masks
from detsan.datasets.check import TrainableSubset
from detsan.detection.targets.objects import Flags, Integers
from detsan.errors import DetsanError
from detsan.training.data.ignore_masks import match_ignore_masks, read_ignore_mask, resize_region
from detsan.training.models import ObjectSizes


@dataclass(frozen=True)
class Selection:
    """A dataset with its split and its valid objects. Images and objects are given by row."""

    dataset: Dataset
    subset: TrainableSubset
    split: Split
    masks: bool
    ignore_masks: Mapping[int, Path]  # by image row

    @cached_property
    def is_ignore_region(self) -> Flags:
        """Per object, whether it is a crowd or difficult, and so ignored in training."""
        return self.dataset.objects.crowd | self.dataset.objects.difficult

    def annotations_of(self, image: int) -> Integers:
        """Return an image's ground truth for evaluation: its valid objects and ignore regions."""
        rows = self.dataset.objects_of(image)
        return rows[self.subset.usable_objects[rows]]

    def objects_of(self, image: int) -> Integers:
        """Return the objects of an image that are training targets."""
        rows = self.annotations_of(image)
        return rows[~self.is_ignore_region[rows]]

    def ignore_region(self, image: int) -> Flags | None:
        """Return the (H, W) area that gives no background loss, or None if there is none."""
        rows, size_hw = self.annotations_of(image), self.size_hw(image)
        rows, region = rows[self.is_ignore_region[rows]], self.ignore_mask(image)
        if not len(rows):
            return region
        region = np.zeros(size_hw, bool) if region is None else region
        for row in rows:
            if (mask := self._mask_of(row, size_hw)) is not None:
                region |= mask
            else:
                left, top, right, bottom = self.subset.boxes_xyxy[row]
                region[int(top) : math.ceil(bottom), int(left) : math.ceil(right)] = True
        return region

    def ignore_mask(self, image: int) -> Flags | None:
        """Return the user's (H, W) ignore mask for an image, or None if there is none."""
        path = self.ignore_masks.get(image)
        return None if path is None else resize_region(read_ignore_mask(path), self.size_hw(image))

    def objects_in(self, images: Integers) -> Flags:
        is_there = np.isin(self.dataset.objects.image, images)
        return self.subset.usable_objects & ~self.is_ignore_region & is_there

    def size_hw(self, image: int) -> tuple[int, int]:
        height, width = self.subset.image_size_hw[image].tolist()
        return height, width

    def object_sizes(self) -> ObjectSizes:
        rows = self.objects_in(self.split.train)
        boxes, images = self.subset.boxes_xyxy[rows], self.dataset.objects.image[rows]
        return ObjectSizes(
            sizes_hw=(boxes[:, 2:] - boxes[:, :2])[:, ::-1],
            image_sides=self.subset.image_size_hw[images].max(1).astype(float),
            labels=self.dataset.objects.label[rows],
            max_per_image=self.most_objects(self.split.train),
        )

    def most_objects(self, images: Integers, tile: int | None = None) -> int:
        """Count the objects of the most crowded of these images, or about those of its tile."""
        rows = self.objects_in(images)
        image = self.dataset.objects.image[rows]
        if tile is None:
            return int(np.bincount(image).max())
        centres = self.subset.boxes_xyxy[rows].reshape(-1, 2, 2).mean(1)
        shifts = product((0, tile / 2), repeat=2)
        grids = (np.column_stack([image, (centres + shift) // tile]) for shift in shifts)
        return max(int(np.unique(cells, axis=0, return_counts=True)[1].max()) for cells in grids)

    def _mask_of(self, row: int, size_hw: tuple[int, int]) -> Flags | None:
        """Return an object's mask, or None if it is invalid: box-only runs do not check masks."""
        with suppress(DetsanError):
            mask: Flags = load_masks(self.dataset, [row], size_hw)[0]
            return mask if mask.any() else None
        return None


def select(
    dataset: Dataset,
    subset: TrainableSubset,
    split: Split,
    *,
    masks: bool,
    ignore_masks: Path | None = None,
) -> Selection:
    """Select the images of `split`. Each of its parts must have an object."""
    matched = (
        match_ignore_masks(ignore_masks, dataset, subset.image_size_hw) if ignore_masks else {}
    )
    selection = Selection(dataset, subset, split, masks, matched)
    for name, images in (("training", split.train), ("validation", split.validation)):
        if not selection.objects_in(images).any():
            raise DetsanError(f"the {name} images of {dataset.root} have no valid object")
    return selection
