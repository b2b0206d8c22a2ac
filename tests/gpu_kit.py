"""What the `gpu` tests share. They run on a real or a simulated device: see fakecuda/README.md."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

from scripts import ENVIRONMENT, Outcome, write_script

import detsan

# `make gpu` may run where detsan is not installed, and its dependencies are only on PYTHONPATH.
_PATHS = [Path(__file__).parent, Path(detsan.__file__).parents[1], os.environ.get("PYTHONPATH")]
_ENVIRONMENT = ENVIRONMENT | {
    "PYTHONPATH": os.pathsep.join(str(path) for path in _PATHS if path),
    "NCCL_SOCKET_IFNAME": "lo",
}


def moved(value, device="cuda"):
    """A tensor, or any nesting of them, on the device."""
    if isinstance(value, dict):
        return {key: moved(item, device) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [moved(item, device) for item in value]
    return value.to(device)


def on_gpu(batches, device="cuda"):
    """One pass over a loader, on the device."""
    return (moved(batch, device) for batch in batches)


def run_on_gpu(folder, source, *options, **variables):
    """Run a script under `detsan run`, with `import fakecuda` put before its first line."""
    write_script(folder, "import fakecuda\n" + textwrap.dedent(source))
    command = ["-m", "detsan", "run", "--report", "report.json", *options, "train.py"]
    done = subprocess.run(
        [sys.executable, *command],
        cwd=folder,
        env=_ENVIRONMENT | variables,
        capture_output=True,
        text=True,
        timeout=240,
    )
    report = detsan.Report.read(folder / "report.json")
    return Outcome(done.returncode, done.stdout, done.stderr, report)
