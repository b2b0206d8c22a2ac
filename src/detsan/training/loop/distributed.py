"""Joining the ranks of a `Cluster` under Lightning's DDP."""

import inspect
import sys
import threading
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch.nn.parallel import DistributedDataParallel

from detsan.errors import DetsanError
from detsan.findings import counted
from detsan.findings.terminal import Terminal
from detsan.training.system.cluster import Cluster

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
