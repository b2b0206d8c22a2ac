"""What all presets share: the user's choices as input, and a recipe as output."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from detsan.datasets import PixelConversion
from detsan.errors import DetsanError
from detsan.training.finetuning import read_earlier_run
from detsan.training.models import (
    HUB,
    MODELS,
    BackboneChoice,
    DetectorConfig,
    Model,
    Weights,
    find_model,
    find_weights,
)
from detsan.training.options import Options, Precision
from detsan.training.presets.framing import Framing
from detsan.training.settings import Augmentation, RunSettings, Schedule
from detsan.training.splits.earlier import EarlierRun
from detsan.training.system.devices import fastest_precision

SMALL_BACKBONE = "resnet18.a1_in1k"

_SMALL_MAX_EPOCHS = 40
_SMALL_VALIDATIONS, _SMALL_TILED_VALIDATIONS = 3, 2
_TILED_WORK_SHARE = 0.5  # validating every tile of large images takes the rest


@dataclass(frozen=True)
class Choices:
    """The options, and the values derived from them. The preset fills in those that are None."""

    options: Options
    model: Model
    preset: str
    precision: Precision
    ranks: int
    backbone_weights: Weights
    start: Path | None  # a run or a checkpoint to fine-tune
    earlier_run: EarlierRun | None  # if detsan wrote it

    @classmethod
    def of(cls, options: Options, ranks: int = 1, *, resuming: bool = False) -> "Choices":
        """Resolve the options. A resumed run does not need the weight files it started from."""
        start = Path(options.weights) if options.weights and not resuming else None
        run = read_earlier_run(start) if start else None
        earlier = run.settings if run else None
        name = options.model or (earlier and earlier.model)
        if not name:
            raise DetsanError(f"choose a model to train: --model {'|'.join(MODELS)}")
        if earlier and earlier.model != name:
            raise DetsanError(f"{start} holds a {earlier.model}, not a {name}")
        model = find_model(name)
        if options.cfg and (options.backbone or model.family != "yolo"):
            raise DetsanError(
                "--cfg defines a whole network: it needs --model yolov3, and no --backbone"
            )
        # Weights without detsan settings are torchvision's, which fit only the full preset.
        preset = options.preset or (earlier.preset if earlier else "full" if start else "small")
        weights = None if resuming else find_weights(options.backbone_weights or HUB)
        precision = options.precision or fastest_precision()
        return cls(options, model, preset, precision, ranks, weights, start, run)

    @property
    def earlier(self) -> RunSettings | None:
        """The settings of the run that is fine-tuned."""
        return self.earlier_run.settings if self.earlier_run else None

    @property
    def seed(self) -> int:
        return self.options.seed or 0

    @property
    def pixels(self) -> PixelConversion:
        """How a new run reads images. Fine-tuning keeps the channels of the earlier run."""
        inherited = self.earlier.pixels.channels if self.earlier else None
        return PixelConversion(channels=self.options.channels or inherited)

    def images_per_step(self, default_batch_size: int) -> int:
        """Count the images per optimizer step, over all ranks and accumulated batches."""
        batch_size = self.options.batch_size or default_batch_size
        return batch_size * self.ranks * (self.options.accumulate or 1)

    def backbone_or(self, default: str) -> BackboneChoice:
        is_pretrained = self.backbone_weights is not None
        return BackboneChoice(self.options.backbone or default, is_pretrained)


class Recipe(NamedTuple):
    framing: Framing
    augmentation: Augmentation
    schedule: Schedule
    detector: DetectorConfig


def small_schedule(
    choices: Choices, framing: Framing, budget_epochs: float, batch_size: int, base_lr: float
) -> Schedule:
    """Build an AdamW schedule. `base_lr` suits `batch_size`, and is scaled to the user's."""
    budget_epochs *= _TILED_WORK_SHARE if framing.tiling else 1
    epochs = choices.options.epochs or min(max(round(budget_epochs), 1), _SMALL_MAX_EPOCHS)
    images = choices.images_per_step(batch_size)
    steps = epochs * math.ceil(framing.samples / images)
    validations = _SMALL_TILED_VALIDATIONS if framing.tiling else _SMALL_VALIDATIONS
    return Schedule(
        epochs,
        choices.options.batch_size or batch_size,
        "adamw",
        learning_rate=base_lr * math.sqrt(images / batch_size),
        weight_decay=0.05,
        warmup_steps=min(30, steps // 4),
        pretrained_rate_share=0.5,
        max_gradient_norm=10.0,
        validate_every=math.ceil(epochs / validations),
    )
