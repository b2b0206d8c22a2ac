"""Explaining a crash log."""

import sys
import zlib
from collections.abc import Iterable
from pathlib import Path

from detsan.crashlogs import Scan, diagnose, read_lines
from detsan.errors import DetsanError
from detsan.findings import Report
from detsan.findings.config import load_config


def explain(
    *logs: str | Path, select: Iterable[str] | None = None, ignore: Iterable[str] | None = None
) -> Report:
    """Find the first real failure in the logs of one run, and list its most likely cause first.

    Args:
        logs: Files, plain or gzipped. "-" is standard input.
    """
    if not logs:
        raise DetsanError("pass at least one log to explain")
    policy = load_config().policy(select, ignore)
    scan = Scan()
    for log in logs:
        try:
            with sys.stdin.buffer if log == "-" else open(log, "rb") as file:
                scan.read(read_lines(file, "stdin" if log == "-" else str(log)))
        except (OSError, EOFError, zlib.error) as error:
            reason = getattr(error, "strerror", None) or error
            raise DetsanError(f"cannot read {log}: {reason}") from error
    return Report(policy.apply(diagnose(scan)), {"logs": len(logs), "lines": scan.lines})
