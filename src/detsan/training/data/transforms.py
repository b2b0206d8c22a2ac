"""Resizing and augmenting one sample. Every random choice comes from the generator passed in."""

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2 import functional as F

from detsan.training.models import Target
from detsan.training.settings import Augmentation, ImageSize, scaled

_COLOUR_CHANGES = (F.adjust_brightness, F.adjust_contrast, F.adjust_saturation)
_MASK_KEYS = ("masks", "ignore")


def to_input(pixels: NDArray[np.uint8], size: ImageSize) -> Tensor:
    """Resize (H, W, 3) bytes to a detector's input: (3, h, w) floats from 0 to 1."""
    return resized_input(pixels, size.scale(*pixels.shape[:2]))


def resized_input(pixels: NDArray[np.uint8], scale: float) -> Tensor:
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
        for change in _COLOUR_CHANGES:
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
