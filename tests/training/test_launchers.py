"""Finding the rank under each launcher. Their variables are set by hand, on loopback."""

import os
import subprocess
from contextlib import ExitStack
from datetime import timedelta

import pytest
import torch
from scripts import BIN, ENVIRONMENT, free_port, watch

import detsan
from detsan.training.loop import lightning_setup
from detsan.training.loop.lightning_setup import RankEnvironment
from detsan.training.ranks import Cluster

MASTER = "MASTER_ADDR=127.0.0.1 MASTER_PORT=1234"
JOB = "SLURM_JOB_ID=7 SLURM_NTASKS=8 SLURM_NNODES=2 SLURM_PROCID=0 SLURM_LOCALID=0"
SHELL = f"{JOB} SLURM_STEP_ID=4294967290"
STEP = (
    f"{JOB} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=5 SLURM_STEP_NUM_NODES=3 SLURM_PROCID=4 "
    "SLURM_STEP_TASKS_PER_NODE=2(x2),1 SLURM_NODEID=2 SLURM_STEP_NODELIST=gpu[07-08],big[1]"
)
OPEN_MPI = " ".join(
    f"OMPI_COMM_WORLD_{each}" for each in ("RANK=3", "SIZE=4", "LOCAL_RANK=3", "LOCAL_SIZE=4")
)
TWO_NODES = f"{OPEN_MPI} OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2"
HYDRA = "PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=3 MPI_LOCALNRANKS=4"


def as_dict(variables):
    return dict(word.split("=") for word in variables.split())


@pytest.fixture
def launch(monkeypatch):
    def detect(variables):
        monkeypatch.setattr(os, "environ", as_dict(variables))
        return Cluster.detect()

    return detect


@pytest.mark.parametrize(
    "variables",
    [
        JOB,
        SHELL,
        f"{SHELL} SLURM_STEP_NUM_TASKS=1",
        f"{JOB} SLURM_STEP_ID=3 SLURM_STEP_NUM_TASKS=1",
        "RANK=0 WORLD_SIZE=1",
        f"{STEP} PMI_RANK=0 PMI_SIZE=1 MPI_LOCALRANKID=0",
        f"{TWO_NODES} RANK=0 WORLD_SIZE=1",
        f"WORLD_SIZE=16 NODE_RANK=1 {MASTER}",
    ],
)
def test_a_batch_script_a_shell_and_a_single_task_are_not_ranks(launch, variables):
    assert launch(variables) is None


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (STEP, (4, 5, 0, 1, "gpu07")),
        (f"{STEP} {MASTER}", (4, 5, 0, 1, "127.0.0.1")),
        (f"{STEP} RANK=0 WORLD_SIZE=5", (4, 5, 0, 1, "gpu07")),
        (
            f"{STEP} {MASTER} RANK=9 WORLD_SIZE=20 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4",
            (9, 20, 1, 4, "127.0.0.1"),
        ),
        (f"{MASTER} RANK=3 WORLD_SIZE=4", (3, 4, None, None, "127.0.0.1")),
        (OPEN_MPI, (3, 4, 3, 4, "127.0.0.1")),
        (OPEN_MPI.replace("OMPI", "MV2"), (3, 4, 3, 4, "127.0.0.1")),
        (HYDRA, (3, 4, 3, 4, "127.0.0.1")),
        (f"{STEP} {HYDRA}", (3, 4, 3, 4, "127.0.0.1")),
        (f"{STEP} PMI_RANK=4 PMI_SIZE=5", (4, 5, 0, 1, "gpu07")),
        (f"{STEP} {TWO_NODES} {MASTER}", (3, 4, 1, 2, "127.0.0.1")),
        (f"{TWO_NODES} {MASTER} RANK=3 WORLD_SIZE=4", (3, 4, 1, 2, "127.0.0.1")),
        (
            f"{TWO_NODES} {MASTER} RANK=9 WORLD_SIZE=16 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4",
            (9, 16, 1, 4, "127.0.0.1"),
        ),
    ],
)
def test_the_rank_is_read_from_the_innermost_launcher(launch, variables, expected):
    found = launch(variables)
    assert (found.rank, found.size, found.local_rank, found.local_size, found.address) == expected


