"""The commands for the user's own script: `run`, `replay` and `explain`."""

import os
import re
import stat
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from detsan.cli.options import (
    ExitZero,
    Ignore,
    ReportFile,
    Select,
    Strict,
    reporting,
    status_for,
    strictness,
)
from detsan.files import is_stream
from detsan.findings import counted, find_rule
from detsan.findings.rules import GROUPS
from detsan.findings.terminal import Terminal
from detsan.sanitizer.runtime.settings import CheckMode, OnError

# Everything from the script's name on belongs to the script.
RUN_CONTEXT = {"allow_interspersed_args": False}


def run(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="SCRIPT [ARGS] | -- COMMAND", show_default=False)
    ] = None,
    module: Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")] = False,
    on_error: Annotated[
        OnError | None,
        typer.Option(help="At an error: stop (the default), report and continue, or open pdb."),
    ] = None,
    checks: Annotated[
        CheckMode | None,
        typer.Option(
            help="Check values at each operator (eager) or once per step (deferred). "
            "The default is eager on a CPU and deferred on a GPU."
        ),
    ] = None,
    rehearse: Annotated[
        bool,
        typer.Option(
            "--rehearse",
            help="Run two epochs of a few batches each, and discard the files that they write.",
        ),
    ] = False,
    no_sandbox: Annotated[
        bool,
        typer.Option(
            "--no-sandbox",
            help="Rehearse with Python's protection alone. Shell commands and some native "
            "libraries can then change real files.",
        ),
    ] = False,
    bundles: Annotated[
        bool | None,
        typer.Option(
            "--bundles/--no-bundles",
            help="Save the batch and a picture of each error under .detsan/ (the default).",
            show_default=False,
        ),
    ] = None,
    check_annotations: Annotated[
        bool | None,
        typer.Option(
            "--check-annotations/--no-check-annotations",
            help="Check the annotation files that the script opens (the default).",
            show_default=False,
        ),
    ] = None,
    select: Select = None,
    ignore: Ignore = None,
    report_file: ReportFile = None,
    html: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Write a page with the findings, and the first batches as the model got them.",
        ),
    ] = None,
    strict: Strict = None,
    exit_zero: ExitZero = False,
) -> None:
    """Run an unmodified script under the sanitizer.

    Every Python process that it starts is watched too.
    """
    from detsan.api import watching as api
    from detsan.sanitizer.launcher.process import exit_by_signal

    with reporting(report_file, [*(command or []), html]) as report:
        strict_by = strictness(strict)
        result = api.run(
            ["-m"] * module + (command or []),
            select=select,
            ignore=ignore,
            on_error=on_error,
            checks=checks,
            bundles=bundles,
            check_annotations=check_annotations,
            rehearse=rehearse,
            sandbox=not no_sandbox,
            report=None if report_file and is_stream(report_file) else report_file,  # once only
            html=html,
        )
        report.findings, report.summary = result.findings, result.summary
    Terminal(sys.stderr).last_lines(report)
    status = report.summary["exit_status"]
    if status < 0:
        exit_by_signal(-status)
    if not status and not report.summary["processes"]:
        status = 2
    raise typer.Exit(status or (0 if exit_zero else status_for(report, strict_by)))


def replay(
    bundle: Annotated[Path, typer.Argument(help="The folder shown after `saved:` in an error.")],
) -> None:
    """Show a saved error, and reproduce it on the CPU."""
    from detsan.api import watching as api

    result = api.replay(bundle)
    terminal = Terminal(sys.stdout)
    terminal.finding(replace(result.finding, saved=None))
    versions = ", ".join(
        f"{name} {version}" for name, version in result.versions.items() if version
    )
    terminal.status(f"saved with {versions}")
    if result.picture:
        terminal.status(f"the sample is drawn in {result.picture}")
    verb = "reproduced on the CPU" if result.reproduced else "not reproduced"
    terminal.status(f"{verb}: {result.outcome}")
    raise typer.Exit(1)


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

    from detsan.api import watching as api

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
