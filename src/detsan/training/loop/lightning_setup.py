"""Setting up Lightning's Trainer for this machine, and its DDP for the ranks of a `Cluster`."""

import inspect
import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from lightning import Trainer
from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from torch.nn.parallel import DistributedDataParallel

from detsan.errors import DetsanError
from detsan.findings import counted
from detsan.findings.terminal import Terminal
from detsan.training.devices import choose_device
from detsan.training.options import Precision
from detsan.training.ranks import Cluster, exit_on_stop_signals

_QUIET_WAIT_S = 30.0


class RankEnvironment(ClusterEnvironment):
    """Gives Lightning a `Cluster`. Its own environments refuse `srun -n`, or need LOCAL_RANK."""

    def __init__(self, cluster: Cluster, device: str) -> None:
        self._cluster = cluster
        self._local_rank = _gpu_index(cluster) if device == "cuda" else cluster.local_rank or 0

    @property
    def creates_processes_externally(self) -> bool:
        return True

    @property
    def main_address(self) -> str:
        return self._cluster.address

    @property
    def main_port(self) -> int:
        return self._cluster.port

    @staticmethod
    def detect() -> bool:
        return True

    def world_size(self) -> int:
        return self._cluster.size

    def global_rank(self) -> int:
        return self._cluster.rank

    def local_rank(self) -> int:
        return self._local_rank

    def node_rank(self) -> int:
        return 0  # Lightning needs it only to compute the two values that are ignored below

    def set_world_size(self, size: int) -> None:
        pass

    def set_global_rank(self, rank: int) -> None:
        pass


class RankStrategy(DDPStrategy):
    """DDP that says what it waits for if other ranks do not come."""

    def __init__(self, cluster: Cluster) -> None:
        # Syncing buffers would add a collective to every forward pass, also in validation.
        known = inspect.signature(DistributedDataParallel).parameters
        name = "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers"
        options: dict[str, Any] = {name: False}
        if not dist.is_nccl_available():  # as on Windows
            options["process_group_backend"] = "gloo"
        super().__init__(**options)
        self._cluster = cluster

    def setup_distributed(self) -> None:
        cluster = self._cluster
        message = (
            f"rank {cluster.rank} of {cluster.size}, according to {cluster.source}, is waiting for "
            f"the others at {cluster.address}:{cluster.port}. Every rank must run this command"
        )
        reminder = threading.Timer(_QUIET_WAIT_S, Terminal(sys.stderr).status, [message])
        reminder.start()
        try:
            super().setup_distributed()
        except (dist.DistNetworkError, dist.DistStoreError) as error:
            raise DetsanError(
                f"rank {cluster.rank} of {cluster.size} cannot meet the others at "
                f"{cluster.address}:{cluster.port}; check MASTER_ADDR and MASTER_PORT. {error}"
            ) from error
        finally:
            reminder.cancel()


def _gpu_index(cluster: Cluster) -> int:
    visible = torch.cuda.device_count()
    index = cluster.rank % visible if cluster.local_rank is None else cluster.local_rank
    if (needed := max(cluster.local_size or 1, index + 1)) > visible:
        raise DetsanError(
            f"each of the {needed} ranks on a node must see {needed} GPUs, but this one sees "
            f"{counted(visible, 'GPU')}. Under SLURM, use --gpus-per-node and not --gpus-per-task"
        )
    return index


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