def test_each_job_and_step_has_its_own_port(launch):
    others = ("", "SLURM_STEP_ID=1", "SLURM_JOB_ID=8")
    assert len({launch(f"{STEP} {other}").port for other in others}) == 3
    assert (
        launch(f"{OPEN_MPI} PMIX_NAMESPACE=1").port != launch(f"{OPEN_MPI} PMIX_NAMESPACE=2").port
    )


@pytest.mark.parametrize("variables", [OPEN_MPI, HYDRA, f"{HYDRA} PMI_RANK=0 RANK=3"])
def test_a_finding_names_the_rank_that_mpirun_gave(monkeypatch, variables):
    for name, value in as_dict(variables).items():
        monkeypatch.setenv(name, value)
    (finding,) = watch(lambda: torch.ones(2).gather(0, torch.tensor([2])))
    assert finding.rank == 3


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("RANK=1 WORLD_SIZE=2", "without MASTER_ADDR and MASTER_PORT"),
        (TWO_NODES, "rank 3 of 4, according to mpirun, .* `mpirun -x MASTER_ADDR="),
        ("PMI_RANK=1 PMI_SIZE=2 MASTER_PORT=1234", "without MASTER_ADDR. "),
        (f"{MASTER} RANK=2 WORLD_SIZE=2", "must be below WORLD_SIZE"),
        (f"{MASTER} RANK=first WORLD_SIZE=2", "RANK must be a number"),
    ],
)
def test_variables_that_cannot_work_are_refused(launch, variables, message):
    with pytest.raises(detsan.DetsanError, match=message):
        launch(variables)


def test_a_rank_cannot_start_more_ranks(launch):
    cluster = launch(f"{MASTER} RANK=1 WORLD_SIZE=2")
    cluster.require(devices=1, nodes=2)
    with pytest.raises(detsan.DetsanError, match="already rank 1 of 2, according to RANK"):
        cluster.require(devices=8, nodes=2)


def test_each_rank_takes_its_own_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert RankEnvironment(Cluster(3, 4, None, None, None), "cuda").local_rank() == 1
    assert RankEnvironment(Cluster(3, 4, 0, 2, 2), "cuda").local_rank() == 0
    with pytest.raises(detsan.DetsanError, match="must see 4 GPUs, but this one sees 2"):
        RankEnvironment(Cluster(0, 4, 0, 4, 1), "cuda")


def test_a_rank_says_what_it_waits_for(monkeypatch, capsys):
    monkeypatch.setattr(lightning_setup, "_QUIET_WAIT_S", 0.05)
    cluster = Cluster(0, 2, port=free_port(), source="SLURM")

    def wait_for_a_second(_):
        timeout = timedelta(seconds=1)
        lightning_setup.dist.TCPStore(cluster.address, cluster.port, 2, True, timeout)

    monkeypatch.setattr(lightning_setup.DDPStrategy, "setup_distributed", wait_for_a_second)
    with pytest.raises(detsan.DetsanError, match="rank 0 of 2 cannot meet the others"):
        lightning_setup.RankStrategy(cluster).setup_distributed()
    assert "according to SLURM, is waiting for the others" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    "variables",
    [
        "SLURM_STEP_ID=0 SLURM_NTASKS=2 SLURM_STEP_NUM_TASKS=2 SLURM_PROCID={0} SLURM_LOCALID={0}",
        "OMPI_COMM_WORLD_RANK={0} OMPI_COMM_WORLD_SIZE=2 MASTER_ADDR=127.0.0.1",
    ],
    ids=["srun -n 2", "mpirun, with no local rank"],
)
def test_two_ranks_train_as_one_job(blocks, tmp_path, variables):
    options = "--model yolov3 --backbone test_resnet --backbone-weights none --epochs 1"
    command = [BIN / "detsan", "train", blocks, *options.split(), "--out", tmp_path]
    shared = ENVIRONMENT | {"MASTER_PORT": str(free_port())}
    with ExitStack() as cleanup:
        ranks = []
        for rank in range(2):
            env = shared | as_dict(variables.format(rank))
            ranks.append(subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True))
            cleanup.callback(ranks[-1].kill)
        first, second = (rank.communicate(timeout=240)[1] for rank in ranks)
    assert [rank.returncode for rank in ranks] == [0, 0], first + second
    assert "2 ranks" in first
    assert "best:" in first
    assert "best:" not in second
    assert "FutureWarning" not in first
