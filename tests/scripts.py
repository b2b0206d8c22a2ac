"""Running code under the sanitizer, in this process or as a command, and reading what it found."""

import linecache
import os
import socket
import subprocess
import sys
import textwrap
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import detsan

BIN = Path(sys.executable).parent
_TESTS = Path(__file__).parent
PLAIN_ENVIRONMENT = {
    **os.environ,
    "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
    "PYTHONPATH": str(_TESTS),
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}
ENVIRONMENT = PLAIN_ENVIRONMENT | {"PYTHONPATH": f"{_TESTS}{os.pathsep}{_TESTS / 'quick_start'}"}


def watch(action, raises=(), **options):
    """The findings of a block. It may end only by our stop, or by one of `raises`."""
    options.setdefault("bundles", False)
    options.setdefault("check_annotations", False)  # each trace would start a process
    with suppress(detsan.SanitizerError, *raises), detsan.sanitize(**options) as report:
        action()
    _assert_no_check_failed(report)
    return report.findings


def _assert_no_check_failed(report):
    tracebacks = [f.evidence.get("traceback") for f in report.findings if f.rule == "check-failed"]
    assert not any(tracebacks), tracebacks[0]


def only(findings, rule, severity=None):
    assert [finding.rule for finding in findings] == [rule]
    assert severity in (None, findings[0].severity)
    return findings[0]


def indices(finding):
    return sorted(sample.index for sample in finding.samples)


def is_blamed(finding, folder="."):
    """Whether the finding's line is one that the test has marked."""
    place = finding.location
    return linecache.getline(os.path.join(folder, place.file), place.line).endswith("# blame\n")


@dataclass
class Outcome:
    status: int
    out: str
    err: str
    report: detsan.Report


def write_script(folder, source):
    (folder / "train.py").write_text(textwrap.dedent(source))


def run_script(folder, source, *options, command=("train.py",), **popen):
    write_script(folder, source)
    return run_command(folder, *options, *command, **popen)


def run_command(folder, *words, **popen):
    done = subprocess.run(
        [BIN / "detsan", "run", "--report", "report.json", *words],
        **{"cwd": folder, "env": ENVIRONMENT, "capture_output": True, "text": True, "timeout": 240}
        | popen,
    )
    report = detsan.Report.read(folder / "report.json")
    _assert_no_check_failed(report)
    return Outcome(done.returncode, done.stdout, done.stderr, report)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(ranks=2):
    address = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    return ["--", "torchrun", "--nproc-per-node", str(ranks), *address, "train.py"]
