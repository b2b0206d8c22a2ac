"""Writes results.html, the page of a training run. Its size is limited for any dataset."""

import csv
import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from pycocotools import mask as rle

from detsan.datasets import PixelConversion, load_image
from detsan.detection.scoring import ClassScore, spread
from detsan.errors import DetsanError
from detsan.findings import counted
from detsan.pages.charts import Chart, Series, chart
from detsan.pages.html import Card, write_template
from detsan.pages.picture import Picture, Shapes
from detsan.pages.raster import thumbnail
from detsan.training.data.samples import Samples
from detsan.training.data.selection import Selection
from detsan.training.results.mistakes import Mistakes, Side
from detsan.training.run_folder import RunFolder
from detsan.training.settings import RunSettings
from detsan.training.validation import Thresholds, Validation, best_thresholds

_MAX_CLASSES = 200
_SAMPLES, _SAMPLES_WITH_REGIONS = 6, 2
_PREDICTIONS = 6
_WORST = 8
_MAX_CURVES = 7
_SIDE = 768
_MAX_MASK_PIXELS = 10**9  # per picture: each mask is decoded at the size of its image
_SPLITS = {"train": "training", "val": "validation"}
_SCORES = {
    "val/box_ap": "box AP",
    "val/box_ap50": "box AP50",
    "val/mask_ap": "mask AP",
    "val/mask_ap50": "mask AP50",
}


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

    def cards(rows: list[int], *sides: Side) -> list[Card]:
        return [_validation_card(selection, row, mistakes, sides, settings.pixels) for row in rows]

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
            _precision_chart(kind, [(names[label], by_label[label]) for label in most_common])
            for kind, by_label in scores.items()
            if by_label
        ],
        thresholds=thresholds.describe(names),
        confusion=mistakes.confusion(names),
        samples=_sample_cards(selection, settings),
        predictions=cards(spread(sorted(validation.images), _PREDICTIONS), "detections"),
        worst=cards(mistakes.worst(_WORST), "ground_truth", "detections"),
    )
    return folder.results


def _validation_card(
    selection: Selection,
    row: int,
    mistakes: Mistakes,
    sides: Sequence[Side],
    conversion: PixelConversion,
) -> Card:
    """Draw a validation image once per side. Mistakes are red."""
    dataset, caption = selection.dataset, mistakes.describe(row)
    try:
        pixels, ignored = load_image(dataset, row, conversion), selection.ignore_region(row)
    except DetsanError:
        return Card(dataset.images.file[row], [None] * len(sides), caption)
    pictures = []
    for side in sides:
        shown, is_wrong = mistakes.shown(row, side)
        has_time = len(shown) * math.prod(selection.size_hw(row)) <= _MAX_MASK_PIXELS
        shapes = Shapes(
            shown.boxes,
            [dataset.class_names[label] for label in shown.labels],
            map(rle.decode, shown.masks if has_time and shown.masks else ()),
            scores=[] if shown.scores is None else shown.scores.tolist(),
            highlights=np.flatnonzero(is_wrong).tolist(),
        )
        pictures.append(thumbnail(Picture(pixels, shapes, ignored=ignored), _SIDE))
    return Card(dataset.images.file[row], pictures, caption)


def _sample_cards(selection: Selection, settings: RunSettings) -> list[Card]:
    """Draw training samples. Some with ignore regions are included, since those are error-prone."""
    dataset, train = selection.dataset, selection.split.train
    regions = dataset.objects.image[selection.is_ignore_region & selection.subset.usable_objects]
    has_region = np.isin(train, [*selection.ignore_masks, *regions])
    first = spread(train[has_region].tolist(), _SAMPLES_WITH_REGIONS)
    rows = first + spread(train[~np.isin(train, first)].tolist(), _SAMPLES - len(first))
    samples = Samples(selection, settings)
    prefix = "a crop; the whole image has " if settings.tiling else ""
    return [
        Card(
            dataset.images.file[row],
            [draw_sample(samples, row, dataset.class_names)],
            prefix + counted(len(selection.objects_of(row)), "object"),
        )
        for row in rows
    ]


def draw_sample(samples: Samples, row: int, class_names: Sequence[str]) -> str | None:
    """Draw a training image as the model got it in the first epoch. None if it is unreadable."""
    try:
        image, target = samples.load(row, 0)
    except DetsanError:
        return None
    pixels = (255 * image.clamp(0, 1)).round().byte().permute(1, 2, 0).numpy()
    names = [class_names[label] for label in target["labels"].tolist()]
    masks = target["masks"].numpy() if "masks" in target else ()
    ignored = target["ignore"].numpy() if "ignore" in target else None
    return thumbnail(
        Picture(pixels, Shapes(target["boxes"].tolist(), names, masks), ignored=ignored), _SIDE
    )


def training_charts(path: Path) -> list[Chart]:
    """Chart the AP, the loss and its terms, and the learning rate, if the file has them."""
    columns = _read_columns(path)
    losses = {column.partition("/")[2] for column in columns if "/loss" in column}
    columns_by_title = {"Validation AP": _SCORES}
    for loss in sorted(losses):
        title = loss.replace("_", ": ", 1).capitalize()
        columns_by_title[title] = {f"{split}/{loss}": name for split, name in _SPLITS.items()}
    columns_by_title["Learning rate"] = {"learning_rate": "learning rate"}
    charts = []
    for title, names in columns_by_title.items():
        series = [
            Series(name, *np.array(sorted(columns[column].items())).T)
            for column, name in names.items()
            if column in columns
        ]
        if series:
            charts.append(chart(title, "step", series, log=title.startswith("Loss")))
    return charts


def _read_columns(path: Path) -> dict[str, dict[int, float]]:
    """Read each column's finite values by step. If a step was repeated, the last value is used."""
    columns: dict[str, dict[int, float]] = defaultdict(dict)
    if path.is_file():
        with path.open(newline="", encoding="utf-8", errors="replace") as file:
            for row in csv.DictReader(file):
                for column, cell in row.items():
                    with suppress(ValueError, TypeError):  # an empty cell, or a truncated row
                        step, value = int(row["step"]), float(cell)
                        if column and math.isfinite(value):
                            columns[column][step] = value
    return columns


def _precision_chart(kind: str, named: Sequence[tuple[str, ClassScore]]) -> Chart:
    """Chart the mean precision-recall curve, and the curves of the first few classes."""
    curves = [(name, score.precision) for name, score in named]
    if len(curves) > 1:
        mean = np.mean([precision for _, precision in curves], axis=0)
        curves = [(f"mean of {len(curves):,} classes", mean), *curves[:_MAX_CURVES]]
    series = [Series(name, np.linspace(0, 1, len(y)), y) for name, y in curves]
    return chart(f"{kind.capitalize()} precision at IoU 0.5", "recall", series)
