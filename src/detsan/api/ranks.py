"""Running a command as several ranks, on behalf of a function that was called in one process."""

import json
import signal
import tempfile
from collections.abc import Iterable
from pathlib import Path

from detsan.errors import DetsanError, SanitizerError
from detsan.findings import Report
from detsan.training.cluster import start_ranks
from detsan.training.options import Options


def run_as_ranks(words: Iterable[object], options: Options, report: Report, by_file: bool) -> None:
    """Fill `report` with rank 0's, and raise as the ranks did. `by_file` passes on `options`."""
    with tempfile.TemporaryDirectory(prefix="detsan-") as scratch:
        config, theirs = Path(scratch, "options.json"), Path(scratch, "report.json")
        config.write_text(json.dumps(options.given()))
        verb, *rest = words
        command = [verb, "--report", theirs, *(["--config", config] if by_file else []), *rest]
        status = start_ranks(command, options.devices or 1, options.nodes or 1)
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
