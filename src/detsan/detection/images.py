"""Finding the images of a batch, and the usual ways to normalize their values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detsan.detection.arrays import (
    MIN_IMAGE_SIDE,
    Floats,
    has_image_shape,
    is_array,
    is_image_list,
    is_list_of,
    parts_of,
)

_MAX_CHANNELS_LAST = 4
_OVERSHOOT = 0.05  # of the range from black to white: resizing and added noise pass it a little
_OUTLIERS = 0.1  # percent of the values, at each end
_MIN_CONTRAST = 0.35  # a normalization that leaves less of the range in use is a poor guess
_MIN_WHITE = 16  # with no value above this, the range is not 0..255


def find_images(data: Any, any_channels: bool = False) -> Sequence[Any]:
    """Return the (C, H, W) images in a batch or in a call's arguments, or an empty tuple.

    They are the first stack, list of images, or list of records. With `any_channels`, a stack
    with its channels last, or with very many, counts too. Feature maps and encoded targets have
    such shapes as well, so no finding may rest on that.
    """
    return images_among(parts_of(data), any_channels)


def images_among(parts: Sequence[Any], any_channels: bool = False) -> Sequence[Any]:
    """Do what `find_images` does, for a caller that has the `parts_of` its data."""
    for part in parts:
        stack: Any = getattr(part, "tensors", part)  # DETR's NestedTensor, or an ImageList
        if has_image_shape(stack, 4):
            return stack  # type: ignore[no-any-return]
        if is_image_list(part):
            return part  # type: ignore[no-any-return]
        if is_list_of(part, dict) and all(map(is_record, part)):
            return [channels_first(record["image"]) for record in part]
    for stack in (channels_first(part) for part in parts if any_channels and is_array(part, 4)):
        if min(stack.shape[2:]) >= MIN_IMAGE_SIDE:
            return stack  # type: ignore[no-any-return]
    return ()


def is_record(item: Any) -> bool:
    """Whether it is one image as a dict, as in Detectron2, with or without its objects."""
    return isinstance(item, dict) and len(getattr(dict.get(item, "image"), "shape", ())) == 3


def channels_first(image: Any) -> Any:
    """Return a view of an image or a stack with its channels before its height and width."""
    is_last = len(image.shape) > 2 and image.shape[-1] <= _MAX_CHANNELS_LAST < image.shape[-3]
    return image.swapaxes(-1, -3).swapaxes(-1, -2) if is_last else image


def image_sizes(images: Sequence[Any]) -> list[tuple[int, int]]:
    """Return the height and width of each image, in a stack or a list with channels first."""
    if shape := getattr(images, "shape", None):
        return [(shape[-2], shape[-1])] * len(images)
    return [(shape[-2], shape[-1]) for shape in [image.shape for image in images]]


@dataclass(frozen=True)
class ImageShape:
    """Stands in for an image of which only the shape is needed."""

    shape: tuple[int, ...]


@dataclass(frozen=True)
class Normalization:
    """The model's values are (color - mean) / std, with colors in 0..1."""

    description: str  # for a page that shows such images
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    @property
    def columns(self) -> tuple[Floats, Floats]:
        """The mean and the std as columns, for values of shape (C, N)."""
        return np.array(self.mean)[:, None], np.array(self.std)[:, None]

    def undo(self, values: NDArray[Any]) -> NDArray[np.float32]:
        """Return (..., 1 or 3) values as colors, which are not clipped."""
        return np.asarray(values * np.array(self.std) + np.array(self.mean), np.float32)

    def pixels(self, image: NDArray[Any]) -> NDArray[np.uint8]:
        """Return an (H, W, 1 or 3) image as RGB. What is not finite becomes magenta."""
        rgb = np.empty((*image.shape[:2], 3), np.uint8)
        is_finite = np.ones(image.shape[:2], bool)
        with np.errstate(all="ignore"):
            for n in range(3):  # plane by plane is several times faster
                plane = image[..., n % image.shape[2]].astype(np.float32)
                plane *= 255 * self.std[n % len(self.std)]
                plane += 255 * self.mean[n % len(self.mean)] + 0.5
                is_finite &= np.isfinite(plane)
                rgb[..., n] = plane.clip(0, 255, out=plane)
        rgb[~is_finite] = 255, 0, 255
        return rgb

    def clipped_share(self, images: Sequence[NDArray[Any]]) -> float:
        """Return the share of the values that lie clearly past black or white."""
        return float((np.abs(self.undo(_sampled(images)) - 0.5) > 0.5 + _OVERSHOOT).mean())


