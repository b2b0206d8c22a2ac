"""Comparing ranks, in the cases that a short job cannot reach."""

import pytest

from detsan.sanitizer import internals
from detsan.sanitizer.checks.ranks.state import Collective, RankState, find_mismatch


def state(rank, collectives, truncated=(), has_left=False):
    groups = {"world": [0, 1], "side": [0, 1]}
    return RankState(rank, 0.0, collectives, list(truncated), groups, (), None, 0, 0, 0, has_left)


def barrier(backend, group, finished=True):
    return Collective(backend, group, 1, "barrier", [], finished)


@pytest.mark.parametrize(
    ("truncated", "is_proof"), [([], True), (["gloo"], True), (["nccl"], False)]
)
def test_a_collective_that_the_recorder_has_forgotten_is_no_proof(truncated, is_proof):
    states = [state(0, [barrier("nccl", "side")]), state(1, [], truncated, has_left=True)]
    assert bool(find_mismatch(states)) == is_proof


def test_ranks_that_wait_in_different_backends_of_one_group():
    states = [state(n, [barrier(name, "world", False)]) for n, name in enumerate(["gloo", "nccl"])]
    assert "each for the other" in find_mismatch(states).message


def test_a_recorder_that_may_hold_freed_events_is_not_read(monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_BLOCKING_WAIT", "1")
    internals.collective_history()
    monkeypatch.setenv("TORCH_NCCL_CUDA_EVENT_CACHE", "0")
    with pytest.raises(internals.Unavailable, match="EVENT_CACHE"):
        internals.collective_history()
