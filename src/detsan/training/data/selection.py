"""The part of a dataset that a run trains and validates on, and its ignore masks."""

import math
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image

from detsan.datasets import Dataset, Split, find_images, load_masks
from detsan.datasets.check import TrainableSubset
from detsan.datasets.images.files import opened_mask
from detsan.detection.arrays import Flags, Integers
from detsan.detection.boxes import box_centers, box_sizes
from detsan.errors import DetsanError
from detsan.training.models import ObjectSizes

_ASPECT_TOLERANCE = 0.02  # a mask may be smaller than its image, but must have its aspect ratio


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
            sizes_hw=box_sizes(boxes)[:, ::-1],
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
        centers = box_centers(self.subset.boxes_xyxy[rows])
        shifts = product((0, tile / 2), repeat=2)
        grids = (np.column_stack([image, (centers + shift) // tile]) for shift in shifts)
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


def match_ignore_masks(folder: Path, dataset: Dataset, size_hw: Integers) -> dict[int, Path]:
    """Return the mask of each image row. All are opened now, so that none fails hours later."""
    if not folder.is_dir():
        raise DetsanError(f"there is no folder {folder} of ignore masks")
    by_stem = defaultdict(list)
    for mask in find_images(folder):
        by_stem[mask.stem].append(mask)
    matched = {}
    for row, file in enumerate(map(PurePosixPath, dataset.images.file)):
        if candidates := by_stem.get(file.stem):
            matched[row] = _closest_by_folder(candidates, folder, file)
            _require_aspect_ratio(matched[row], size_hw[row])
    if not matched:
        stem = PurePosixPath(dataset.images.file[0]).stem
        raise DetsanError(f"no mask in {folder} has an image's name, such as {stem}.png")
    return matched


def read_ignore_mask(path: Path) -> Flags:
    """Return the mask as (H, W) booleans, at the size of the file."""
    with opened_mask(path) as mask:
        # JPEG turns zeros near an edge into small values.
        threshold = 127 if getattr(mask, "format", None) == "JPEG" else 0
        values = np.atleast_3d(np.asarray(mask)) > threshold
        if values.shape[2] in (2, 4) and getattr(mask, "mode", None) != "CMYK":
            color, opaque = values[..., :-1].any(2), values[..., -1]
            return np.asarray(color if opaque.all() else opaque)  # drawn on a transparent layer
        return np.asarray(values.any(2))


def resize_region(region: Flags, size_hw: tuple[int, int]) -> Flags:
    """Resize an ignore region. A partly ignored pixel is ignored, so thin regions are kept."""
    if region.shape == size_hw:
        return region
    plane = Image.fromarray(region.astype(np.float32)).resize(size_hw[::-1], Image.Resampling.BOX)
    return np.asarray(plane) > 0


def _closest_by_folder(candidates: list[Path], folder: Path, image: PurePosixPath) -> Path:
    """Choose among masks of the same name: the one that shares most folder names with the image."""
    shared = [len(set(c.relative_to(folder).parts[:-1]) & set(image.parts)) for c in candidates]
    best = [c for c, count in zip(candidates, shared, strict=True) if count == max(shared)]
    if len(best) > 1:
        raise DetsanError(f"both {best[0]} and {best[1]} may be the ignore mask of {image}")
    return best[0]


def _require_aspect_ratio(mask: Path, image_hw: Integers) -> None:
    (height, width), (image_height, image_width) = read_ignore_mask(mask).shape, image_hw
    if abs(width * image_height - height * image_width) > _ASPECT_TOLERANCE * width * image_height:
        raise DetsanError(
            f"{mask} is {width} x {height}, but its image is {image_width} x {image_height}"
        )
