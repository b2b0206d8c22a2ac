"""`detsan.evaluate`."""

from pathlib import Path

from msgspec.structs import replace

from detsan.api.extras import require_train_extra
from detsan.api.ranks import run_as_ranks
from detsan.datasets import Channels, Format, MaskReading, read_dataset
from detsan.findings import Report
from detsan.training.options import choose_options
from detsan.training.storage.run_folder import find_checkpoint
from detsan.training.system.cluster import Cluster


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
) -> Report:
    """Compute the AP of a run's best checkpoint, or of a checkpoint file, on a dataset.

    Classes are matched by name. The report's summary has `box_ap` and the other AP values, the
    number of `images`, and the AP per class in `classes`. Its findings list the invalid data that
    was left out.
    """
    require_train_extra("evaluation")
    flags = {"format": format, "masks": masks, "ignore_masks": ignore_masks}
    options = choose_options(
        flags | {"channels": channels, "devices": devices, "batch_size": batch_size}, None
    )
    checkpoint, data = find_checkpoint(Path(run)), read_dataset(dataset, format, masks)
    cluster = Cluster.detect()
    if cluster is None and options.devices and options.devices > 1:
        given = flags | {"split": split, "batch_size": batch_size}
        args = [f"--{name.replace('_', '-')}={value}" for name, value in given.items() if value]
        if options.channels:
            args.append(f"--channels={','.join(map(str, options.channels))}")
        report = Report()
        run_as_ranks(["evaluate", "--quiet", *args, "--", run, dataset], report, options.devices, 1)
        return report
    if cluster:
        cluster.require(options.devices, None)

    from detsan.training.evaluate import evaluate_checkpoint

    options = replace(options, validation_batch_size=batch_size)
    return evaluate_checkpoint(checkpoint, data, split, options, cluster or Cluster())