UNIT = Normalization("0 is black and 1 is white, so no normalization was undone")
BYTES = Normalization("0 is black and 255 is white, so no normalization was undone", std=(1 / 255,))
IMAGENET = Normalization(
    "the values fit ImageNet's mean and standard deviation, which were undone",
    (0.485, 0.456, 0.406),
    (0.229, 0.224, 0.225),
)
SYMMETRIC = Normalization("the values fit -1..1, which was undone", (0.5,), (0.5,))
CAFFE = Normalization(
    "the values fit 0..255 minus ImageNet's mean, which was undone", IMAGENET.mean, BYTES.std
)
CAFFE_BGR = Normalization(
    "the values fit 0..255 minus ImageNet's mean in BGR order, which was undone",
    IMAGENET.mean[::-1],
    BYTES.std,
)


def guess_normalization(images: Sequence[NDArray[Any]]) -> Normalization:
    """Return the usual normalization that fits (H, W, 1 or 3) images best, or else a stretch."""
    values = _sampled(images)
    ends = np.percentile(values, (_OUTLIERS, 100 - _OUTLIERS), axis=0)
    lowest, highest = float(ends.min()), float(ends.max())
    if _fits(UNIT, ends) and highest > 1 / _MIN_WHITE:
        return UNIT
    if _fits(BYTES, ends) and highest > _MIN_WHITE:
        return BYTES
    channels = max(image.shape[2] for image in images)
    centered = IMAGENET, SYMMETRIC, CAFFE, CAFFE_BGR
    usual = [each for each in centered if len(each.mean) <= channels and _fits(each, ends)]
    best = max(usual, key=lambda each: _contrast(each, ends), default=None)
    if best and lowest < 0 and _contrast(best, ends) >= _MIN_CONTRAST:
        return best
    if lowest == highest:
        lowest, highest = min(lowest, 0), max(highest, 1)
    span = highest - lowest
    description = f"the values were stretched so that {lowest:.4g} is black and {highest:.4g} white"
    return Normalization(description, (-lowest / span,), (1 / span,))


def shown_channels(image: NDArray[Any]) -> NDArray[Any]:
    """Return the first three channels of an (H, W, C) image, or the first if it has fewer."""
    return image[..., : 3 if image.shape[2] >= 3 else 1]


def viewable(image: NDArray[Any]) -> NDArray[np.uint8]:
    """Return an image as RGB. It is (H, W), (H, W, C), or (C, H, W) with at most four channels."""
    if image.ndim == 3 and len(image) <= 4:
        image = np.moveaxis(image, 0, -1)
    image = shown_channels(np.atleast_3d(image))
    return guess_normalization([image]).pixels(image)


def _sampled(images: Sequence[NDArray[Any]]) -> NDArray[np.float64]:
    """Return (N, 3) values: some of the finite pixels, and at least one."""
    side = 128 if len(images) == 1 else 64
    parts = (image[:: len(image) // side + 1, :: image.shape[1] // side + 1] for image in images)
    rows = [np.broadcast_to(part, (*part.shape[:2], 3)).reshape(-1, 3) for part in parts]
    values = np.concatenate(rows, dtype=np.float64)
    values = values[np.isfinite(values).all(1)]
    return values if len(values) else np.zeros((1, 3))


def _fits(normalization: Normalization, ends: NDArray[Any]) -> bool:
    return bool((np.abs(normalization.undo(ends) - 0.5) <= 0.5 + _OVERSHOOT).all())


def _contrast(normalization: Normalization, ends: NDArray[Any]) -> float:
    darkest, brightest = normalization.undo(ends).clip(0, 1)
    return float((brightest - darkest).mean())
