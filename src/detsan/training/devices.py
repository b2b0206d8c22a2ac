"""What the machine offers."""

import os

import torch

_MOST_WORKERS = 8


def choose_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def loader_workers(device: torch.device) -> int:
    if device.type == "cpu":
        return 0  # the model already uses every core, and workers would only take them from it
    # A cluster job is given a few of its machine's cores.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(_MOST_WORKERS, (cores or 1) - 1)
