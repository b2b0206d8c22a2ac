"""Turning a model's name, a preset and the data into settings."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from detsan.errors import DetsanError
from detsan.models import HUB, BackboneChoice, DetectorConfig, Model, Weights
from detsan.training.selection import Selection
from detsan.training.settings import Augmentation, Category, ImageSize, RunSettings, Schedule

# The small preset does a fixed amount of work, so that a run does not depend on its machine.
# Work is counted in pixels; the heads cost an image about as much as these many.
_SMALL_WORK = 120e6
_BOX_HEAD_WORK = 30e3
_MASK_HEAD_WORK = 30e3
_LEVEL_WORK_SHARE = 0.3  # what each pyramid level after the second adds to a pixel
_SMALL_MOST_EPOCHS = 40
_SMALL_VALIDATIONS = 3


@dataclass(frozen=True)
class Choices:
    """What the user asked for. The preset decides whatever is None."""

    model: Model
    preset: str
    backbone: str | None = None
    weights: Weights = HUB  # the backbone's
    epochs: int | None = None
    batch_size: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.preset not in _PRESETS:
            raise DetsanError(
                f"there is no preset {self.preset!r}; choose from {', '.join(_PRESETS)}"
            )
        for name, value in (("epochs", self.epochs), ("the batch size", self.batch_size)):
            if value is not None and value < 1:
                raise DetsanError(f"{name} must be 1 or more, not {value}")
        if not 0 <= self.seed < 2**32:
            raise DetsanError(f"the seed must be from 0 to {2**32 - 1}, not {self.seed}")


_Recipe = tuple[ImageSize, Augmentation, Schedule, DetectorConfig]


def resolve(choices: Choices, selection: Selection) -> RunSettings:
    dataset = selection.dataset
    return RunSettings(
        choices.model.name,
        choices.preset,
        str(dataset.root.resolve()),
        choices.seed,
        tuple(map(Category, dataset.category_ids, dataset.class_names)),
        *_PRESETS[choices.preset](choices, selection),
    )


def _small(choices: Choices, selection: Selection) -> _Recipe:
    """Minutes on a CPU, with the architecture fitted to the objects."""
    sizes = selection.object_sizes()
    side = sizes.image_side()
    sizes = sizes.at(side)
    epochs = choices.epochs or _affordable_epochs(selection, side, levels=len(sizes.strides()))
    batch_size = choices.batch_size or 2
    steps = epochs * math.ceil(len(selection.split.train) / batch_size)
    schedule = Schedule(
        epochs,
        batch_size,
        "adamw",
        learning_rate=1e-3 * math.sqrt(batch_size / 2),
        weight_decay=0.05,
        warmup_steps=min(30, steps // 4),
        pretrained_rate_share=0.5,
        max_gradient_norm=10.0,
        validate_every=math.ceil(epochs / _SMALL_VALIDATIONS),
    )
    detector = choices.model.small(sizes, _backbone(choices, "resnet18.a1_in1k"))
    return ImageSize(side, side), Augmentation(colour=0.15), schedule, detector


def _affordable_epochs(selection: Selection, side: int, levels: int) -> int:
    sizes_hw = selection.verdict.image_size_hw[selection.split.train]
    pixels = side**2 * sizes_hw.min(1) / sizes_hw.max(1)
    backbone_work = pixels * (1 + _LEVEL_WORK_SHARE * (levels - 2))
    epoch_work = np.sum(backbone_work + _BOX_HEAD_WORK + _MASK_HEAD_WORK * selection.masks)
    return int(np.clip(round(_SMALL_WORK / epoch_work), 1, _SMALL_MOST_EPOCHS))


def _full(choices: Choices, selection: Selection) -> _Recipe:
    """torchvision's COCO recipe, its rate scaled from 16 images a step to the batch size."""
    backbone = _backbone(choices, "resnet50.a1_in1k")
    batch_size = choices.batch_size or 2
    schedule = Schedule(
        choices.epochs or 26,
        batch_size,
        "sgd",
        learning_rate=0.02 * batch_size / 16,
        weight_decay=1e-4,
        warmup_steps=min(1000, math.ceil(len(selection.split.train) / batch_size)),
        drops=(16 / 26, 22 / 26),
    )
    return ImageSize(800, 1333), Augmentation(), schedule, choices.model.full(backbone)


def _backbone(choices: Choices, default: str) -> BackboneChoice:
    return BackboneChoice(choices.backbone or default, pretrained=choices.weights is not None)


_PRESETS: dict[str, Callable[[Choices, Selection], _Recipe]] = {"small": _small, "full": _full}
