"""`detsan explain`."""

import os
import re
import stat
import sys
from typing import Annotated

import typer

from detsan.cli.options import ExitZero, Ignore, ReportFile, Select, reporting
from detsan.findings import counted, find_rule
from detsan.findings.rules import GROUPS
from detsan.findings.terminal import Terminal


def explain(
    subjects: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[LOG... | RULE]",
            help="Log files (- for standard input), or a rule name. Omit it to list the rules.",
            show_default=False,
        ),
    ] = None,
    select: Select = None,
    ignore: Ignore = None,
    report_file: ReportFile = None,
    exit_zero: ExitZero = False,
) -> None:
    """Find the cause in a crash log, or describe a rule."""
    subjects = subjects or (["-"] if _has_input() else [])
    if not subjects:
        _list_rules()
        return
    if len(subjects) == 1 and _is_rule(subjects[0]):
        Terminal(sys.stdout).rule(find_rule(subjects[0]))
        return

    from detsan.api import explain as api

    with reporting(report_file, subjects) as report:
        result = api.explain(*subjects, select=select, ignore=ignore)
        report.findings, report.summary = result.findings, result.summary
    # The source files in the log may have changed since, or be on another machine.
    terminal = Terminal(sys.stdout, quotes_source=False)
    for finding in report.findings:
        terminal.finding(finding)
    outcome = "the most likely cause is first" if report.errors else "found no crash"
    Terminal(sys.stderr).status(f"read {counted(report.summary['lines'], 'line')}; {outcome}")
    raise typer.Exit(int(bool(report.errors) and not exit_zero))


def _is_rule(subject: str) -> bool:
    return bool(re.fullmatch(r"[a-z]+(-[a-z]+)*", subject)) and not os.path.isfile(subject)


def _has_input() -> bool:
    """Whether standard input is a pipe or a file that is not empty."""
    if sys.stdin is None:
        return False
    mode = os.fstat(sys.stdin.fileno()).st_mode
    is_redirected = stat.S_ISFIFO(mode) or stat.S_ISREG(mode)
    return is_redirected and bool(sys.stdin.buffer.peek(1))  # type: ignore[union-attr]


def _list_rules() -> None:
    for group, rules in GROUPS.items():
        print(group)
        for rule in rules:
            print(f"  {rule.name:<26}{rule.summary}")
