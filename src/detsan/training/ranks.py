"""The ranks of a job: this process's place, starting this machine's, and the stop signals.

Lightning starts ranks by running the user's script again, which does not work in a notebook.
torchrun kills them 30 seconds after a stop signal, even in the middle of a save. It also dies of
SIGUSR1 and leaves them running, and exits with 1 whatever their status was.
"""

import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from detsan.errors import DetsanError
from detsan.findings import Finding, Report
from detsan.sanitizer.runtime.ranks import PMI, TORCH, RankVariables, mpi_variables

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # SLURM gives these ids to salloc's shell and to batch scripts
_PORTS = range(15000, 25000)
_LOOPBACK = "127.0.0.1"
_MPI_ADVICE = (
    ", as in `mpirun -x MASTER_ADDR=node1 -x MASTER_PORT=29500`. "
    "MPICH and Intel MPI take `-genv MASTER_ADDR node1`"
)

_PARENT = "DETSAN_RANK_PARENT"
_FAILURE_FILE = "DETSAN_RANK_FAILURE"
_GRACE_S = 10  # how long the other ranks get to exit after one has failed
_IS_WINDOWS = os.name == "nt"

_STOP_SIGNALS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, n)]


@dataclass(frozen=True)
class Cluster:
    rank: int = 0
    size: int = 1
    # These three are None if the launcher does not say.
    local_rank: int | None = 0
    local_size: int | None = 1  # the number of ranks on this node
    nodes: int | None = 1
    address: str = _LOOPBACK  # where rank 0 waits for the others
    port: int = 0
    source: str = ""  # what says that this process is a rank, for messages

    @classmethod
    def detect(cls) -> "Cluster | None":
        """Read the rank from the environment. None if this process is not a launcher's rank."""
        if not TORCH.are_set:
            return _from_mpi_or_slurm()
        if TORCH.local_size in os.environ or not (outer := _outer_job_of(_number(TORCH.size))):
            return _from_rank()
        return outer  # job scripts often copy its variables to these two, and its own say more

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


def _outer_job_of(size: int) -> Cluster | None:
    """Return the job of mpirun or srun, if it has this many ranks."""
    names = mpi_variables()
    job = None if names and _number(names.size) != size else _from_mpi_or_slurm()
    return job if job and job.size == size else None


def _from_rank() -> Cluster | None:
    """Read the variables of torch.distributed. torchrun sets all of them, and others only some."""
    cluster = _read(TORCH, "RANK and WORLD_SIZE")
    if cluster.size == 1:
        return Cluster(source=cluster.source) if cluster.local_size else None
    return _at_master_address(cluster, ", or unset RANK to run alone")


def _from_mpi_or_slurm() -> Cluster | None:
    """Inside a SLURM job, mpirun starts its daemons with srun, whose variables then count those."""
    names = mpi_variables()
    if names is None:
        return _from_slurm()
    if names is PMI and names.local_rank not in os.environ and (step := _from_slurm()):
        return step  # srun itself has set these two, and its own variables say more
    cluster = _read(names, "mpirun")
    if cluster.size == 1:
        return None
    if cluster.local_size != cluster.size:
        return _at_master_address(cluster, _MPI_ADVICE)
    # Other jobs on this machine need other ports. Only Open MPI names its job.
    job = os.environ.get("PMIX_NAMESPACE") or ascii([os.getcwd(), sys.argv])
    port = _number("MASTER_PORT", _PORTS[zlib.crc32(job.encode()) % len(_PORTS)])
    return replace(cluster, address=os.environ.get("MASTER_ADDR") or _LOOPBACK, port=port)


def _read(names: RankVariables, source: str) -> Cluster:
    rank, size = _number(names.rank), _number(names.size)
    if rank >= size:
        raise DetsanError(
            f"{names.rank} is {rank}, but must be below {names.size}, which is {size}"
        )
    local_rank, local_size = (
        _number(name) if name in os.environ else None
        for name in (names.local_rank, names.local_size)
    )
    nodes = max(1, size // local_size) if local_size else None
    return Cluster(rank, size, local_rank, local_size, nodes, source=source)


def _at_master_address(cluster: Cluster, advice: str) -> Cluster:
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise DetsanError(
            f"this process is rank {cluster.rank} of {cluster.size}, according to "
            f"{cluster.source}, but it cannot find the others without {' and '.join(missing)}. "
            f"Give every rank the address of rank 0's machine and a free port on it{advice}"
        )
    return replace(cluster, address=os.environ["MASTER_ADDR"], port=_number("MASTER_PORT"))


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
    port = _PORTS[(101 * _number("SLURM_JOB_ID", 0) + step) % len(_PORTS)]
    return Cluster(
        _number("SLURM_PROCID"),
        size,
        _number("SLURM_LOCALID"),
        local_size,
        nodes,
        env.get("MASTER_ADDR") or (_first_slurm_host() if nodes > 1 else _LOOPBACK),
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


@contextmanager
def on_stop_signals(handle: Callable[[int], None]) -> Iterator[None]:
    """Call `handle` with the number of each stop signal. This works only in the main thread."""
    numbers = _STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
    earlier = {number: signal.signal(number, lambda n, _: handle(n)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


@contextmanager
def exit_on_stop_signals() -> Iterator[None]:
    """Exit with 128 + the signal number. Ctrl-C is raised as KeyboardInterrupt.

    Inside the block Ctrl-C is a SystemExit, since Lightning turns KeyboardInterrupt into status 1.
    """
    try:
        with on_stop_signals(lambda number: sys.exit(128 + number)):
            yield
    except SystemExit as error:
        if error.code == 128 + signal.SIGINT:
            raise KeyboardInterrupt from None
        raise


def ignore_stop_signals(_worker: int) -> None:
    """Keep a DataLoader worker alive on a stop signal, so that the step can finish and be saved."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
