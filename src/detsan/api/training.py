"""`detsan.train` and `detsan.evaluate`, in this process or as several ranks."""

import json
import signal
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from detsan.api.extras import require_train_extra
from detsan.api.notebook import unwatched
from detsan.datasets import Channels, Format, MaskReading, read_dataset
from detsan.datasets.results.review_file import require_review_file
from detsan.errors import DetsanError, SanitizerError
from detsan.findings import Report
from detsan.findings.policy import load_config
from detsan.overwriting import PAGE, require_replaceable
from detsan.training.options import Options, Precision, choose_options, require_score
from detsan.training.ranks import Cluster, start_ranks
from detsan.training.run_folder import RunFolder, find_checkpoint


@dataclass(frozen=True)
class TrainingRun:
    """A finished run. `metrics` are those of its best checkpoint, as in metrics.json."""

    folder: Path
    metrics: dict[str, float]
    report: Report = field(repr=False)

    def _repr_html_(self) -> str:
        return Report(self.report.findings, self.metrics)._repr_html_()


def train(
    dataset: str | Path,
    *,
    out: str | Path,
    model: str | None = None,
    preset: str | None = None,
    config: str | Path | None = None,
    resume: bool = False,
    backbone: str | None = None,
    backbone_weights: str | Path | None = None,
    weights: str | Path | None = None,
    cfg: str | Path | None = None,
    ignore_masks: str | Path | None = None,
    format: Format | None = None,
    masks: MaskReading | None = None,
    channels: Channels | None = None,
    image_size: int | None = None,
    tile: int | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    accumulate: int | None = None,
    learning_rate: float | None = None,
    warmup_steps: int | None = None,
    clip: float | None = None,
    precision: Precision | None = None,
    seed: int | None = None,
    strict: bool | None = None,
    devices: int | None = None,
    nodes: int | None = None,
    workers: int | None = None,
    validation_batch_size: int | None = None,
    patience: int | None = None,
    time_limit: str | None = None,
    retries: int | None = None,
    max_faults: int | None = None,
    save_every: int | None = None,
    select: Iterable[str] | None = None,
    ignore: Iterable[str] | None = None,
    report: Report | None = None,
) -> TrainingRun:
    """Train a detector under the sanitizer, and write its checkpoints and metrics to `out`.

    The arguments are the flags of `detsan train`. Bad input raises `DetsanError`, and a finding
    that stops the run raises `SanitizerError`. To get the findings in those cases too, pass an
    empty `report`.
    """
    flags = {name: value for name, value in locals().items() if name in Options.__struct_fields__}
    require_train_extra("training")
    policy = load_config().policy(select, ignore)
    options, folder = choose_options(flags, config), RunFolder(Path(out))
    folder.require_writable(resume)
    is_resuming = resume and folder.last.exists()
    if is_resuming:
        options = options.resuming(folder.read_options())
    data = read_dataset(dataset, options.format, options.masks)
    report = Report() if report is None else report

    cluster = Cluster.detect()
    devices, nodes = options.devices or 1, options.nodes or 1
    if cluster is None and devices * nodes > 1:
        args = ["train", f"--out={out}", *["--resume"] * resume]
        args += [f"--select={rule}" for rule in policy.select]
        args += [f"--ignore={rule}" for rule in policy.ignore]
        _run_as_ranks([*args, "--", dataset], report, devices, nodes, options)
        return TrainingRun(folder.path, folder.read_metrics(), report)
    if cluster:
        cluster.require(options.devices, options.nodes)

    from detsan.training.train import GuardedTraining

    training = GuardedTraining(folder.path, options, cluster or Cluster(), policy, report)
    return TrainingRun(folder.path, training.run(data, is_resuming), report)


@unwatched()
def evaluate(
    run: str | Path,
    dataset: str | Path,
    *,
    split: str | None = None,
    batch_size: int = 1,
    devices: int | None = None,
    format: Format | None = None,
    masks: MaskReading | None = None,
    channels: Channels | None = None,
    ignore_masks: str | Path | None = None,
    min_score: float | None = None,
    image_size: int | None = None,
    tile: int | None = None,
    html: str | Path | None = None,
    review: str | Path | None = None,
) -> Report:
    """Compute the AP of a run's best checkpoint, or of a checkpoint file, on a dataset.

    Classes are matched by name. The report's summary has `box_ap` and the other AP values, the
    `precision`, `recall` and counts at `min_score`, the number of `images`, and the same per class
    in `classes`. Without `min_score`, each class has the threshold that the run's validation found
    best. `split_note` says how the images differ from the run's, and `analysis` where the AP is
    lost. The findings list the invalid data that was left out, and the causes of a low AP. `html`
    and `review` are as in `check`.
    """
    require_train_extra("evaluation")
    require_score(min_score)
    if html:
        require_replaceable(html, PAGE, [run, dataset])
    if review:
        require_review_file(review, [run, dataset, html])
    flags: dict[str, object] = {"format": format, "masks": masks, "ignore_masks": ignore_masks}
    flags |= {"image_size": image_size, "tile": tile}
    options = choose_options(
        flags | {"channels": channels, "devices": devices, "batch_size": batch_size}, None
    )
    checkpoint, data = find_checkpoint(Path(run)), read_dataset(dataset, format, masks)
    cluster = Cluster.detect()
    if cluster is None and options.devices and options.devices > 1:
        given = flags | {"split": split, "batch_size": batch_size, "min_score": min_score}
        given |= {"html": html, "review": review}
        args = [f"--{k.replace('_', '-')}={v}" for k, v in given.items() if v not in (None, "")]
        if options.channels:
            args.append(f"--channels={','.join(map(str, options.channels))}")
        report = Report()
        _run_as_ranks(
            ["evaluate", "--quiet", *args, "--", run, dataset], report, options.devices, 1
        )
        return report
    if cluster:
        cluster.require(options.devices, None)

    from detsan.training.evaluate import Outputs, evaluate_checkpoint

    options = replace(options, validation_batch_size=batch_size)
    outputs = Outputs(load_config().policy(None, None), html, review)
    return evaluate_checkpoint(
        checkpoint, data, split, options, cluster or Cluster(), min_score, outputs
    )


def _run_as_ranks(
    args: Sequence[object], report: Report, devices: int, nodes: int, config: Options | None = None
) -> None:
    """Run `detsan ARGS` on each rank. Copy rank 0's report to `report`, and raise if one failed."""
    with tempfile.TemporaryDirectory(prefix="detsan-") as scratch:
        report_file, config_file = Path(scratch, "report.json"), Path(scratch, "options.json")
        command = [args[0], "--report", report_file]
        if config is not None:
            config_file.write_text(json.dumps(config.given()))
            command += ["--config", config_file]
        failure_file = Path(scratch, "failure.json")
        status = start_ranks([*command, *args[1:]], devices, nodes, failure_file)
        if report_file.exists():
            first = Report.read(report_file)
            report.findings, report.summary = first.findings, first.summary
        if failure_file.exists():
            report.add_once(Report.read(failure_file).findings[0])
    if status == 128 + signal.SIGINT:
        raise KeyboardInterrupt
    if status > 128:
        raise SystemExit(status)
    if status == 1 and report.errors:
        raise SanitizerError(str(report.errors[-1]), report.errors[-1])
    if status:
        raise DetsanError(report.summary.get("failure", "a rank failed; its output is above"))
