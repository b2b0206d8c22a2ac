"""Ranks, loader workers, memory, and what launchers say when one of them fails."""

from detsan.logs.signatures.signature import Cause, Role, Signature

_ELSEWHERE = Cause(
    "uncaught-exception",
    "unknown failure: another process failed first, and its error is not in this log",
    help="Give detsan explain the logs of every rank and node.",
)

SIGNATURES = [
    Signature(
        [
            "Unexpected bus error encountered in worker",
            "is killed by signal: Bus error",
            "unable to write to file </torch_",
            "unable to allocate shared memory",
        ],
        Cause("loader-resources", "the loader's workers ran out of shared memory"),
        is_native=True,
    ),
    Signature(
        ["received 0 items of ancdata", "Too many open files", "unable to open shared memory"],
        Cause("loader-resources", "the loader's workers ran out of file descriptors"),
    ),
    Signature(
        ["CUDA out of memory. Tried", "CUDA error: out of memory", "failed: out of memory"],
        Cause(
            "image-crowded",
            "one image has too many objects to match with anchors",
            given=("box_iou|pairwise_iou|bbox_overlaps",),
            in_files=True,
        ),
        Cause("out-of-memory", "the GPU ran out of memory"),
    ),
    Signature(
        [
            "DefaultCPUAllocator: ...allocate",
            "is killed by signal: Killed",
            "Detected {} oom-kill event",
            "Detected {} oom_kill event",
            "MemoryError",
        ],
        Cause("out-of-memory", "the machine ran out of memory"),
    ),
    Signature(
        [
            "broadcasted by subset of ranks",
            "loss log variables are different across GPUs",
            "by returning None in distributed training is not supported",
            "parameters that were not used in producing",
            "Expected to have finished reduction in the prior iteration",
            "Detected mismatch between collectives on ranks",
        ],
        Cause("rank-divergence", "one rank skipped a step or a loss term that the others did not"),
    ),
    Signature(
        ["caught collective operation timeout", "Timed out waiting {}ms for"],
        Cause("rank-divergence", "ranks waited for one that had gone another way, or was slow"),
        _ELSEWHERE,
        role=Role.ECHO,
        is_native=True,
    ),
    Signature(
        ["Signal 9 (SIGKILL) received"],
        Cause("out-of-memory", "the system killed a process, as it does when memory runs out"),
        role=Role.ECHO,
    ),
    Signature(
        ["CANCELLED AT ... DUE TO TIME LIMIT"],
        Cause("uncaught-exception", "SLURM's time limit ended the job", help="Resume the run."),
        role=Role.ECHO,
    ),
    Signature(
        [
            "Connection closed by peer",
            "gloo...Connection reset by peer",
            "ncclRemoteError",
            "NCCL communicator was aborted",
            "Horovod has been shut down",
            "DataLoader worker (pid...exited unexpectedly",
        ],
        _ELSEWHERE,
        role=Role.ECHO,
    ),
    Signature(
        ["ChildFailedError", "ProcessExitedException", "ProcessRaisedException"],
        _ELSEWHERE,
        role=Role.ECHO,
    ),
    Signature(
        [
            "Error: Caught ... in DataLoader worker process",
            "Error: Caught ... in replica",
            "Exception: Caught ... in DataLoader worker process",
        ],
        _ELSEWHERE,
        role=Role.ECHO,
    ),
    Signature(["KeyboardInterrupt", "SignalException: Process"], role=Role.NOISE),
]
