"""The commands for datasets: `check` and `fix`."""

import signal
import sys
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from detsan.cli.options import (
    Channels,
    DatasetFormat,
    ExitZero,
    Ignore,
    MaskReading,
    ReportFile,
    ReviewFile,
    Select,
    Strict,
    reporting,
    status_for,
    strictness,
)
from detsan.errors import DetsanError
from detsan.findings import Report, counted
from detsan.findings.terminal import Terminal, without_markers
from detsan.formats import WritableFormat

if TYPE_CHECKING:
    from detsan.datasets.fix import Repair


_Output = Literal["full", "concise", "json", "github"]
_FOR_A_DATASET = "For a torch Dataset:"
_MAX_CLASSES_LISTED = 30


def check(
    dataset: Annotated[
        str,
        typer.Argument(
            metavar="DATASET",
            help="A folder, an annotation file or a data.yaml; MODULE:FACTORY for a torch Dataset.",
        ),
    ],
    format: DatasetFormat = None,
    masks: MaskReading = None,
    channels: Channels = None,
    quick: Annotated[bool, typer.Option("--quick", help="Read only the images' headers.")] = False,
    no_images: Annotated[
        bool, typer.Option("--no-images", help="Read only the annotations.")
    ] = False,
    predictions: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            help="Score COCO results or a folder of YOLO predictions, and say why AP is low. "
            "Give it twice, the earlier file first, to compare.",
        ),
    ] = None,
    review: ReviewFile = None,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="MODULE:FACTORY", help=f"{_FOR_A_DATASET} the model that it must match."
        ),
    ] = None,
    num_classes: Annotated[
        int | None, typer.Option(metavar="N", help=f"{_FOR_A_DATASET} labels must be below this.")
    ] = None,
    box_format: Annotated[
        Literal["xyxy", "xywh", "cxcywh"] | None,
        typer.Option(help=f"{_FOR_A_DATASET} the box format, if its samples do not give it."),
    ] = None,
    draws: Annotated[
        int, typer.Option(metavar="N", help=f"{_FOR_A_DATASET} how many times to load each sample.")
    ] = 3,
    html: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write an HTML page of the findings and sample images."),
    ] = None,
    output_format: Annotated[_Output, typer.Option(help="How to print the findings.")] = "full",
    statistics: Annotated[
        bool, typer.Option("--statistics", help="Print only the count per rule.")
    ] = False,
    suppressions: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Skip the findings listed in this file."),
    ] = None,
    write_suppressions: Annotated[
        bool,
        typer.Option("--write-suppressions", help="Update that file to cover all findings."),
    ] = False,
    select: Select = None,
    ignore: Ignore = None,
    report_file: ReportFile = None,
    strict: Strict = None,
    exit_zero: ExitZero = False,
) -> None:
    """Find the problems in a dataset before you train on it."""
    from detsan.api import datasets as api

    # A user's Dataset may print, as CocoDetection does, and stdout is only for findings.
    with (
        reporting(
            report_file, [dataset, *(predictions or ()), suppressions, html, review]
        ) as report,
        redirect_stdout(sys.stderr),
    ):
        strict_by = strictness(strict)
        if quick and no_images:
            raise DetsanError("give --quick or --no-images, not both")
        result = api.check(
            dataset,
            format=format,
            masks=masks,
            channels=channels,
            images="none" if no_images else "headers" if quick else "decode",
            model=model,
            num_classes=num_classes,
            box_format=box_format,
            draws=draws,
            select=select,
            ignore=ignore,
            suppressions=suppressions,
            write_suppressions=write_suppressions,
            html=html,
            predictions=predictions,
            review=review,
        )
        report.findings, report.summary = result.findings, result.summary
    if statistics:
        _print_statistics(report)
    else:
        _print_findings(report, output_format)
    terminal = Terminal(sys.stderr)
    for unused in report.summary.get("unused_suppressions", ()):
        terminal.status(f"this suppression is not needed: {unused['rule']} in {unused['file']}")
    if classes := report.summary.get("objects_per_class"):
        terminal.status(_class_line(classes))
    terminal.tally(report.findings)
    terminal.status(api.coverage_line(report))
    if scores := report.summary.get("predictions"):
        _print_scores(scores, report.summary["analysis"], review, terminal)
    if html:
        terminal.status(f"wrote the page to {html}")
    if write_suppressions:
        written = counted(report.summary["suppressions_written"], "suppression")
        terminal.status(f"{suppressions} now holds {written}")
    raise typer.Exit(0 if exit_zero or write_suppressions else status_for(report, strict_by))


def _print_findings(report: Report, output_format: _Output) -> None:
    terminal = Terminal(sys.stdout)
    if output_format == "json":
        sys.stdout.buffer.write(without_markers(report.to_json()).encode(errors="backslashreplace"))
        sys.stdout.flush()
        return
    for finding in report.findings:
        if output_format == "github":
            terminal.annotation(finding)
        elif output_format == "concise":
            terminal.concise(finding)
        else:
            terminal.finding(finding)


def _class_line(counts: dict[str, int]) -> str:
    listed = [f"{name} ({n:,})" for name, n in Counter(counts).most_common(_MAX_CLASSES_LISTED)]
    more = len(counts) - len(listed)
    rest = f", and {more:,} more, which --report lists" if more else ""
    return f"{counted(len(counts), 'class')}: {', '.join(listed)}{rest}"


def _print_scores(
    scores: dict[str, Any], analysis: dict[str, Any], review: Path | None, terminal: Terminal
) -> None:
    from detsan.datasets.results.terminal import show_analysis

    for note in scores["notes"]:
        terminal.status(note)
    figures = ", ".join(
        f"{kind} AP {scores[f'{kind}_ap']:.3f} and AP50 {scores[f'{kind}_ap50']:.3f}"
        for kind in analysis["scores"]
    )
    images = counted(scores["images"], "image")
    terminal.status(f"{figures}, on {images} ({', '.join(scores['splits'])})")
    show_analysis(analysis, review, terminal)


def _print_statistics(report: Report) -> None:
    counts: Counter[tuple[str, str]] = Counter()
    for finding in report.findings:
        counts[finding.severity, finding.rule] += finding.count
    for (severity, rule), count in counts.most_common():
        print(f"{count:>9,}  {severity:<8} {rule}", flush=True)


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
    from detsan.api import datasets as api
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
    _print_repair(repair, None if diff else out)
    raise typer.Exit(int(bool(repair.errors)))


def _print_repair(repair: "Repair", out: Path | None) -> None:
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
