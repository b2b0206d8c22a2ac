"""`detsan evaluate`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from detsan.cli.options import (
    Channels,
    DatasetFormat,
    IgnoreMasks,
    ImageSize,
    MaskReading,
    ReportFile,
    Run,
    Tile,
    reporting,
)
from detsan.findings import Report, counted
from detsan.findings.terminal import Terminal

_COLUMNS = {
    "box_ap": "box AP",
    "box_ap50": "box AP50",
    "mask_ap": "mask AP",
    "mask_ap50": "mask AP50",
    "precision": "precision",
    "recall": "recall",
}
_COUNTS = {"objects": "objects", "detections": "detected"}


def evaluate(
    run: Run,
    dataset: Annotated[Path, typer.Argument(metavar="DATASET")],
    split: Annotated[
        str | None,
        typer.Option(
            metavar="NAME|all", help="The split to evaluate. Default: the validation images."
        ),
    ] = None,
    batch_size: Annotated[
        int, typer.Option(metavar="N", help="Images per batch. It does not change the AP.")
    ] = 1,
    devices: Annotated[
        int | None, typer.Option(metavar="N", help="Number of ranks, one per GPU.")
    ] = None,
    format: DatasetFormat = None,
    masks: MaskReading = None,
    channels: Channels = None,
    ignore_masks: IgnoreMasks = None,
    min_score: Annotated[
        float | None,
        typer.Option(
            metavar="S",
            help="The score threshold for precision and recall. "
            "Default: for each class, the best in the run's validation.",
        ),
    ] = None,
    image_size: ImageSize = None,
    tile: Tile = None,
    report_file: ReportFile = None,
    quiet: Annotated[bool, typer.Option("--quiet", help="Do not print the table.")] = False,
) -> None:
    """Compute a trained detector's AP, precision and recall on a dataset, per class."""
    from detsan.api import evaluate as api
    from detsan.training.storage.run_folder import RunFolder
    from detsan.training.system.cluster import is_first_rank

    inputs = [run, dataset, RunFolder(run if run.is_dir() else run.parent).findings]
    with reporting(report_file if is_first_rank() else None, inputs) as report:
        result = api.evaluate(
            run,
            dataset,
            split=split,
            batch_size=batch_size,
            devices=devices,
            format=format,
            masks=masks,
            channels=channels,
            ignore_masks=ignore_masks,
            min_score=min_score,
            image_size=image_size,
            tile=tile,
        )
        report.findings, report.summary = result.findings, result.summary
    if is_first_rank() and not quiet:
        _show(report)


def _show(report: Report) -> None:
    errors, table, summary = Terminal(sys.stderr), Terminal(sys.stdout), report.summary
    for finding in report.findings:
        errors.concise(finding)
    if summary["split_note"]:
        errors.status(summary["split_note"])
    columns = [name for name in _COLUMNS if name in summary]
    titles = [*(_COLUMNS[name] for name in columns), *_COUNTS.values()]
    table.line("".join(f"{title:>10}" for title in titles))
    everything = f"all classes, in {counted(summary['images'], 'image')}"
    for title, scores in (*summary["classes"].items(), (everything, summary)):
        cells = [*(f"{scores[n]:.3f}" for n in columns), *(f"{scores[n]:,}" for n in _COUNTS)]
        table.line("".join(f"{cell:>10}" for cell in cells) + f"  {title}")
    errors.status(f"precision and recall are at a box IoU of 0.5 and {summary['min_score_note']}")
    errors.status(
        f"of single thresholds, --min-score {summary['best_min_score']:g} gives the best F1 here"
    )
    if summary["tiled_images"]:
        errors.status(f"predicted on tiles in {counted(summary['tiled_images'], 'image')}")
