"""Setting up Lightning's Trainer for this machine and job."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning import Trainer
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch.plugins import MixedPrecision

from detsan.training.loop.distributed import RankEnvironment, RankStrategy
from detsan.training.options import Precision
from detsan.training.system.cluster import Cluster
from detsan.training.system.devices import choose_device
from detsan.training.system.signals import exit_on_stop_signals


def make_trainer(
    cluster: Cluster, precision: Precision = "fp32", scaler_state: Any = None, **options: Any
) -> Trainer:
    device = choose_device().type
    # LightningEnvironment ignores a cluster's environment variables.
    environment = RankEnvironment(cluster, device) if cluster.size > 1 else LightningEnvironment()
    plugins: list[Any] = [environment]
    if precision == "bf16":
        plugins.append(MixedPrecision("bf16-mixed", device))
    elif precision == "fp16":
        scaler = torch.amp.GradScaler(device)
        if scaler_state:
            scaler.load_state_dict(scaler_state)
        plugins.append(MixedPrecision("16-mixed", device, scaler))
    trainer = Trainer(
        accelerator=device,
        # Lightning takes this rank's device from the first `devices` ones, by its local rank.
        devices=environment.local_rank() + 1 if cluster.size > 1 else 1,
        strategy=RankStrategy(cluster) if cluster.size > 1 else "auto",
        plugins=plugins,
        reload_dataloaders_every_n_epochs=1,  # a resumed run's first epoch is shorter
        use_distributed_sampler=False,
        num_sanity_val_steps=0,
        inference_mode=False,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
        **options,
    )
    # Lightning's SIGTERM handler exits with 0 or waits for other ranks, and no option disables it.
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    return trainer


@contextmanager
def running_lightning() -> Iterator[None]:
    """Exit with the right status on a signal, and hide Lightning's tips about our own setup."""
    loggers = [logging.getLogger(f"lightning.{part}") for part in ("pytorch", "fabric")]
    levels = [logger.level for logger in loggers]
    with exit_on_stop_signals(), warnings.catch_warnings():
        warnings.simplefilter("ignore", PossibleUserWarning)
        warnings.filterwarnings("ignore", category=FutureWarning, module="lightning")
        warnings.filterwarnings("ignore", "Grad strides do not match")
        for logger in loggers:
            logger.setLevel(logging.WARNING)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
