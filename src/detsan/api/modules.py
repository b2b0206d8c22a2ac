"""The trainer's parts, for a user's own model, Dataset and Lightning Trainer."""

from typing import Any, Literal

from detsan.api.extras import require_train_extra

require_train_extra("detsan.DetectionModule")

import numpy as np  # noqa: E402
from torch import nn  # noqa: E402

from detsan.findings import Finding  # noqa: E402
from detsan.training.data.batching import BatchDataModule, BatchOrder  # noqa: E402
from detsan.training.loop.module import StepModule  # noqa: E402
from detsan.training.models.detector import TorchvisionDetector  # noqa: E402
from detsan.training.settings import Schedule  # noqa: E402
from detsan.training.validation import result_from_target  # noqa: E402


class DetectionModule(StepModule):
    """Trains a torchvision detector on a `DetectionData`, with a warm-up and a cosine decay.

    It logs each loss term, `val/box_ap` and `val/mask_ap`. If a step is not finite on one rank, all
    ranks skip it. `scores` holds the latest AP values, and `faults` a finding for each skipped
    sample. Set `clip` here and not in the Trainer, since gradients must be checked before they are
    clipped.
    """

    scores: dict[str, float]
    faults: list[Finding]

    def __init__(
        self,
        model: nn.Module,
        *,
        optimizer: Literal["adamw", "sgd"] = "adamw",
        learning_rate: float = 1e-4,
        weight_decay: float = 1e-4,
        warmup_steps: int = 100,
        clip: float | None = 10.0,
    ) -> None:
        detector = TorchvisionDetector(model)
        values = optimizer, learning_rate, weight_decay, warmup_steps
        schedule = Schedule(0, 0, *values, max_gradient_norm=clip)  # the Trainer sets the epochs
        super().__init__(detector, schedule, result_from_target, detector.has_masks)


class DetectionData(BatchDataModule):
    """Loads batches from Datasets of `(image, target)` in torchvision's detection format.

    A sample that fails to load, or would crash the model, is skipped. Validation counts each image
    once, on any number of ranks.
    """

    def __init__(
        self,
        train: Any,
        validation: Any = None,
        *,
        batch_size: int = 2,
        validation_batch_size: int = 1,
        workers: int = 0,
        seed: int = 0,
    ) -> None:
        held_out = None
        if validation is not None:
            held_out = validation, BatchOrder(np.arange(len(validation)), validation_batch_size)
        super().__init__(
            (train, BatchOrder(np.arange(len(train)), batch_size, seed)), held_out, workers
        )
