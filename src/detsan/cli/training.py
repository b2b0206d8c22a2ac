"""The commands for our detectors: `train`, `evaluate`, `predict`, `export` and `demo`."""

import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from detsan.api import export as export_api
from detsan.cli.options import (
    Channels,
    DatasetFormat,
    Ignore,
    IgnoreMasks,
    ImageSize,
    MaskReading,
    ReportFile,
    ReviewFile,
    Run,
    Select,
    Tile,
    reporting,
)
from detsan.errors import SanitizerError
from detsan.findings import Report, counted
from detsan.findings.terminal import Terminal


def _option(metavar: str | None, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help, show_default=False)


def train(
    dataset: Annotated[
        Path, typer.Argument(metavar="DATASET", help="A folder, an annotation file or a data.yaml.")
    ],
    out: Annotated[Path, _option("RUN", "A folder for the checkpoints, metrics and results.")],
    model: Annotated[
        str | None, _option("NAME", "The detector: mask-rcnn, faster-rcnn or yolov3.")
    ] = None,
    preset: Annotated[
        Literal["small", "full"] | None,
        _option(None, "small (default): fitted to the data. full: the published recipe."),
    ] = None,
    config: Annotated[
        Path | None, _option("FILE", "Read options from a TOML, YAML or JSON file.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue the run in RUN, if there is one.")
    ] = False,
    backbone: Annotated[
        str | None, _option("NAME", "The timm model to use as the backbone.")
    ] = None,
    backbone_weights: Annotated[
        str | None,
        _option("hub|none|FILE", "Initial backbone weights. Default: the Hugging Face hub."),
    ] = None,
    weights: Annotated[
        Path | None, _option("RUN|FILE", "A run or a checkpoint to fine-tune.")
    ] = None,
    cfg: Annotated[
        str | None, _option("FILE|yolov3|yolov3-tiny", "The Darknet network to train.")
    ] = None,
    ignore_masks: IgnoreMasks = None,
    format: DatasetFormat = None,
    masks: MaskReading = None,
    channels: Channels = None,
    image_size: ImageSize = None,
    tile: Tile = None,
    epochs: Annotated[
        int | None, _option("N", "Number of epochs. Default: from the preset.")
    ] = None,
    batch_size: Annotated[int | None, _option("N", "Images per batch on each rank.")] = None,
    accumulate: Annotated[int | None, _option("N", "Batches per optimizer step.")] = None,
    learning_rate: Annotated[
        float | None, _option("X", "Peak learning rate. Default: scaled with the batch size.")
    ] = None,
    warmup_steps: Annotated[
        int | None, _option("N", "Learning rate warm-up steps. Default: from the preset.")
    ] = None,
    clip: Annotated[float | None, _option("X", "Clip gradients to this norm.")] = None,
    precision: Annotated[
        Literal["fp32", "bf16", "fp16"] | None,
        _option(None, "Default: the fastest on this machine."),
    ] = None,
    seed: Annotated[
        int | None, _option("N", "Random seed for the weights, data order and split.")
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Do not train if the dataset has errors or warnings.")
    ] = False,
    devices: Annotated[
        int | None, _option("N", "Number of ranks on this machine, one per GPU.")
    ] = None,
    nodes: Annotated[
        int | None, _option("N", "Number of machines, when not using torchrun or srun.")
    ] = None,
    workers: Annotated[int | None, _option("N", "Number of DataLoader workers per rank.")] = None,
    validation_batch_size: Annotated[
        int | None, _option("N", "Images per validation batch. It does not change the AP.")
    ] = None,
    patience: Annotated[
        int | None, _option("N", "Stop if AP does not improve for N epochs.")
    ] = None,
    time_limit: Annotated[
        str | None, _option("4h30m", "Save, validate and stop after this time.")
    ] = None,
    retries: Annotated[
        int | None,
        _option("N", "If the loss diverges, retry up to N times with a lower learning rate."),
    ] = None,
    max_faults: Annotated[
        int | None, _option("N", "Stop after more than N skipped samples and steps.")
    ] = None,
    save_every: Annotated[
        int | None, _option("N", "Save every N steps. Default: every ten minutes.")
    ] = None,
    select: Select = None,
    ignore: Ignore = None,
    report_file: ReportFile = None,
) -> None:
    """Train a detector under the sanitizer."""
    flags: dict[str, Any] = locals() | {"strict": strict or None}
    from detsan.api import training as api
    from detsan.training.ranks import is_first_rank
    from detsan.training.run_folder import RunFolder

    del flags["report_file"]
    folder = RunFolder(out)
    if report_file and report_file.resolve() == folder.findings.resolve():
        report_file = None  # the run writes it, and keeps the earlier findings when it resumes
    inputs = [dataset, config, weights, out, *folder.outputs]
    with reporting(report_file if is_first_rank() else None, inputs) as report:
        try:
            api.train(**flags, report=report)
        except SanitizerError:
            raise typer.Exit(1) from None  # the finding is already shown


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
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write an HTML page of the results.")
    ] = None,
    review: ReviewFile = None,
    report_file: ReportFile = None,
    quiet: Annotated[bool, typer.Option("--quiet", help="Do not print the table.")] = False,
) -> None:
    """Compute a trained detector's AP on a dataset, and say where the rest goes."""
    from detsan.api import training as api
    from detsan.training.ranks import is_first_rank
    from detsan.training.run_folder import RunFolder

    inputs = [run, dataset, html, review, RunFolder(run if run.is_dir() else run.parent).findings]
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
            html=html,
            review=review,
        )
        report.findings, report.summary = result.findings, result.summary
    if is_first_rank() and not quiet:
        from detsan.datasets.results.terminal import show_analysis

        _print_table(report)
        show_analysis(report.summary["analysis"], review, Terminal(sys.stderr), with_classes=False)
        if html:
            Terminal(sys.stderr).status(f"wrote the page to {html}")


