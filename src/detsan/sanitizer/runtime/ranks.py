"""The variables in which launchers tell a process its rank."""

import os
from typing import NamedTuple


class RankVariables(NamedTuple):
    """The names that one launcher uses."""

    rank: str
    size: str
    local_rank: str
    local_size: str  # the number of ranks on this node

    @property
    def are_set(self) -> bool:
        return self.rank in os.environ and self.size in os.environ


def _comm_world(prefix: str) -> RankVariables:
    names = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
    return RankVariables(*(f"{prefix}_COMM_WORLD_{name}" for name in names))


TORCH = RankVariables("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
PMI = RankVariables("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
# Open MPI; MVAPICH 2 and 3; MPICH and Intel MPI. PMI is last, since srun may set it too.
_MPI = (_comm_world("OMPI"), _comm_world("MV2"), _comm_world("MVP"), PMI)


def mpi_variables() -> RankVariables | None:
    """Return the names that `mpirun` has set, or None if it did not start this process."""
    return next((names for names in _MPI if names.are_set), None)


def launched_rank() -> int | None:
    """Return the rank that torchrun or mpirun has given to this process, if any."""
    names = TORCH if TORCH.rank in os.environ else mpi_variables()
    text = os.environ[names.rank] if names else ""
    return int(text) if text.isdecimal() else None
