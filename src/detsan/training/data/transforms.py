"""Cropping, resizing and augmenting a sample. All random choices use the given generator."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2 import functional as F

from detsan.detection.arrays import Flags, Floats
from detsan.detection.boxes import box_centers, box_sizes
from detsan.training.models import Target
from detsan.training.settings import Augmentation, scaled

# The other crops lie anywhere, since most tiles of an image may show only background.
_SHARE_AROUND_OBJECTS = 2 / 3
_MIN_VISIBLE_SHARE = 0.3  # of a box that the crop cuts
_MIN_SHARE_OF_CROP = 1 / 64  # a piece this large is learned, however large its object is

_COLOR_CHANGES = (F.adjust_brightness, F.adjust_contrast, F.adjust_saturation)
_MASK_KEYS = ("masks", "ignore")


class Window(NamedTuple):
    left: int
    top: int
    width: int
    height: int

    @property
    def slices(self) -> tuple[slice, slice]:
        return np.s_[self.top : self.top + self.height, self.left : self.left + self.width]

    def cuts(self, boxes_xyxy: Floats) -> Flags:
        inside = boxes_xyxy - [self.left, self.top] * 2
        return np.asarray(((inside < 0) | (inside > [self.width, self.height] * 2)).any(1))

    def clip(self, boxes_xyxy: Floats) -> tuple[Floats, Flags, Flags]:
        """Return the boxes in the window's pixels, which are targets, and which are slivers."""
        clipped = (boxes_xyxy - [self.left, self.top] * 2).clip(0, [self.width, self.height] * 2)
        before, after = (box_sizes(boxes).prod(1) for boxes in (boxes_xyxy, clipped))
        needed = np.minimum(
            _MIN_VISIBLE_SHARE * before, _MIN_SHARE_OF_CROP * self.width * self.height
        )
        is_target = (after >= needed) | ~self.cuts(boxes_xyxy)
        return clipped, is_target, (after > 0) & ~is_target


def choose_window(
    size_hw: tuple[int, int], side: int, boxes_xyxy: Floats, rng: np.random.Generator
) -> Window:
    """Place a crop at random, most often so that it shows one of the objects."""
    image = np.array(size_hw[::-1])
    size = np.minimum(side, image)
    point: Floats = rng.uniform(0, image)
    if len(boxes_xyxy) and rng.random() < _SHARE_AROUND_OBJECTS:
        point = box_centers(rng.choice(boxes_xyxy))
    corner = (point - rng.uniform(0.1, 0.9, 2) * size).clip(0, image - size).astype(int)
    return Window(*corner.tolist(), *size.tolist())


def resized_input(pixels: NDArray[np.uint8], scale: float) -> Tensor:
    """Resize (H, W, 3) bytes to a detector's input: (3, h, w) floats from 0 to 1."""
    height, width = scaled(pixels.shape, scale)
    resized = Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR)
    return torch.from_numpy(np.array(resized)).permute(2, 0, 1) / 255


def resize_mask(mask: NDArray[np.bool_], size_hw: tuple[int, int]) -> NDArray[np.bool_]:
    """Resize an object's mask. A mask that would vanish keeps its most covered pixels."""
    if mask.shape == size_hw:
        return mask
    plane = Image.fromarray(mask.astype(np.float32))
    coverage = np.asarray(plane.resize(size_hw[::-1], Image.Resampling.BILINEAR))
    peak = coverage.max()
    resized: NDArray[np.bool_] = coverage > (0.5 if peak > 0.75 else peak / 2)
    return resized


def augment(
    image: Tensor, target: Target, augmentation: Augmentation, rng: np.random.Generator
) -> tuple[Tensor, Target]:
    if rng.random() < augmentation.flip:
        image, target = image.flip(-1), _flipped(target, width=image.shape[-1])
    if augmentation.turn:
        height, width = image.shape[1:]
        if rng.random() < 0.5:
            image, target = image.flip(-2), _transposed(_flipped(_transposed(target), height))
        # Only square images: mixing wide and tall ones would pad the whole batch to a square.
        if height == width and rng.random() < 0.5:
            image, target = image.mT, _transposed(target)
    if augmentation.colour:
        for change in _COLOR_CHANGES:
            image = change(image, 1 + augmentation.colour * rng.uniform(-1, 1))
    return image, target


def _flipped(target: Target, width: int) -> Target:
    x1, y1, x2, y2 = target["boxes"].unbind(1)
    changed = {"boxes": torch.stack([width - x2, y1, width - x1, y2], dim=1)}
    changed |= {key: target[key].flip(-1) for key in _MASK_KEYS if key in target}
    return target | changed


def _transposed(target: Target) -> Target:
    changed = {"boxes": target["boxes"][:, [1, 0, 3, 2]]}
    changed |= {key: target[key].mT.contiguous() for key in _MASK_KEYS if key in target}
    return target | changed