def _print_table(report: Report) -> None:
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


def predict(
    run: Run,
    images: Annotated[
        Path, typer.Argument(metavar="IMAGES", help="An image, or a folder to search.")
    ],
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="A folder for predictions.json and the pictures.")
    ],
    min_score: Annotated[
        float | None,
        typer.Option(
            metavar="S",
            help="Keep and draw only detections with at least this score. "
            "Default: keep all, as AP needs, and draw those that reach their class's "
            "best threshold in validation.",
        ),
    ] = None,
    channels: Channels = None,
    image_size: ImageSize = None,
    tile: Tile = None,
    device: Annotated[
        str | None, _option("cpu|cuda:N", "Where the model runs. Default: a GPU if there is one.")
    ] = None,
    pictures: Annotated[
        bool, typer.Option("--pictures/--no-pictures", help="Draw each image's detections.")
    ] = True,
    csv: Annotated[
        bool, typer.Option("--csv", help="Also write objects.csv, with a row per object.")
    ] = False,
    label_maps: Annotated[
        bool, typer.Option("--label-maps", help="Also write each image's masks as one TIFF.")
    ] = False,
    yolo: Annotated[
        bool, typer.Option("--yolo", help="Also write a YOLO text file for each image.")
    ] = False,
) -> None:
    """Detect objects in images with a trained detector."""
    flags: dict[str, Any] = dict(locals())
    import atexit
    import gc

    from detsan.api import prediction as api

    atexit.register(gc.freeze)  # or Python would search all of torch's objects for garbage at exit
    api.predict(**flags)


def export(
    run: Run,
    format: Annotated[
        export_api.Format,
        typer.Option(help="The output format. darknet needs a network from a .cfg."),
    ] = "onnx",
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The output folder. Default: the checkpoint's folder."),
    ] = None,
    image: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Check the ONNX model on this image. Default: a dataset image."
        ),
    ] = None,
) -> None:
    """Export a trained detector for use in other programs."""
    files = export_api.export(run, format=format, out=out, image=image)
    checked = "; onnxruntime and PyTorch give the same detections" if format == "onnx" else ""
    Terminal(sys.stderr).status(f"wrote {', '.join(map(str, files))}{checked}")


def demo() -> None:
    """Catch three bugs and train a detector, on generated data.

    It needs no network, takes about three minutes, and writes a new folder in the current one.
    """
    from detsan.api import demo as api

    api.demo()
