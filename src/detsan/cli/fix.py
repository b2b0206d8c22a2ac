"""`detsan fix`."""

import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from detsan.cli.options import DatasetFormat, MaskReading
from detsan.findings import counted
from detsan.findings.terminal import Terminal
from detsan.formats import WritableFormat

if TYPE_CHECKING:
    from detsan.datasets.fix import Repair


def fix(
    dataset: Annotated[
        Path,
        typer.Argument(metavar="DATASET", help="A folder, an annotation file or a data.yaml."),
    ],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A new or empty folder for the copy.")
    ] = None,
    to: Annotated[
        WritableFormat | None,
        typer.Option(help="The copy's format. Default: that of the dataset."),
    ] = None,
    diff: Annotated[
        bool, typer.Option("--diff", help="Show every change, and make no copy.")
    ] = False,
    unsafe_fixes: Annotated[
        bool,
        typer.Option(
            "--unsafe-fixes",
            help="Also apply fixes that guess: box formats, units, class names, sizes.",
        ),
    ] = False,
    format: DatasetFormat = None,
    masks: MaskReading = None,
    select: Annotated[
        list[str] | None,
        typer.Option(metavar="RULES", help="Fix only these rules: names, or prefixes such as box."),
    ] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="RULES", help="Neither fix nor report these rules.")
    ] = None,
) -> None:
    """Write a repaired copy of a dataset. The dataset itself is never changed."""
    from detsan.api import fix as api
    from detsan.datasets.fix import rendering

    # On SIGTERM from a scheduler or container, remove the partial copy, as on Ctrl-C.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        repair = api.fix(
            dataset,
            out=out,
            to=to,
            diff=diff,
            unsafe_fixes=unsafe_fixes,
            format=format,
            masks=masks,
            select=select,
            ignore=ignore,
        )
    finally:
        signal.signal(signal.SIGTERM, previous)
    terminal = Terminal(sys.stdout)
    for line in (rendering.as_diff if diff else rendering.listed)(repair.changes):
        terminal.line(line)
    if repair.findings:
        terminal.line("Would not be fixed:" if diff else "Not fixed:")
    for finding in repair.findings:
        terminal.concise(finding)
    _print_summary(repair, None if diff else out)
    raise typer.Exit(int(bool(repair.errors)))


def _print_summary(repair: "Repair", out: Path | None) -> None:
    from detsan.datasets.fix import CHANGE_LIST

    terminal, summary = Terminal(sys.stderr), repair.summary
    changes = counted(len(repair.changes), "change")
    kept = " and ".join(
        _describe_kept(summary[f"{noun}s_after"], summary[f"{noun}s_before"], noun)
        for noun in ("image", "object")
    )
    if out:
        terminal.status(f"made {changes}; {out} holds {kept}; {CHANGE_LIST} lists the changes")
    else:
        terminal.status(f"would make {changes}, which leaves {kept}; nothing was written")
    if repair.guessable:
        rules = ", ".join(repair.guessable)
        terminal.status(f"there are unsafe fixes for {rules}: see them with --unsafe-fixes --diff")
    if repair.findings:
        terminal.tally(repair.findings)
    else:
        terminal.status("no finding is left" if out else "no finding would be left")


def _describe_kept(after: int, before: int, noun: str) -> str:
    return f"{after:,} of {counted(before, noun)}" if after < before else counted(after, noun)
