"""Starting this machine's ranks, if no launcher did.

Lightning starts ranks by running the user's script again, which does not work in a notebook.
torchrun kills them 30 seconds after a stop signal, even in the middle of a save. It also dies of
SIGUSR1 and leaves them running, and exits with 1 whatever their status was.
"""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from detsan.errors import DetsanError
from detsan.findings import Finding, Report
from detsan.training.system.cluster import usable_cores
from detsan.training.system.signals import on_stop_signals

_PARENT = "DETSAN_RANK_PARENT"
_FAILURE_FILE = "DETSAN_RANK_FAILURE"
_GRACE_S = 10  # how long the other ranks get to exit after one has failed
_IS_WINDOWS = os.name == "nt"


def is_orphaned() -> bool:
    """Return whether the process that started this rank has been killed."""
    if _IS_WINDOWS:  # the parent is a venv's python.exe, and its id stays after it has ended
        return False
    return int(os.environ.get(_PARENT, os.getppid())) != os.getppid()


def tell_parent(failure: Finding) -> None:
    """Pass on what has ended this rank. Only rank 0 writes a report, and it may not know."""
    if file := os.environ.get(_FAILURE_FILE):
        Report([failure]).write(Path(file))


def start_ranks(args: Sequence[object], devices: int, nodes: int, failure_file: Path) -> int:
    """Run `detsan ARGS` as this node's ranks. Return the first failing exit status, or 0."""
    shared = _rendezvous(nodes) | {"WORLD_SIZE": devices * nodes, "LOCAL_WORLD_SIZE": devices}
    shared |= {_PARENT: os.getpid(), _FAILURE_FILE: str(failure_file)}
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
        if not _IS_WINDOWS:  # which refuses to send SIGINT, but gives Ctrl-C to every process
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
