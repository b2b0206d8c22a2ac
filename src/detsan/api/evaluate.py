"""`detsan.evaluate`."""

from pathlib import Path

from msgspec.structs import replace

from detsan.api.extras import require_train_extra
from detsan.api.ranks import run_as_ranks
from detsan.datasets import Channels, Format, MaskReading, read_dataset
from detsan.findings import Report
from detsan.training.options import choose_options, require_score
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
    min_score: float | None = None,
    image_size: int | None = None,
    tile: int | None = None,
) -> Report:
    """Compute the AP of a run's best checkpoint, or of a checkpoint file, on a dataset.

    Classes are matched by name. The report's summary has `box_ap` and the other AP values, the
    `precision`, `recall` and counts at `min_score`, the number of `images`, and the same per class
    in `classes`. Without `min_score`, each class has the threshold that the run's validation found
    best. `split_note` says how the images differ from the run's, and the findings list the invalid
    data that was left out.
    """
    require_train_extra("evaluation")
    require_score(min_score)
    flags: dict[str, object] = {"format": format, "masks": masks, "ignore_masks": ignore_masks}
    flags |= {"image_size": image_size, "tile": tile}
    options = choose_options(
        flags | {"channels": channels, "devices": devices, "batch_size": batch_size}, None
    )
    checkpoint, data = find_checkpoint(Path(run)), read_dataset(dataset, format, masks)
    cluster = Cluster.detect()
    if cluster is None and options.devices and options.devices > 1:
        given = flags | {"split": split, "batch_size": batch_size, "min_score": min_score}
        args = [f"--{k.replace('_', '-')}={v}" for k, v in given.items() if v not in (None, "")]
        if options.channels:
            args.append(f"--channels={','.join(map(str, options.channels))}")
        report = Report()
        run_as_ranks(["evaluate", "--quiet", *args, "--", run, dataset], report, options.devices, 1)
        return report
    if cluster:
        cluster.require(options.devices, None)

    from detsan.training.evaluate import evaluate_checkpoint

    options = replace(options, validation_batch_size=batch_size)
    return evaluate_checkpoint(checkpoint, data, split, options, cluster or Cluster(), min_score)
