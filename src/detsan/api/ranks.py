"""Running a command as several ranks, for an API function that was called in one process."""

import json
import signal
import tempfile
from collections.abc import Sequence
from pathlib import Path

from detsan.errors import DetsanError, SanitizerError
from detsan.findings import Report
from detsan.training.options import Options
from detsan.training.system.local_ranks import start_ranks


def run_as_ranks(
    args: Sequence[object], report: Report, devices: int, nodes: int, config: Options | None = None
) -> None:
    """Run `detsan ARGS` on each rank. Copy rank 0's report to `report`, and raise if one failed."""
    with tempfile.TemporaryDirectory(prefix="detsan-") as scratch:
        report_file, config_file = Path(scratch, "report.json"), Path(scratch, "options.json")
        command = [args[0], "--report", report_file]
        if config is not None:
            config_file.write_text(json.dumps(config.given()))
            command += ["--config", config_file]
        failure_file = Path(scratch, "failure.json")
        status = start_ranks([*command, *args[1:]], devices, nodes, failure_file)
        if report_file.exists():
            first = Report.read(report_file)
            report.findings, report.summary = first.findings, first.summary
        if failure_file.exists():
            report.add_once(Report.read(failure_file).findings[0])
    if status == 128 + signal.SIGINT:
        raise KeyboardInterrupt
    if status > 128:
        raise SystemExit(status)
    if status == 1 and report.errors:
        raise SanitizerError(str(report.errors[-1]), report.errors[-1])
    if status:
        raise DetsanError(report.summary.get("failure", "a rank failed; its output is above"))
