"""Building the command line and the environment of the watched command."""

import os
import shutil
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from detsan.errors import DetsanError
from detsan.sanitizer.runtime.shared_folder import ENVIRONMENT_VARIABLE, SharedFolder

_SITECUSTOMIZE_FOLDER = Path(__file__).parent.with_name("inject")


def resolve_command(words: Sequence[str]) -> list[str]:
    """Put an interpreter before a script or `-m module`; leave any other command as it is."""
    if not words or list(words) == ["-m"]:
        raise DetsanError("nothing to run: give a script, -m MODULE, or -- and a command")
    first = words[0]
    if first == "-m" or (first.endswith(".py") and os.path.isfile(first)):
        return [_interpreter(), *words]
    if shutil.which(first):
        return list(words)
    if os.path.exists(first):
        raise DetsanError(f"{first} is neither a Python script nor an executable")
    raise DetsanError(f"no such script or command: {first}")


def _interpreter() -> str:
    """Our own Python, or the one on PATH if ours has no torch, as after a pipx install."""
    if find_spec("torch"):
        return sys.executable
    return shutil.which("python") or shutil.which("python3") or sys.executable


def watched_environment(folder: SharedFolder, scratch: str | None) -> dict[str, str]:
    """An environment in which every Python process loads detsan as it starts."""
    paths = filter(None, [str(_SITECUSTOMIZE_FOLDER), os.environ.get("PYTHONPATH")])
    return {
        # Ranks are compared by their flight recorders, which torch 2.9 leaves off for gloo.
        "TORCH_FR_BUFFER_SIZE": os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE", "2000"),
        **os.environ,
        # Temporary files are often passed to native code, which cannot see the overlay.
        **({"TMPDIR": os.path.join(scratch, "tmp")} if scratch else {}),
        "PYTHONPATH": os.pathsep.join(paths),
        ENVIRONMENT_VARIABLE: str(folder.path),
    }
