"""Finding this process's rank in a job, and starting the ranks if no launcher did.

Lightning starts ranks by running the user's script again, which does not work in a notebook.
"""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass

from detsan.errors import DetsanError
from detsan.training.system.signals import on_stop_signals

_PARENT = "DETSAN_PARENT"
_GRACE_S = 10  # how long the other ranks get to exit after one has failed


@dataclass(frozen=True)
class Cluster:
    rank: int = 0
    size: int = 1
    nodes: int = 1
    by_slurm: bool = False

    @classmethod
    def detect(cls) -> "Cluster | None":
        """Read the rank from the environment. None if not under torchrun, srun or `start_ranks`."""
        env = os.environ
        if {"RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"} <= env.keys():
            size = int(env["WORLD_SIZE"])
            return cls(int(env["RANK"]), size, size // int(env["LOCAL_WORLD_SIZE"]))
        # A batch script has SLURM_NTASKS too, but only srun's tasks have a step.
        if "SLURM_STEP_ID" in env and int(env.get("SLURM_NTASKS", 1)) > 1:
            size, nodes = int(env["SLURM_NTASKS"]), int(env.get("SLURM_NNODES", 1))
            return cls(int(env["SLURM_PROCID"]), size, nodes, by_slurm=True)
        return None

    def require(self, devices: int | None, nodes: int | None) -> None:
        if devices not in (None, self.size // self.nodes) or nodes not in (None, self.nodes):
            raise DetsanError(
                f"the launcher started {self.size} ranks on {self.nodes} nodes: "
                "leave out --devices and --nodes, or make them match"
            )


def is_first_rank() -> bool:
    return (Cluster.detect() or Cluster()).rank == 0


def is_orphaned() -> bool:
    """Return whether the process that started this rank has been killed."""
    return int(os.environ.get(_PARENT, os.getppid())) != os.getppid()


def usable_cores() -> int:
    """Count the cores that this process may use. A cluster job may get only some of them."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def start_ranks(args: Sequence[object], devices: int, nodes: int) -> int:
    """Run `detsan ARGS` as this node's ranks. Return the first failing exit status, or 0."""
    shared = _rendezvous(nodes) | {"WORLD_SIZE": devices * nodes, "LOCAL_WORLD_SIZE": devices}
    shared |= {_PARENT: os.getpid()}
    threads = {"OMP_NUM_THREADS": max(1, usable_cores() // devices)}
    ranks = []
    for local in range(devices):
        per_rank = {"LOCAL_RANK": local, "RANK": int(shared["GROUP_RANK"]) * devices + local}
        env = {
            key: str(value)
            for key, value in {**threads, **os.environ, **shared, **per_rank}.items()
        }
        ranks.append(subprocess.Popen([sys.executable, "-m", "detsan", *map(str, args)], env=env))

    def relay(number: int) -> None:
        for rank in ranks:
            rank.send_signal(number)

    try:
        with on_stop_signals(relay):
            return _wait(ranks)
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()


def _rendezvous(nodes: int) -> dict[str, str | int]:
    if nodes == 1:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            return {
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": probe.getsockname()[1],
                "GROUP_RANK": 0,
            }
    if missing := [n for n in ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK") if n not in os.environ]:
        raise DetsanError(f"--nodes needs {', '.join(missing)} set on each node; or use torchrun")
    return {"GROUP_RANK": os.environ["NODE_RANK"]}


def _wait(ranks: "list[subprocess.Popen[bytes]]") -> int:
    status, deadline = 0, float("inf")
    while True:
        statuses = [rank.poll() for rank in ranks]
        if not status and (status := next(filter(None, statuses), 0)):
            deadline = time.monotonic() + _GRACE_S
        if None not in statuses or time.monotonic() > deadline:
            return 128 - status if status < 0 else status
        time.sleep(0.1)
