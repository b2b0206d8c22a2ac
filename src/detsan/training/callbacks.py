"""What happens around the steps: when to validate, what to keep and what to show."""

import sys
import time
from statistics import fmean
from typing import Any, cast

from lightning import Callback, LightningModule, Trainer
from rich.progress import Progress

from detsan.findings.terminal import Terminal
from detsan.training.module import DetectionModule
from detsan.training.run_folder import RunFolder

_RECENT_STEPS = 20


def describe_scores(scores: dict[str, float]) -> str:
    """'box AP 0.571 (AP50 0.884), mask AP ...'."""
    return ", ".join(
        f"{kind} AP {scores[f'{kind}_ap']:.3f} (AP50 {scores[f'{kind}_ap50']:.3f})"
        for kind in ("box", "mask")
        if f"{kind}_ap" in scores
    )


class ValidateLastEpoch(Callback):
    """Lightning validates every nth epoch, which need not include the last."""

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.current_epoch + 1 == trainer.max_epochs:
            trainer.check_val_every_n_epoch = 1


class KeepCheckpoints(Callback):
    """Keeps the latest state, and the best weights: by mask AP if there is one, else by box AP."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self.best: dict[str, float] = {}

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        scores = cast(DetectionModule, module).scores
        decisive = "mask_ap" if "mask_ap" in scores else "box_ap"
        if scores[decisive] >= self.best.get(decisive, 0):
            self.best = scores | {"epoch": trainer.current_epoch}
            trainer.save_checkpoint(self._folder.best, weights_only=True)
            self._folder.write_metrics(self.best)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        trainer.save_checkpoint(self._folder.last, weights_only=False)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best = state_dict["best"]


class ShowProgress(Callback):
    """Moves the bar at each step, and prints a line for each epoch."""

    def __init__(self, bar: Progress) -> None:
        self._bar, self._task = bar, bar.add_task("")
        self._started = time.monotonic()
        self._losses: list[float] = []
        self._scores = ""

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._bar.update(self._task, total=trainer.estimated_stepping_batches)

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, batch_index: int
    ) -> None:
        self._losses.append(float(outputs["loss"]))
        recent = f"{_epoch(trainer)}  loss {fmean(self._losses[-_RECENT_STEPS:]):.3f}"
        self._bar.update(self._task, completed=trainer.global_step, description=recent)

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._bar.update(self._task, description=f"{_epoch(trainer)}  validating")

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._scores = describe_scores(cast(DetectionModule, module).scores)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        minutes, seconds = divmod(round(time.monotonic() - self._started), 60)
        line = f"{_epoch(trainer)}  {minutes}:{seconds:02}  loss {fmean(self._losses):.3f}"
        Terminal(sys.stderr).status(f"{line}  {self._scores}".rstrip())
        self._losses, self._scores = [], ""


def _epoch(trainer: Trainer) -> str:
    return f"epoch {trainer.current_epoch + 1}/{trainer.max_epochs}"
