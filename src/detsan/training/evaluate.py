"""Evaluating a checkpoint on any dataset."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch.distributed as dist

from detsan.datasets import Dataset, Split, split_for_training
from detsan.errors import DetsanError
from detsan.findings import Finding, Report, counted
from detsan.lint import TrainableSubset, filter_for_training
from detsan.models import find_model
from detsan.targets.objects import Integers
from detsan.training.data.ignore_masks import match_ignore_masks
from detsan.training.data.selection import Selection
from detsan.training.evaluation.counts import Matches
from detsan.training.evaluation.metrics import ImageResult, detection_limit, run_cocoeval
from detsan.training.loop.module import StepModule
from detsan.training.loop.runner import LoopRunner
from detsan.training.options import Options
from detsan.training.settings import RunSettings
from detsan.training.storage.checkpoints import read_checkpoint
from detsan.training.system.cluster import Cluster
from detsan.training.tiling.detection import ImageDetector


def evaluate_checkpoint(
    checkpoint: Path,
    dataset: Dataset,
    split: str | None,
    options: Options,
    cluster: Cluster,
    min_score: float,
) -> Report:
    """Return a report with the dataset's faults as findings, and the scores as its summary."""
    content, settings = read_checkpoint(checkpoint)
    detect = ImageDetector(settings, options.image_size, options.tile)
    pixels = settings.pixels.with_channels(options.channels)
    settings = msgspec.structs.replace(settings, pixels=pixels)
    names = settings.class_names
    if not set(names) & set(dataset.class_names):
        raise DetsanError(f"{dataset.root} has none of the model's classes, such as {names[0]!r}")
    masks = find_model(settings.model).masks and dataset.has_masks
    subset = filter_for_training(dataset, masks=masks, conversion=pixels)
    is_run_dataset = dataset.root.resolve() == Path(settings.dataset)
    rows = _select_images(dataset, subset, split, settings if is_run_dataset else None)
    folder = options.ignore_masks or (settings.ignore_masks if is_run_dataset else None)
    ignored = match_ignore_masks(Path(folder), dataset, subset.image_size_hw) if folder else {}
    selection = Selection(dataset, subset, Split(rows[:0], rows), masks, ignored)
    if not selection.objects_in(rows).any():
        raise DetsanError(f"the selected images of {dataset.root} have no valid object")

    module = LoopRunner(selection, settings, options, cluster).validate(detect.load(content))
    findings = [*subset.findings, *(replace(f, phase="validation") for f in module.faults)]
    capped = list(_capped(module.image_results, detect.config.max_detections))
    summary = _summary(module, dataset.class_names, min_score)
    if cluster.size > 1:  # only rank 0 has the results of all images
        capped, summary = module.trainer.strategy.broadcast((capped, summary))
        dist.destroy_process_group()
    return Report([*findings, *capped], {**module.scores, "images": len(rows), **summary})


def _summary(module: StepModule, names: Sequence[str], min_score: float) -> dict[str, Any]:
    results = module.image_results
    matches = Matches.of(run_cocoeval(results, "bbox"))
    return {
        **matches.counts(min_score),
        "min_score": min_score,
        "best_min_score": matches.best_threshold(),
        "max_detections": detection_limit(results),
        "tiled_images": sum(result.tiles > 1 for result in results.values()),
        "classes": {
            names[label]: scores | matches.counts(min_score, label)
            for label, scores in module.class_scores.items()
        },
    }


def _capped(results: Mapping[int, ImageResult], limit: int) -> Iterator[Finding]:
    counts = [each.objects for each in results.values() if each.tiles == 1]
    if crowded := sum(count > limit for count in counts):
        yield Finding(
            "detections-capped",
            f"the model returns at most {limit:,} detections, but there are up to "
            f"{max(counts):,} objects in {counted(crowded, 'image')}",
            help="Pass --tile, since the limit holds for each tile. Or train on these images.",
        )


def _select_images(
    dataset: Dataset, subset: TrainableSubset, split: str | None, run: RunSettings | None
) -> Integers:
    """Return the rows to evaluate: by default the run's validation images, else "val", else all."""
    if split is None and run:
        groups = subset.twin_groups if run.groups_twins else None
        return split_for_training(dataset, subset.usable_images, run.seed, groups).validation
    if split not in (None, "all", *dataset.splits):
        raise DetsanError(
            f"{dataset.root} has no split {split!r}; it has {', '.join(dataset.splits)}"
        )
    rows = dataset.splits.get(split or "val", np.arange(len(dataset.images)))
    return rows[subset.usable_images[rows]]
