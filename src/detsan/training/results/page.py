"""Choosing the content of results.html, and writing it. Its size is limited for any dataset."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from detsan.datasets import PixelConversion
from detsan.findings import counted
from detsan.pages.html import write_template
from detsan.training.data.samples import Samples
from detsan.training.data.selection import Selection
from detsan.training.evaluation.counts import Matches
from detsan.training.evaluation.metrics import ImageResult, iou_types, run_cocoeval, scores_by_label
from detsan.training.evaluation.thresholds import Thresholds, best_thresholds
from detsan.training.results.curves import training_charts
from detsan.training.results.mistakes import Pair, confusion, match_detections
from detsan.training.results.pictures import draw_pairs, draw_sample
from detsan.training.results.precision_recall import precision_chart
from detsan.training.settings import RunSettings
from detsan.training.storage.run_folder import RunFolder

_MAX_CLASSES = 200
_SAMPLES, _SAMPLES_WITH_REGIONS = 6, 2
_PREDICTIONS = 6
_WORST = 8


class _Card(NamedTuple):
    name: str
    caption: str
    pictures: Sequence[str | None]


def write_results(
    folder: RunFolder,
    selection: Selection,
    settings: RunSettings,
    image_results: Mapping[int, ImageResult],
) -> Path:
    """Write results.html from the best checkpoint's validation results, given by image row."""
    names = selection.dataset.class_names
    kinds = iou_types(selection.masks)
    evaluations = {kind: run_cocoeval(image_results, iou_type) for kind, iou_type in kinds.items()}
    scores = {kind: scores_by_label(evaluation) for kind, evaluation in evaluations.items()}
    validated = best_thresholds(Matches.of(evaluations["box"]), len(names))
    thresholds = Thresholds.choose(None, validated, len(names))
    pairs = {
        row: match_detections(
            image_results[row].ground_truth, image_results[row].detections, thresholds.by_label
        )
        for row in sorted(image_results)
    }
    every_pair = [pair for matches in pairs.values() for pair in matches]
    objects = Counter(pair.ground_truth["category_id"] for pair in every_pair if pair.ground_truth)
    most_common = [label for label, _ in objects.most_common()]
    weakest = sorted(objects, key=lambda label: scores[list(kinds)[-1]][label].ap)

    write_template(
        folder.results,
        "training/results/page.html",
        title=folder.path.resolve().name,
        settings=settings,
        training_images=len(selection.split.train),
        validation_images=len(image_results),
        names=names,
        scores=scores,
        objects=objects,
        labels=weakest[:_MAX_CLASSES],
        history=training_charts(folder.history),
        precision=[
            precision_chart(kind, [(names[label], by_label[label]) for label in most_common])
            for kind, by_label in scores.items()
            if by_label
        ],
        thresholds=thresholds.describe(names),
        confusion=confusion(every_pair, names),
        samples=_sample_cards(selection, settings),
        predictions=_cards(
            selection,
            pairs,
            _evenly_spaced(list(pairs), _PREDICTIONS),
            ["detection"],
            settings.pixels,
        ),
        worst=_cards(
            selection, pairs, _worst(pairs), ["ground_truth", "detection"], settings.pixels
        ),
    )
    return folder.results


def _evenly_spaced(rows: Sequence[int], limit: int) -> list[int]:
    indices = np.linspace(0, len(rows) - 1, min(limit, len(rows))).round().astype(int)
    return [rows[n] for n in indices]


def _worst(pairs: Mapping[int, list[Pair]]) -> list[int]:
    mistakes = Counter(
        {row: sum(pair.is_wrong for pair in matches) for row, matches in pairs.items()}
    )
    return [row for row, count in mistakes.most_common(_WORST) if count]


def _cards(
    selection: Selection,
    pairs: Mapping[int, list[Pair]],
    rows: list[int],
    sides: list[str],
    conversion: PixelConversion,
) -> list[_Card]:
    files = selection.dataset.images.file
    return [
        _Card(
            files[row],
            _describe_pairs(pairs[row]),
            draw_pairs(selection, row, pairs[row], sides, conversion),
        )
        for row in rows
    ]


def _describe_pairs(pairs: Sequence[Pair]) -> str:
    counts = {
        "correct": sum(not pair.is_wrong for pair in pairs),
        "missed": sum(pair.detection is None for pair in pairs),
        "falsely detected": sum(pair.ground_truth is None for pair in pairs),
        "with the wrong class": sum(pair.is_wrong for pair in pairs if all(pair)),
    }
    text = ", ".join(f"{count:,} {outcome}" for outcome, count in counts.items() if count)
    return text or "no objects, and no detections"


def _sample_cards(selection: Selection, settings: RunSettings) -> list[_Card]:
    """Draw training samples. Some with ignore regions are included, since those are error-prone."""
    dataset, train = selection.dataset, selection.split.train
    regions = dataset.objects.image[selection.is_ignore_region & selection.subset.usable_objects]
    has_region = np.isin(train, [*selection.ignore_masks, *regions])
    first = _evenly_spaced(train[has_region].tolist(), _SAMPLES_WITH_REGIONS)
    rows = first + _evenly_spaced(train[~np.isin(train, first)].tolist(), _SAMPLES - len(first))
    samples = Samples(selection, settings)
    prefix = "a crop; the whole image has " if settings.tiling else ""
    return [
        _Card(
            dataset.images.file[row],
            prefix + counted(len(selection.objects_of(row)), "object"),
            [draw_sample(samples, row, dataset.class_names)],
        )
        for row in rows
    ]
