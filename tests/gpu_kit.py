"""What the `gpu` tests share. They run on a real or a simulated device: see fakecuda/README.md."""

import os
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

from scripts import ENVIRONMENT, Outcome, write_script

import detsan

# `make gpu` may run where detsan is not installed, and its dependencies are only on PYTHONPATH.
_PATHS = [Path(__file__).parent, Path(detsan.__file__).parents[1], os.environ.get("PYTHONPATH")]
_ENVIRONMENT = ENVIRONMENT | {
    "PYTHONPATH": os.pathsep.join(str(path) for path in _PATHS if path),
    "NCCL_SOCKET_IFNAME": "lo",
}
_TIMEOUT_S = 150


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


def run_python(folder, source, *words, **variables):
    """Run `python WORDS train.py`, with `import fakecuda` put before the script's first line."""
    write_script(folder, "import fakecuda\n" + textwrap.dedent(source))
    command, environment = [sys.executable, *words, "train.py"], _ENVIRONMENT | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        command, cwd=folder, env=environment, start_new_session=True, **pipes
    ) as process:
        try:
            out, err = process.communicate(timeout=_TIMEOUT_S)
        finally:
            with suppress(ProcessLookupError):  # a rank that hangs must not outlive its test
                os.killpg(process.pid, signal.SIGKILL)
    return subprocess.CompletedProcess(command, process.returncode, out, err)


def run_on_gpu(folder, source, *options, **variables):
    """Run a script under `detsan run`, with these environment variables added."""
    words = ["-m", "detsan", "run", "--report", "report.json", *options]
    done = run_python(folder, source, *words, **variables)
    report = detsan.Report.read(folder / "report.json")
    return Outcome(done.returncode, done.stdout, done.stderr, report)
