"""Telling the user why a command has raised, and choosing its exit status."""

import sys
import traceback

from detsan.crashlogs.exceptions import finding_for_machine, is_secondary, kinds_of
from detsan.errors import DetsanError, SanitizerError, was_reported
from detsan.findings.terminal import Terminal
from detsan.training.system.local_ranks import tell_parent


def report_failure(error: Exception) -> int:
    """Print the cause, and return the exit status: 2 for misuse or our own bug, else 1."""
    terminal = Terminal(sys.stderr)
    if isinstance(error, SanitizerError):  # a rank has printed its finding
        return 1
    if finding := finding_for_machine(error):
        tell_parent(finding)
        if not was_reported(error):
            terminal.finding(finding)
        terminal.status(f"stopped by {finding.rule}")
        return 1
    if isinstance(error, DetsanError):
        terminal.failure(str(error))
        return 2
    if is_secondary(kinds_of(error), str(error)):
        reason = str(error).strip().partition("\n")[0]
        terminal.failure(f"another process of this job has ended; see its output. {reason}")
        return 1
    traceback.print_exception(error)
    terminal.failure("this is a bug in detsan; please report the traceback above")
    return 2
