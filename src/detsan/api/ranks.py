"""Running a command as several ranks, on behalf of a function that was called in one process."""

import json
import signal
import tempfile
from collections.abc import Sequence
from pathlib import Path

from detsan.errors import DetsanError, SanitizerError
from detsan.findings import Report
from detsan.training.options import Options
from detsan.training.system.cluster import start_ranks


def run_as_ranks(
    words: Sequence[object], report: Report, devices: int, nodes: int, config: Options | None = None
) -> None:
    """Run `detsan WORDS` on each rank. Fill `report` with rank 0's, and raise as the ranks did."""
    with tempfile.TemporaryDirectory(prefix="detsan-") as scratch:
        theirs, config_file = Path(scratch, "report.json"), Path(scratch, "options.json")
        command = [words[0], "--report", theirs]
        if config is not None:
            config_file.write_text(json.dumps(config.given()))
            command += ["--config", config_file]
        status = start_ranks([*command, *words[1:]], devices, nodes)
        if theirs.exists():
            first = Report.read(theirs)
            report.findings, report.summary = first.findings, first.summary
    if status == 128 + signal.SIGINT:
        raise KeyboardInterrupt
    if status > 128:
        raise SystemExit(status)
    if status == 1 and report.errors:
        raise SanitizerError(str(report.errors[-1]), report.errors[-1])
    if status:
        raise DetsanError(report.summary.get("failure", "a rank failed; its output is above"))
