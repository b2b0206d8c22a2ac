"""The Lightning module: one training step, one validation step and the optimizer."""

from functools import partial
from typing import Any

import torch
from lightning import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor

from detsan.models import Detector
from detsan.training.coco import Record
from detsan.training.evaluation import Evaluator
from detsan.training.loading import Batch
from detsan.training.settings import Schedule

_SGD_MOMENTUM = 0.9


class DetectionModule(LightningModule):
    """Logs `train/loss`, `val/loss`, each of their terms, and `val/box_ap` and its kin."""

    def __init__(self, detector: Detector, schedule: Schedule, evaluator: Evaluator) -> None:
        super().__init__()
        self.detector = detector
        self.scores: dict[str, float] = {}  # of the latest validation
        self._schedule, self._evaluator = schedule, evaluator
        self._records_by_image: dict[int, list[Record]] = {}

    def training_step(self, batch: Batch, batch_index: int) -> Tensor:
        return self._loss(batch, "train")

    def validation_step(self, batch: Batch, batch_index: int) -> None:
        self._loss(batch, "val")
        detections = self.detector.detect(batch.images)
        for row, image, found in zip(batch.rows, batch.images, detections, strict=True):
            self._records_by_image[row] = self._evaluator.records(row, found, image.shape[1:])

    def on_validation_epoch_end(self) -> None:
        self.scores = self._evaluator.score(self._records_by_image)
        self._records_by_image = {}
        self.log_dict({f"val/{name}": score for name, score in self.scores.items()})

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = self._optimizer()
        total_steps = int(self.trainer.estimated_stepping_batches)
        rate_share = partial(self._schedule.rate_share, total_steps=total_steps)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, rate_share)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }

    def _loss(self, batch: Batch, phase: str) -> Tensor:
        terms = self.detector(batch.images, batch.targets)
        loss = torch.stack(list(terms.values())).sum()
        logged = {f"{phase}/loss_{name}": term for name, term in terms.items()}
        self.log_dict({f"{phase}/loss": loss, **logged}, batch_size=len(batch.images))
        return loss

    def _optimizer(self) -> torch.optim.Optimizer:
        schedule, rate = self._schedule, self._schedule.learning_rate
        pretrained = set(self.detector.pretrained_parameters())
        learning = [parameter for parameter in self.parameters() if parameter.requires_grad]
        groups: list[dict[str, Any]] = [
            {"name": "new", "params": [p for p in learning if p not in pretrained]},
            {
                "name": "pretrained",
                "params": [p for p in learning if p in pretrained],
                "lr": rate * schedule.pretrained_rate_share,
            },
        ]
        if schedule.optimizer == "sgd":
            return torch.optim.SGD(groups, rate, _SGD_MOMENTUM, weight_decay=schedule.weight_decay)
        return torch.optim.AdamW(groups, rate, weight_decay=schedule.weight_decay, fused=True)
