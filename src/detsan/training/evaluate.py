"""Evaluating a checkpoint on any dataset."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch.distributed as dist

from detsan.datasets import Dataset, Split, split_for_training
from detsan.errors import DetsanError
from detsan.findings import Report
from detsan.lint import TrainableSubset, filter_for_training
from detsan.models import find_model
from detsan.targets.objects import Integers
from detsan.training.data.ignore_masks import match_ignore_masks
from detsan.training.data.selection import Selection
from detsan.training.loop.runner import LoopRunner
from detsan.training.options import Options
from detsan.training.settings import RunSettings
from detsan.training.storage.checkpoints import load_detector
from detsan.training.system.cluster import Cluster


def evaluate_checkpoint(
    checkpoint: Path, dataset: Dataset, split: str | None, options: Options, cluster: Cluster
) -> Report:
    """Return a report with the dataset's faults as findings, and the AP as its summary."""
    detector, settings = load_detector(checkpoint)
    pixels = settings.pixels.with_channels(options.channels)
    settings = msgspec.structs.replace(settings, pixels=pixels)
    names = settings.class_names
    if not set(names) & set(dataset.class_names):
        raise DetsanError(f"{dataset.root} has none of the model's classes, such as {names[0]!r}")
    masks = find_model(settings.model).masks and dataset.has_masks
    subset = filter_for_training(dataset, masks=masks)
    is_run_dataset = dataset.root.resolve() == Path(settings.dataset)
    rows = _select_images(dataset, subset, split, settings if is_run_dataset else None)
    folder = options.ignore_masks or (settings.ignore_masks if is_run_dataset else None)
    ignored = match_ignore_masks(Path(folder), dataset, subset.image_size_hw) if folder else {}
    selection = Selection(dataset, subset, Split(rows[:0], rows), masks, ignored)
    if not selection.objects_in(rows).any():
        raise DetsanError(f"the selected images of {dataset.root} have no valid object")

    module = LoopRunner(selection, settings, options, cluster).validate(detector)
    if cluster.size > 1:
        dist.destroy_process_group()
    by_name = {dataset.class_names[label]: scores for label, scores in module.class_scores.items()}
    summary: dict[str, Any] = {**module.scores, "images": len(rows), "classes": by_name}
    return Report(
        [*subset.findings, *(replace(f, phase="validation") for f in module.faults)], summary
    )


def _select_images(
    dataset: Dataset, subset: TrainableSubset, split: str | None, run: RunSettings | None
) -> Integers:
    """Return the rows to evaluate: by default the run's validation images, else "val", else all."""
    if split is None and run:
        return split_for_training(dataset, subset.usable_images, run.seed).validation
    if split not in (None, "all", *dataset.splits):
        raise DetsanError(
            f"{dataset.root} has no split {split!r}; it has {', '.join(dataset.splits)}"
        )
    rows = dataset.splits.get(split or "val", np.arange(len(dataset.images)))
    return rows[subset.usable_images[rows]]
