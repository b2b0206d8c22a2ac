"""torch's own ProcessGroupNCCL and flight recorder, in two processes with simulated devices."""

import textwrap

import pytest
from gpu_kit import run_on_gpu
from scripts import only

pytestmark = pytest.mark.simulated

JOB = """
import os, time
import torch, torch.distributed as dist

def main(rank):
    torch.cuda.set_device(rank)
    store = f"file://{{os.getcwd()}}/store"
    dist.init_process_group("cpu:gloo,cuda:nccl", store, rank=rank, world_size=2)
    side, values = dist.new_group(backend="gloo"), torch.ones(6, device="cuda")
    next(iter(torch.utils.data.DataLoader([0])))
    dist.all_reduce(torch.ones(3))
    dist.all_reduce(values)
{body}
    dist.destroy_process_group()

torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
"""


def run_job(folder, body, **variables):
    source = JOB.format(body=textwrap.indent(textwrap.dedent(body), "    "))
    return run_on_gpu(folder, source, **variables)


@pytest.mark.parametrize("blocking", ["0", "1"])
def test_coalesced_collectives_and_two_backends_are_no_divergence(tmp_path, blocking):
    body = """
        parts = [torch.empty(count, device="cuda") for count in (1, 2)]
        dist.all_gather(parts, parts[rank].clone())
        dist.reduce_scatter(parts[rank].clone(), parts)
        dist.batch_isend_irecv([dist.P2POp(dist.irecv if rank else dist.isend, values, 1 - rank)])
        (fakecuda.stall if rank else time.sleep)(7)
        dist.all_reduce(values)
        torch.cuda.synchronize()
    """
    outcome = run_job(tmp_path, body, TORCH_NCCL_BLOCKING_WAIT=blocking)
    assert (outcome.status, outcome.report.findings) == (0, [])
    assert "ranks" not in str(outcome.report.summary["not_seen"])


def test_a_divergence_under_a_blocking_wait(tmp_path):
    body = """
        fakecuda.stall(40)
        dist.all_reduce(values) if rank else dist.broadcast(values, 0)
        torch.cuda.synchronize()
    """
    outcome = run_job(tmp_path, body, TORCH_NCCL_BLOCKING_WAIT="1")
    finding = only(outcome.report.findings, "rank-divergence", "error")
    assert "rank 0 calls broadcast of 6 values where rank 1 calls all_reduce" in finding.message
    assert ", in broadcast," in finding.notes[0]


def test_a_busy_nccl_group_does_not_hide_a_gloo_group(tmp_path):
    body = """
        for _ in range(300):
            dist.all_reduce(values)
        dist.barrier(side) if rank else dist.all_reduce(torch.ones(2), group=side)
    """
    finding = only(run_job(tmp_path, body).report.findings, "rank-divergence", "error")
    assert "all_reduce of 2 values where rank 1 calls barrier" in finding.message
