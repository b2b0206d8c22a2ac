"""What the user asked for, and what a preset makes of it."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from detsan.errors import DetsanError
from detsan.models import HUB, BackboneChoice, DetectorConfig, Model, Weights
from detsan.training.selection import Selection
from detsan.training.settings import Augmentation, ImageSize, Schedule

PRESETS = ("small", "full")
SMALL_BACKBONE = "resnet18.a1_in1k"

_SMALL_MOST_EPOCHS = 40
_SMALL_VALIDATIONS = 3


@dataclass(frozen=True)
class Choices:
    """The preset decides whatever is None."""

    model: Model
    preset: str
    backbone: str | None = None
    weights: Weights = HUB  # the backbone's
    epochs: int | None = None
    batch_size: int | None = None
    seed: int = 0
    cfg: str | None = None  # a Darknet file, or the name of a published network
    ignore_masks: Path | None = None

    def __post_init__(self) -> None:
        if self.preset not in PRESETS:
            raise DetsanError(
                f"there is no preset {self.preset!r}; choose from {', '.join(PRESETS)}"
            )
        for name, value in (("epochs", self.epochs), ("the batch size", self.batch_size)):
            if value is not None and value < 1:
                raise DetsanError(f"{name} must be 1 or more, not {value}")
        if not 0 <= self.seed < 2**32:
            raise DetsanError(f"the seed must be from 0 to {2**32 - 1}, not {self.seed}")
        if self.cfg and (self.backbone or self.model.family != "yolo"):
            raise DetsanError(
                "--cfg gives the whole network: it needs --model yolov3, and no --backbone"
            )

    def backbone_or(self, default: str) -> BackboneChoice:
        return BackboneChoice(self.backbone or default, pretrained=self.weights is not None)


class Recipe(NamedTuple):
    image_size: ImageSize
    augmentation: Augmentation
    schedule: Schedule
    detector: DetectorConfig


def small_schedule(
    choices: Choices, selection: Selection, affordable_epochs: float, batch_size: int, rate: float
) -> Schedule:
    """`rate` suits `batch_size`; both give way to the user's batch size."""
    epochs = choices.epochs or int(np.clip(round(affordable_epochs), 1, _SMALL_MOST_EPOCHS))
    chosen = choices.batch_size or batch_size
    steps = epochs * math.ceil(len(selection.split.train) / chosen)
    return Schedule(
        epochs,
        chosen,
        "adamw",
        learning_rate=rate * math.sqrt(chosen / batch_size),
        weight_decay=0.05,
        warmup_steps=min(30, steps // 4),
        pretrained_rate_share=0.5,
        max_gradient_norm=10.0,
        validate_every=math.ceil(epochs / _SMALL_VALIDATIONS),
    )


def pixels_of_an_epoch(selection: Selection, longer_side: int) -> float:
    sizes_hw = selection.verdict.image_size_hw[selection.split.train]
    return float(np.sum(longer_side**2 * sizes_hw.min(1) / sizes_hw.max(1)))
