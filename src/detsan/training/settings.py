"""The settings of a run, as plain data. They are stored, so field names must not change."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from msgspec import Struct, convert

from detsan.datasets import PixelConversion
from detsan.detection.arrays import Integers
from detsan.training.models import DetectorConfig
from detsan.training.options import Options, Precision


class ImageSize(Struct, frozen=True):
    """Size limits. An image keeps its aspect ratio, and is scaled until a side meets its limit."""

    shorter: int
    longer: int

    def scale(self, height: float, width: float) -> float:
        return min(self.shorter / min(height, width), self.longer / max(height, width))


def scaled(size_hw: tuple[int, ...], scale: float) -> tuple[int, int]:
    return max(1, round(size_hw[0] * scale)), max(1, round(size_hw[1] * scale))


class Tiling(Struct, frozen=True):
    """How images are cut into square crops or tiles. Lengths are in the images' own pixels."""

    side: int
    overlap: int  # the least that neighboring tiles share
    scale: float  # from the image to the model's input
    coverage: float = 1.0  # the area of one epoch's crops, as a share of each image

    @classmethod
    def around(cls, object_side: float, side: int, scale: float) -> "Tiling":
        """Choose an overlap in which an object of this size fits, within limits."""
        return cls(side, int(np.clip(1.25 * object_side, side // 10, side // 2)), scale)

    def crop_counts(self, sizes_hw: Integers) -> Integers:
        """Return the number of crops per epoch for images of these (N, 2) sizes."""
        tiles = np.maximum(sizes_hw / self.side, 1).prod(1)
        counts: Integers = np.maximum(1, np.rint(self.coverage * tiles)).astype(int)
        return counts


class UsualImage(Struct, frozen=True):
    """A typical training image, by which prediction knows an image that needs tiles."""

    size_hw: tuple[int, int]
    objects: float
    object_side: float  # the median, in that image's pixels
    large_object_side: float
    lowest_scale: float  # by which any image of the dataset is resized, if it is used whole


class Augmentation(Struct, frozen=True):
    flip: float = 0.5  # the probability of a horizontal flip
    # Brightness, contrast and saturation change by up to this fraction. Runs store this spelling.
    colour: float = 0.0
    longer_sides: tuple[int, ...] = ()  # for multi-scale training: one is chosen every ten batches
    turn: bool = False  # also flip vertically, and transpose square images, at random


class Schedule(Struct, frozen=True):
    epochs: int
    batch_size: int  # per rank
    optimizer: Literal["adamw", "sgd"]
    learning_rate: float
    weight_decay: float
    warmup_steps: int
    drops: tuple[float, ...] = ()  # run fractions where the learning rate falls 10x; else cosine
    pretrained_rate_share: float = 1.0  # multiplies the learning rate of pretrained weights
    max_gradient_norm: float | None = None
    accumulate: int = 1  # batches per optimizer step
    validate_every: int = 1  # epochs; the last is always validated

    def learning_rate_factor(self, step: int, total_steps: float) -> float:
        """Return the factor on `learning_rate` at a step. `total_steps` may be infinite."""
        warmup = min(1.0, (step + 1) / max(1, self.warmup_steps))
        progress = step / total_steps
        if self.drops:
            return warmup * 0.1 ** sum(progress >= drop for drop in self.drops)
        return warmup * (1 + math.cos(math.pi * progress)) / 2


class RunCategory(Struct, frozen=True):
    """A class as named in the user's files. Its label is its index in `RunSettings.categories`."""

    id: int
    name: str


class RunSettings(Struct, frozen=True):
    model: str
    preset: str
    dataset: str
    seed: int
    categories: tuple[RunCategory, ...]
    image_size: ImageSize
    augmentation: Augmentation
    schedule: Schedule
    detector: DetectorConfig
    ignore_masks: str | None = None
    precision: Precision = "fp32"
    ranks: int = 1
    options: Options = Options()  # what the user asked for
    # These defaults are for runs from before the fields existed. New runs set them.
    pixels: PixelConversion = PixelConversion("min-max")
    groups_twins: bool = False  # whether the hold-out split keeps copies of a picture together
    deep_images: bool | None = None  # whether its images have more than 8 bits; None if mixed
    tiling: Tiling | None = None  # if the run trains on crops
    usual_image: UsualImage | None = None

    @classmethod
    def from_stored(cls, values: Mapping[str, Any]) -> "RunSettings":
        """Read the settings of settings.json or of a checkpoint."""
        if "pixels" in values:  # a run from before the version was stored has the first
            values = {**values, "pixels": {"version": 1, **values["pixels"]}}
        return convert(values, cls)

    @property
    def class_names(self) -> tuple[str, ...]:
        """The class names, indexed by label."""
        return tuple(category.name for category in self.categories)
