"""Evaluating a checkpoint on any dataset."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch.distributed as dist

from detsan.datasets import Dataset, Split
from detsan.datasets.check import filter_for_training
from detsan.errors import DetsanError
from detsan.findings import Finding, Report, counted
from detsan.training.data.ignore_masks import match_ignore_masks
from detsan.training.data.selection import Selection
from detsan.training.evaluation.counts import Matches
from detsan.training.evaluation.metrics import (
    ImageResult,
    dataset_labels,
    detection_limit,
    run_cocoeval,
)
from detsan.training.evaluation.thresholds import Thresholds
from detsan.training.loop.module import StepModule
from detsan.training.loop.runner import LoopRunner
from detsan.training.models import find_model
from detsan.training.options import Options
from detsan.training.splits.earlier import EarlierRun
from detsan.training.splits.keeping import evaluated_images
from detsan.training.storage.checkpoints import read_checkpoint
from detsan.training.system.cluster import Cluster
from detsan.training.tiling.detection import ImageDetector


def evaluate_checkpoint(
    checkpoint: Path,
    dataset: Dataset,
    split: str | None,
    options: Options,
    cluster: Cluster,
    min_score: float | None,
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
    earlier = EarlierRun.of(checkpoint, settings, content.get("split"))
    chosen, is_run_split = evaluated_images(dataset, subset, split, earlier)
    rows, is_run_dataset = chosen.validation, is_run_split or earlier.is_at(dataset)
    folder = options.ignore_masks or (settings.ignore_masks if is_run_dataset else None)
    ignored = match_ignore_masks(Path(folder), dataset, subset.image_size_hw) if folder else {}
    selection = Selection(dataset, subset, Split(rows[:0], rows), masks, ignored)
    if not selection.objects_in(rows).any():
        raise DetsanError(f"the selected images of {dataset.root} have no valid object")

    module = LoopRunner(selection, settings, options, cluster).validate(detect.load(content))
    findings = [*subset.findings, *(replace(f, phase="validation") for f in module.faults)]
    capped = list(_capped(module.image_results, detect.config.max_detections))
    thresholds = Thresholds.choose(min_score, content.get("min_scores"), len(names))
    summary = _summary(module, dataset.class_names, names, thresholds)
    summary |= {"images_trained_on": len(chosen.train), "split_note": chosen.note}
    if cluster.size > 1:  # only rank 0 has the results of all images
        capped, summary = module.trainer.strategy.broadcast((capped, summary))
        dist.destroy_process_group()
    return Report([*findings, *capped], {**module.scores, "images": len(rows), **summary})


def _summary(
    module: StepModule, names: Sequence[str], model_names: Sequence[str], thresholds: Thresholds
) -> dict[str, Any]:
    results = module.image_results
    matches = Matches.of(run_cocoeval(results, "bbox"))
    lowest = min(thresholds.by_label)
    min_scores = np.full(len(names) + len(model_names), lowest)
    min_scores[list(dataset_labels(model_names, names))] = thresholds.by_label
    return {
        **matches.counts(min_scores[matches.labels]),
        "min_score": lowest,
        "min_score_note": thresholds.describe(model_names),
        "best_min_score": matches.best_threshold(),
        "max_detections": detection_limit(results),
        "tiled_images": sum(result.tiles > 1 for result in results.values()),
        "classes": {
            names[label]: scores
            | matches.of_class(label).counts(min_scores[label])
            | {"min_score": float(min_scores[label])}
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
