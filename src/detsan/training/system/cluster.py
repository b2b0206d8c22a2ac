"""Finding this process's place in a job, from the variables that its launcher has set."""

import os
import re
from dataclasses import dataclass

from detsan.errors import DetsanError

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # SLURM gives these ids to salloc's shell and to batch scripts
_SLURM_PORTS = range(15000, 25000)


@dataclass(frozen=True)
class Cluster:
    rank: int = 0
    size: int = 1
    # These three are None if the launcher does not say.
    local_rank: int | None = 0
    local_size: int | None = 1  # the number of ranks on this node
    nodes: int | None = 1
    address: str = "127.0.0.1"  # where rank 0 waits for the others
    port: int = 0
    source: str = ""  # what says that this process is a rank, for messages

    @classmethod
    def detect(cls) -> "Cluster | None":
        """Read the rank from the environment. None if this process is not a launcher's rank."""
        if not {"RANK", "WORLD_SIZE"} <= os.environ.keys():
            return _from_slurm()
        in_step = None if "LOCAL_WORLD_SIZE" in os.environ else _from_slurm()
        # Job scripts often copy SLURM's variables to these two, and SLURM's say more.
        return in_step if in_step and in_step.size == _number("WORLD_SIZE") else _from_rank()

    def require(self, devices: int | None, nodes: int | None) -> None:
        """Refuse a --devices or --nodes that contradicts the launcher."""
        if devices in (None, self.local_size or 1) and nodes in (None, self.nodes or self.size):
            return
        raise DetsanError(
            f"this process is already rank {self.rank} of {self.size}, according to {self.source}: "
            "leave out --devices and --nodes, or start detsan once per machine and not as a rank"
        )


def is_first_rank() -> bool:
    return (Cluster.detect() or Cluster()).rank == 0


def usable_cores() -> int:
    """Count the cores that this process may use. A cluster job may get only some of them."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _from_rank() -> Cluster | None:
    """Read the variables of torch.distributed. torchrun sets all of them, and others only some."""
    rank, size = _number("RANK"), _number("WORLD_SIZE")
    local_rank, local_size = (
        _number(name) if name in os.environ else None for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE")
    )
    if rank >= size:
        raise DetsanError(f"RANK is {rank}, but must be below WORLD_SIZE, which is {size}")
    source = "RANK and WORLD_SIZE"
    if size == 1:
        return Cluster(source=source) if local_size else None
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise DetsanError(
            f"RANK and WORLD_SIZE make this process rank {rank} of {size}, but it cannot find the "
            f"others without {' and '.join(missing)}. Give every rank the address of rank 0's "
            "machine and a free port on it, or unset RANK to run alone"
        )
    nodes = max(1, size // local_size) if local_size else None
    address, port = os.environ["MASTER_ADDR"], _number("MASTER_PORT")
    return Cluster(rank, size, local_rank, local_size, nodes, address, port, source)


def _from_slurm() -> Cluster | None:
    """Read the variables of srun's step. The job may have more tasks and nodes than the step."""
    env, step = os.environ, _number("SLURM_STEP_ID", _FIRST_SPECIAL_STEP)
    if step >= _FIRST_SPECIAL_STEP:
        return None
    size = _number("SLURM_STEP_NUM_TASKS", _number("SLURM_NTASKS", 1))
    if size <= 1:
        return None
    nodes = _number("SLURM_STEP_NUM_NODES", _number("SLURM_NNODES", 1))
    # "4(x2),3" means 4 tasks on each of two nodes, and 3 on the third.
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", env.get("SLURM_STEP_TASKS_PER_NODE", ""))
    tasks = [int(count) for count, repeats in groups for _ in range(int(repeats or 1))]
    local_size = dict(enumerate(tasks)).get(_number("SLURM_NODEID", 0), size // nodes)
    # Other jobs, and other steps of this job, may run on the same node and need other ports.
    port = _SLURM_PORTS[(101 * _number("SLURM_JOB_ID", 0) + step) % len(_SLURM_PORTS)]
    return Cluster(
        _number("SLURM_PROCID"),
        size,
        _number("SLURM_LOCALID"),
        local_size,
        nodes,
        env.get("MASTER_ADDR") or (_first_slurm_host() if nodes > 1 else "127.0.0.1"),
        _number("MASTER_PORT", port),
        "SLURM",
    )


def _first_slurm_host() -> str:
    """Return the first host of a list such as gpu[07-09,12],big1."""
    hosts = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_NODELIST")
    if not hosts:
        raise DetsanError("SLURM does not name the nodes: set MASTER_ADDR to rank 0's machine")
    return re.sub(r"\[(\d+)[^]]*]", r"\1", hosts).split(",")[0]


def _number(name: str, default: int | None = None) -> int:
    text = os.environ.get(name, "").strip()
    if not text and default is not None:
        return default
    if not text.isdecimal():
        raise DetsanError(f"the environment variable {name} must be a number from 0, not {text!r}")
    return int(text)
