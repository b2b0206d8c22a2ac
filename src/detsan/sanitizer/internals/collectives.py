"""Process groups and the flight recorder."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from detsan.runtime.patches import Patches
from detsan.sanitizer.internals.common import Unavailable


def world_size() -> int:
    distributed = torch.distributed
    return (
        distributed.get_world_size()
        if distributed.is_available() and distributed.is_initialized()
        else 1
    )


def collective_history(with_entries: bool) -> dict[str, Any]:
    """The merged dumps of the flight recorders. Without entries: only counters, which is fast."""
    c10d = getattr(torch._C, "_distributed_c10d", None)
    dumps = [getattr(c10d, name, None) for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json")]
    if not any(dumps):
        raise Unavailable(f"torch {torch.__version__} has no flight recorder")
    history: dict[str, Any] = {"entries": [], "counters": []}
    for dump in filter(None, dumps):
        with suppress(RuntimeError):
            document = json.loads(dump(includeCollectives=with_entries, onlyActive=False))
            history["entries"] += document.get("entries", [])
            history["counters"].append(document.get("pg_status"))
    return history


def has_unfinished(counters: list[Any]) -> bool:
    groups = (group for recorder in counters for group in (recorder or {}).values())
    return any(
        int(group["last_enqueued_collective"]) > int(group["last_completed_collective"])
        for group in groups
    )


def job_name() -> str:
    """A name shared by all ranks of a job. It differs between jobs, and after each restart."""
    names = ("MASTER_PORT", "TORCHELASTIC_RESTART_COUNT", "SLURM_STEP_ID")
    return "-".join(["job", *(os.environ.get(name, "") for name in names)])


def group_members() -> dict[str, list[int]]:
    """The ranks of each process group that this rank is in, by the group's name."""
    world = torch.distributed.distributed_c10d._world
    ranks = dict(world.pg_group_ranks)
    return {
        name: list(ranks[group]) for group, name in list(world.pg_names.items()) if group in ranks
    }


@contextmanager
def as_if_alone() -> Iterator[None]:
    """Make `is_initialized()` return False, so that code that checks it skips its collectives."""
    with Patches() as patches:
        if torch.distributed.is_available():
            patches.set(torch.distributed, "is_initialized", lambda: False)
        yield
