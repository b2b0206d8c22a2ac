"""`detsan run`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from detsan.cli.options import ExitZero, Ignore, ReportFile, Select, reporting
from detsan.files import is_stream
from detsan.findings import Report
from detsan.findings.terminal import Terminal
from detsan.sanitizer.runtime.settings import CheckMode, OnError

# Everything from the script's name on belongs to the script.
CONTEXT = {"allow_interspersed_args": False}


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
    exit_zero: ExitZero = False,
) -> None:
    """Run an unmodified script under the sanitizer.

    Every Python process that it starts is watched too.
    """
    from detsan.api import watching
    from detsan.sanitizer.launcher.process import exit_by_signal

    with reporting(report_file, [*(command or []), html]) as report:
        result = watching.run(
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
    _print_summary(report)
    status = report.summary["exit_status"]
    if status < 0:
        exit_by_signal(-status)
    if not status and not report.summary["processes"]:
        status = 2
    raise typer.Exit(status or int(bool(report.errors) and not exit_zero))


def _print_summary(report: Report) -> None:
    from detsan.sanitizer.launcher.merge import coverage_line

    terminal = Terminal(sys.stderr)
    # Findings were printed as they happened, perhaps hours ago and without their counts.
    for finding in report.findings:
        terminal.concise(finding)
    terminal.tally(report.findings)
    terminal.status(coverage_line(report.summary))
