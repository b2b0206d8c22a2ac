"""Choosing the content of results.html, and writing it. Its size is limited for any dataset."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from detsan.datasets import PixelConversion
from detsan.detection.scoring import spread
from detsan.findings import counted
from detsan.pages.html import write_template
from detsan.training.data.samples import Samples
from detsan.training.data.selection import Selection
from detsan.training.evaluation.metrics import Validation
from detsan.training.evaluation.thresholds import Thresholds, best_thresholds
from detsan.training.results.curves import training_charts
from detsan.training.results.mistakes import Mistakes, Side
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
    validation: Validation,
) -> Path:
    """Write results.html from the best checkpoint's validation."""
    names = selection.dataset.class_names
    scores, objects = validation.class_scores, validation.matches.object_counts()
    thresholds = Thresholds.choose(
        None, best_thresholds(validation.matches, len(names)), len(names)
    )
    mistakes = Mistakes(validation, thresholds.by_label)
    most_common = [label for label, _ in objects.most_common()]
    weakest = sorted(objects, key=lambda label: scores[list(scores)[-1]][label].ap)

    write_template(
        folder.results,
        "training/results/page.html",
        title=folder.path.resolve().name,
        settings=settings,
        training_images=len(selection.split.train),
        validation_images=len(validation.images),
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
        confusion=mistakes.confusion(names),
        samples=_sample_cards(selection, settings),
        predictions=_cards(
            selection,
            mistakes,
            spread(sorted(validation.images), _PREDICTIONS),
            ["detections"],
            settings.pixels,
        ),
        worst=_cards(
            selection,
            mistakes,
            mistakes.worst(_WORST),
            ["ground_truth", "detections"],
            settings.pixels,
        ),
    )
    return folder.results


def _cards(
    selection: Selection,
    mistakes: Mistakes,
    rows: list[int],
    sides: list[Side],
    conversion: PixelConversion,
) -> list[_Card]:
    files = selection.dataset.images.file
    return [
        _Card(
            files[row],
            mistakes.describe(row),
            draw_pairs(selection, row, mistakes, sides, conversion),
        )
        for row in rows
    ]


def _sample_cards(selection: Selection, settings: RunSettings) -> list[_Card]:
    """Draw training samples. Some with ignore regions are included, since those are error-prone."""
    dataset, train = selection.dataset, selection.split.train
    regions = dataset.objects.image[selection.is_ignore_region & selection.subset.usable_objects]
    has_region = np.isin(train, [*selection.ignore_masks, *regions])
    first = spread(train[has_region].tolist(), _SAMPLES_WITH_REGIONS)
    rows = first + spread(train[~np.isin(train, first)].tolist(), _SAMPLES - len(first))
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
