"""Running Lightning's trainer: a rehearsal, and then the run."""

import copy
import logging
import signal
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from detsan.models import Detector
from detsan.training.callbacks import KeepCheckpoints, ShowProgress, ValidateLastEpoch
from detsan.training.checkpoints import CheckpointWriter, load_detector
from detsan.training.devices import choose_device
from detsan.training.evaluation import Evaluator
from detsan.training.loading import DetectionData
from detsan.training.module import DetectionModule
from detsan.training.progress import progress_bar
from detsan.training.run_folder import RunFolder
from detsan.training.selection import Selection
from detsan.training.settings import RunSettings

_REHEARSED_BATCHES = 2
_LOG_EVERY_STEPS = 10


def rehearse(detector: Detector, selection: Selection, settings: RunSettings) -> None:
    """Train, validate, save and load a copy of `detector`, to fail now and not an epoch later."""
    with _quietly(), tempfile.TemporaryDirectory(prefix="detsan-rehearsal-") as scratch:
        folder = RunFolder(Path(scratch))
        trainer = _trainer(
            settings,
            max_epochs=1,
            limit_train_batches=_REHEARSED_BATCHES,
            limit_val_batches=_REHEARSED_BATCHES,
            callbacks=[KeepCheckpoints(folder)],
            logger=False,
        )
        _fit(trainer, copy.deepcopy(detector), selection, settings)
        load_detector(folder.last)


def fit(
    detector: Detector, selection: Selection, settings: RunSettings, folder: RunFolder
) -> dict[str, float]:
    """Train to the end of the schedule, and return the metrics of the best checkpoint."""
    keeper = KeepCheckpoints(folder)
    with _quietly(), progress_bar() as bar:
        trainer = _trainer(
            settings,
            max_epochs=settings.schedule.epochs,
            check_val_every_n_epoch=settings.schedule.validate_every,
            callbacks=[ValidateLastEpoch(), keeper, ShowProgress(bar), LearningRateMonitor("step")],
            logger=[
                CSVLogger(folder.path, name="", version=""),
                TensorBoardLogger(folder.tensorboard, name="", version="", default_hp_metric=False),
            ],
            log_every_n_steps=_LOG_EVERY_STEPS,
        )
        _fit(trainer, detector, selection, settings)
    return keeper.best


def _trainer(settings: RunSettings, **options: Any) -> Trainer:
    return Trainer(
        accelerator=choose_device().type,
        devices=1,
        # One process, whatever a cluster's variables say.
        plugins=[CheckpointWriter(settings), LightningEnvironment()],
        gradient_clip_val=settings.schedule.max_gradient_norm,
        reload_dataloaders_every_n_epochs=1,
        num_sanity_val_steps=0,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
        **options,
    )


def _fit(trainer: Trainer, detector: Detector, selection: Selection, settings: RunSettings) -> None:
    torch.manual_seed(settings.seed)
    module = DetectionModule(detector, settings.schedule, Evaluator(selection))
    try:
        trainer.fit(module, datamodule=DetectionData(selection, settings))
    except SystemExit:
        # Lightning exits 0 on SIGTERM and 1 on Ctrl-C, which here mean success and findings.
        if trainer.received_sigterm:
            raise SystemExit(128 + signal.SIGTERM) from None
        raise KeyboardInterrupt from None


@contextmanager
def _quietly() -> Iterator[None]:
    """Hold back Lightning's tips, which are about choices that our users did not make."""
    loggers = [logging.getLogger(f"lightning.{part}") for part in ("pytorch", "fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PossibleUserWarning)
        warnings.filterwarnings("ignore", "Experiment logs directory .* exists")
        warnings.filterwarnings("ignore", category=FutureWarning, module="lightning")
        for logger in loggers:
            logger.setLevel(logging.WARNING)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
